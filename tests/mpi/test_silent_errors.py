"""MPI programs that neither hang nor fail, and are wrong."""

import pytest

from allranks.report import evidence_of
from tests.ranks import MPI_SETUP, run_script, words

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3, "mpi")]

SETUP = "right, left, room = (rank + 1) % size, (rank - 1) % size, np.zeros(99)\nsizes = [1, 2, 3]"
# In each, `odd` makes one count too small.
UNEVEN = {
    "Gatherv": (
        "np.ones(sizes[rank] - odd * (rank == 2)), [room, sizes]",
        "Rank 2 sends f64[2], where rank 0 expects f64[3]",
    ),
    "Scatterv": ("[room, [1, 2 - odd, 3]], np.ones(sizes[rank])", "Rank 0 sends f64[1], where rank 1 expects f64[2]"),
    "Allgatherv": ("np.ones(sizes[rank] - odd * (rank == 0)), [room, sizes]", "sends nothing, where ranks 0-2 expect"),
    "Alltoallv": (
        "[np.ones(9), [1, 2, 3 - odd * (rank == 1)]], [room, [sizes[rank]] * 3]",
        "Rank 1 sends f64[2], where rank 2 expects f64[3]",
    ),
}


@pytest.fixture
def ranks(ranks):
    ranks.healthy(SETUP)
    return ranks


def as_script(tmp_path, source):
    """Run it after one line that sets everything up."""
    setup = "; ".join((MPI_SETUP + SETUP).strip().splitlines())
    (tmp_path / "job.py").write_text(f"{setup}\n{source}")
    return run_script(tmp_path / "job.py", 3, "mpi")


@pytest.mark.parametrize("name", UNEVEN)
def test_counts_that_disagree_are_named_and_the_call_is_refused(ranks, name):
    arguments, expected = UNEVEN[name]
    ranks.healthy(f"odd = 0\ncomm.{name}({arguments})\ncomm.I{name.lower()}({arguments}).Wait()")
    report = ranks.run(f"odd = 1\ncomm.{name}({arguments})")
    assert (report.cause, report.site.line) == ("mismatch", 2), str(report)
    assert report.culprits == ([0] if name == "Allgatherv" else [])
    assert expected in words(report)
    assert set(report.events.state) == {"refused"}


def test_counts_are_compared_without_the_guard_too(ranks):
    report = ranks.run(f"odd = 1\ncomm.Gatherv({UNEVEN['Gatherv'][0]})", guard=False)
    assert UNEVEN["Gatherv"][1] in words(report)


def test_counts_may_be_in_place_empty_or_of_other_types(ranks):
    ranks.healthy("""
comm.Gatherv(MPI.IN_PLACE if rank == 1 else np.ones(sizes[rank]), [room, sizes] if rank == 1 else None, root=1)
comm.Scatterv([room, sizes] if rank == 0 else None, MPI.IN_PLACE if rank == 0 else np.ones(sizes[rank]))
comm.Allgatherv(MPI.IN_PLACE, [room, sizes])
comm.Alltoallv(MPI.IN_PLACE, [room, [rank + peer for peer in range(3)]])
pair = MPI.DOUBLE.Create_contiguous(2).Commit()
comm.Allgatherv(np.ones(2 * rank), [room[:98], [0, 1, 2], pair])
part = comm.Split(rank > 0, -rank)
part.Gatherv(np.ones(rank), [room, part.allgather(rank)])
comm.gather("x" * rank), comm.alltoall(["x" * peer * rank for peer in range(3)])
""")


@pytest.mark.parametrize("length", [4, 300_000])
@pytest.mark.parametrize("start", ["comm.Isend(data, right)", "comm.Send_init(data, right); request.Start()"])
def test_a_send_buffer_that_changes_before_its_wait_is_found(ranks, start, length):
    source = f"data = np.ones({length})\nrequest = {start}\ndata[{length // 3}] += rank == 1\n"
    source += "comm.Recv(data.copy(), left)\nrequest.Wait()"
    report = ranks.run(source)
    assert (report.cause, report.culprits, report.site.line) == ("values", [1], 2), str(report)
    ranks.healthy(source, values=False)


def test_buffers_that_are_used_rightly_get_no_finding_and_no_note(ranks):
    report = ranks.healthy("""
buffers, requests = np.zeros((2, 4)), [MPI.REQUEST_NULL] * 2
for step in range(6):  # MPI gives all small sends one handle
    requests[step % 2].Wait()
    buffers[step % 2] = step
    requests[step % 2] = comm.Isend(buffers[step % 2], right)
    comm.Recv(room, left)
MPI.Request.Waitall(requests)
grid, column = np.zeros((4, 4)), MPI.DOUBLE.Create_vector(4, 1, 4).Commit()
request = comm.Isend([grid, 1, column], right)
grid[:, 1:] = 1
comm.Recv(room, left), request.Wait()
comm.Isend(buffers, right).Free(), comm.Recv(room, left)
""")
    assert report.notes == []


NEVER_WAITED_FOR = [
    "if rank == 0: request = comm.Isend(room, 1)\nif rank == 1: comm.Recv(room, 0)",
    "if rank == 0: request = comm.Irecv(room, 1)\nif rank == 1: comm.Send(room, 0)\ncomm.Barrier()",
    "request = comm.Ibarrier()\nif rank: request.Wait()\ncomm.Barrier()",
]


@pytest.mark.parametrize("source", NEVER_WAITED_FOR)
def test_a_request_without_a_wait_is_a_note_in_a_cell(ranks, source):
    assert "Rank 0 has not waited for the request" in ranks.healthy(source).notes[0]
    ranks.healthy("if rank == 0: request.Wait()")


@pytest.mark.parametrize("source", NEVER_WAITED_FOR)
def test_a_request_without_a_wait_is_a_finding_in_a_script(tmp_path, source):
    report = as_script(tmp_path, source)
    assert (report.cause, report.culprits, report.site.line) == ("absent", [0], 2), str(report)


def test_a_receive_that_nothing_was_sent_to_may_stay_open(tmp_path):
    assert as_script(tmp_path, "stop = comm.Irecv(room, tag=99)\ncomm.Barrier()").cause == "none"


@pytest.mark.parametrize(
    ("source", "needs_buffering"),
    [
        ("comm.send(rank, right), comm.recv(source=left)", True),
        ("if rank == 0: comm.Send(room, 1)\ncomm.Barrier()\nif rank == 1: comm.Recv(room, 0)", True),
        (
            "for tag in [(1, 2), (2, 1), ()][rank]: [comm.Send, comm.Recv][rank](room, 1 - rank, tag)",
            True,
        ),
        ("comm.sendrecv(rank, right, source=left)", False),
        ("request = comm.Irecv(room.copy(), left)\ncomm.Send(room, right)\nrequest.Wait()", False),
        ("if rank: comm.recv(source=left)\ncomm.send(rank, right)\nif not rank: comm.recv(source=left)", False),
        ("[comm.send(n, 0) for n in range(3)] if rank else [comm.recv() for _ in range(6)]", False),
    ],
)
def test_an_exchange_that_needs_buffering_gets_a_note(ranks, source, needs_buffering):
    report = ranks.healthy(source)
    assert any("only because MPI buffered" in note for note in evidence_of(report)[1].notes) == needs_buffering
