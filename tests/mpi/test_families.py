"""MPI beyond messages and plain collectives: files, topologies, windows, persistent requests, intercommunicators."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from allranks.report import evidence_of
from allranks.trace.records import Flag, Kind, State
from tests.ranks import ALLRANKS, MPI_SETUP, allranks

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3, "mpi")]

FILE = "file = MPI.File.Open(comm, path, MPI.MODE_CREATE | MPI.MODE_RDWR | MPI.MODE_DELETE_ON_CLOSE)\n"
RING = "left, right = (rank - 1) % 3, (rank + 1) % 3\none, out = np.full(1, float(rank)), np.zeros(1)\n"
TOPOLOGIES = """\
grid = comm.Create_cart([3], periods=[True])
graph = comm.Create_graph([2, 4, 6], [2, 1, 0, 2, 1, 0])
adjacent = comm.Create_dist_graph_adjacent([left, right], [left, right])
"""
NEIGHBOURS = """\
for topology in (grid, graph, adjacent):
    both = np.zeros(2)
    topology.Neighbor_allgather(one, both)
    assert list(both) == topology.neighbor_allgather(rank) == [left, right]
"""
WINDOW = "memory = np.zeros(1)\nwindow = MPI.Win.Create(memory, comm=comm)\n"
PUT = "window.Fence(); window.Put(one, right); window.Fence()\nassert memory[0] == left\n"
PAIR = "pair = [comm.Recv_init(out, left, 3), comm.Send_init(one, right, 3)]\n"
SHIFT = "one[0] = rank + 7; MPI.Prequest.Startall(pair); MPI.Request.Waitall(pair)\nassert out[0] == left + 7\n"
WRITE = "file.Write_at_all(8 * rank, one); file.Sync(); comm.Barrier(); file.Read_at_all(8 * left, out)\n"
WRITE += "assert out[0] == left\n"
INTER = "half = comm.Split(rank // 2)\ninter = half.Create_intercomm(0, comm, 0 if rank == 2 else 2)\n"


@pytest.fixture
def ranks(ranks, tmp_path):
    ranks.healthy(f"path = {str(tmp_path / 'data')!r}\n{RING}")
    return ranks


def calls(report, rank=0):
    cell = evidence_of(report)[0]
    return [cell.call(rank, event) for event in cell.ranks[rank].events]


def names(report, kind):
    return " ".join(call.operation.name for call in calls(report) if call.kind == kind)


HEALTHY = {
    "files": (
        f"""{FILE}
file.Set_size(0); file.Preallocate(64); file.Set_atomicity(True)
file.Set_view(8 * rank, MPI.DOUBLE)
file.Write_all(one) if rank else file.Write_at_all(0, one)
file.Set_view(0, MPI.DOUBLE)
file.Read_at_all_begin(left, out); file.Read_at_all_end(out)
assert out[0] == left
file.Write_ordered(np.full(rank, 5.0)); file.Seek_shared(0); file.Read_shared(out)
assert out[0] == 5
file.Close()""",
        "File.Open File.Set_size File.Preallocate File.Set_atomicity File.Set_view File.Write_at_all File.Set_view "
        "File.Read_at_all_begin File.Write_ordered File.Seek_shared File.Close",
        "File.Read_at_all_end File.Read_shared",
    ),
    "a file that outlives its communicator, and a write that ranks start in another order": (
        f"""world, comm = comm, comm.Dup()\n{FILE}
if rank: comm.Ibarrier().Wait()
request = file.Iwrite_at_all(8 * rank, one)
if not rank: comm.Ibarrier().Wait()
request.Wait(); comm.Free(); file.Sync(); world.Barrier(); file.Read_at_all(8 * left, out); file.Close()
assert out[0] == left""",
        "Dup File.Open File.Iwrite_at_all Ibarrier File.Sync Barrier File.Read_at_all File.Close",
        "",
    ),
    "a file of one rank": (
        f"comm, path = MPI.COMM_SELF, path + str(rank)\n{FILE}if rank == 0: file.Write_all(one)\nfile.Close()",
        "",
        "",
    ),
    "constructors": (
        """copy, request = comm.Idup(); request.Wait()
assert copy.allreduce(rank) == 3
every, sizes = np.zeros(3), ([1] * 3, [0, 8, 16])
copy.Alltoallw([np.full(3, float(rank)), sizes, [MPI.DOUBLE] * 3], [every, sizes, [MPI.DOUBLE] * 3])
assert list(every) == [0, 1, 2]
copy.Free()
chain = comm.Create_dist_graph([rank], [1], [right])
assert chain.neighbor_alltoall([rank]) == [left]
uneven = np.zeros(left + 1)
chain.Ineighbor_allgather(np.ones(rank + 1), uneven).Wait()
assert uneven.all()""",
        "Idup allreduce Alltoallw Create_dist_graph neighbor_alltoall Ineighbor_allgather",
        "",
    ),
    "windows": (
        f"""{WINDOW}{PUT}
window.Lock(left); window.Get(out, left); window.Flush(left); window.Unlock(left)
assert out[0] == right
comm.Barrier()
window.Post(comm.group.Incl([right])); window.Start(comm.group.Incl([left])); window.Put(one, left)
window.Complete(); window.Wait(); window.Free()
assert memory[0] == right""",
        "Win.Create Win.Fence Win.Fence Barrier Win.Free",
        "Win.Lock Win.Flush Win.Unlock Win.Start Win.Complete Win.Wait",
    ),
    "persistent collectives that ranks start in another order": (
        """total = np.zeros(1)
both = [comm.Allreduce_init(one, total), comm.Allreduce_init(one, out, MPI.MAX)]
for _ in range(2):
    MPI.Prequest.Startall(both[::-1] if rank else both); MPI.Request.Waitall(both)
assert (total[0], out[0]) == (3, 2)
for request in both: request.Free()""",
        "Allreduce_init Allreduce_init" + " persistent Allreduce" * 4,
        "",
    ),
    "intercommunicators": (
        f"""{INTER}
assert inter.allgather(rank) == ([0, 1] if rank == 2 else [2]) and inter.allreduce(1) == (2 if rank == 2 else 1)
if rank == 0: inter.Recv(out, 0); inter.Irecv(out, 0).Wait()
if rank == 2: inter.Send(one, 0); inter.Send(one, 0)
assert inter.Merge().allreduce(rank) == 3""",
        "Split Create_intercomm allreduce",
        "Create_intercomm allgather allreduce Recv Wait Merge",
    ),
}


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("family", HEALTHY)
def test_healthy_use_gives_right_results_and_a_record_with_a_line_for_each_call(ranks, family, guard):
    code, collectives, untraced = HEALTHY[family]
    report = ranks.healthy(code, guard=guard)
    assert (names(report, Kind.COLLECTIVE), names(report, Kind.UNTRACED)) == (collectives, untraced)
    assert all(call.state == State.DONE and call.frame for call in calls(report))


def test_messages_of_every_form_are_counted(ranks):
    report = ranks.healthy(f"""{PAIR}{SHIFT}
block = MPI.DOUBLE.Create_contiguous(1).Commit()
send = comm.Send_init([one, 1, block], right); block.Free()
send.Start(); comm.Recv(out, left); send.Wait(); send.Wait()
one[0] = rank; comm.Sendrecv_replace(one, right, source=left)
assert one[0] == left
comm.Isendrecv(one, right, 5, out, left, 5).Wait()
assert out[0] == right
comm.Irecv(out, MPI.PROC_NULL).Wait()""")
    seen = [call for call in calls(report) if call.kind == Kind.RECEIVE]
    assert [(call.operation.name, call.peer, call.tag, call.seq) for call in seen] == [
        ("persistent Recv", 2, 3, 1),
        ("Recv", 2, 0, 2),
        ("Sendrecv_replace", 2, 0, 3),
        ("Isendrecv", 2, 5, 4),
    ]
    assert all(call.state == State.DONE and call.kind != Kind.UNTRACED for call in calls(report))
    assert not evidence_of(report)[0].tables.blind


SKIPPED = {
    "write": (FILE, "file.Write_at_all(8 * rank, one)", WRITE + "file.Close()"),
    "close": (FILE, "file.Close()", WRITE + "file.Close()"),
    "Idup": ("", "comm.Idup()[1].Wait()", "copy, request = comm.Idup(); request.Wait(); copy.Barrier()"),
    "graph": ("", "comm.Create_dist_graph_adjacent([left], [right])", TOPOLOGIES + NEIGHBOURS),
    "neighbours": (TOPOLOGIES, "grid.Neighbor_alltoall(np.ones(2), np.ones(2))", NEIGHBOURS),
    "fence": (WINDOW, "window.Fence()", PUT + "window.Free()"),
    "persistent collective": ("total = comm.Allreduce_init(one, out)", "total.Start(); total.Wait()", ""),
}


@pytest.mark.parametrize("family", SKIPPED)
def test_a_rank_that_skips_a_call_is_absent_and_the_object_works_afterwards(ranks, family):
    before, call, after = SKIPPED[family]
    ranks.healthy(before)
    report = ranks.run(f"try:\n    if rank != 2: {call}\nexcept MPI.Exception:\n    swallowed = True")
    assert (report.cause, report.culprits) == ("absent", [2]), str(report)
    ranks.healthy(f"assert 'swallowed' not in globals() and comm.allreduce(rank) == 3\n{after}")


def test_persistent_messages_that_were_given_up_work_again_in_the_next_cell(ranks):
    report = ranks.run(f"{PAIR}if rank != 2: MPI.Prequest.Startall(pair); MPI.Request.Waitall(pair)")
    assert report.cause == "absent", str(report)
    ranks.healthy(SHIFT + "if rank == 0: comm.Send(one, 1, 3)\nif rank == 1: pair[0].Start(); pair[0].Wait()")


def test_a_skipped_write_is_absent_though_the_rank_waits_in_a_later_collective(ranks):
    report = ranks.run(f"{FILE}if rank != 2: file.Write_at_all(8 * rank, one)\ncomm.allreduce(1)\nfile.Close()")
    assert (report.cause, report.culprits) == ("absent", [2]), str(report)
    ranks.healthy("file.Close()")


def test_a_rank_may_leave_a_neighbour_collective_to_send_what_a_distant_rank_waits_for(ranks):
    ranks.healthy("""
pair = comm.Create_dist_graph_adjacent(*[[[], [2], [1]][rank]] * 2)
if rank == 2: comm.recv(source=0)
assert pair.neighbor_allgather(rank) == [[], [2], [1]][rank]
if rank == 0: comm.send(1, 2)
""")


def test_a_wait_on_an_intercommunicator_is_on_record_and_can_be_cancelled(ranks):
    ranks.healthy(INTER)
    report = ranks.run("if rank == 0: inter.Recv(out, 0)", timeout=1)
    assert [(call.kind, call.operation.name, call.finished) for call in calls(report)] == [
        (Kind.UNTRACED, "Recv", False)
    ]
    ranks.healthy("assert inter.allreduce(1) == (2 if rank == 2 else 1)")


def test_a_wait_carries_the_thread_that_waits(ranks):
    report = ranks.healthy("""
requests = [comm.Irecv(out, left), comm.Ibarrier()]
thread = threading.Thread(target=MPI.Request.Waitall, args=[requests]); thread.start()
comm.Send(one, right); thread.join(); comm.Barrier()
""")
    background = {call.operation.name for call in calls(report) if call.flags & Flag.BACKGROUND}
    assert background == {"Irecv", "Waitall"}  # the barrier keeps its place among the cell's collectives


def test_a_recorded_job_that_uses_every_family_is_healthy(tmp_path):
    """Under `record` the shim blocks in MPI's own waits, where in a notebook it polls."""
    parts = [f"comm = MPI.COMM_WORLD\npath = 'data{n}'\n{RING}{code}" for n, (code, *_) in enumerate(HEALTHY.values())]
    parts += [f"comm = MPI.COMM_WORLD\n{RING}{TOPOLOGIES}{NEIGHBOURS}{PAIR}{SHIFT}"]
    parts += ["assert MPI.Comm.Abort.__name__ == 'Abort' and MPI.Comm.Abort.__doc__  # only `record` replaces it"]
    (tmp_path / "job.py").write_text("\n".join([MPI_SETUP, *parts]))
    mpiexec = [Path(ALLRANKS).with_name("mpiexec"), "-n", "3"]
    subprocess.run([*mpiexec, ALLRANKS, "record", "--out", "trace", "job.py"], cwd=tmp_path, check=True, timeout=100)
    result = allranks("report", tmp_path / "trace")
    assert result.returncode == 0, result.stdout


def test_wrapped_methods_keep_their_names_docstrings_and_signatures(ranks):
    describe = """
import inspect, re
from mpi4py import MPI
def describe(method):
    signature = re.sub("0x\\\\w+", "", str(inspect.signature(method)))
    return [method.__name__, method.__qualname__, method.__module__, method.__doc__, signature]
classes = [cls for cls in vars(MPI).values() if isinstance(cls, type) and cls.__module__ == MPI.__name__]
methods = [getattr(cls, name) for cls in classes for name in vars(cls) if not name.startswith("_")]
methods = [method for method in methods if hasattr(method, "__code__")]
described = [describe(method) for method in methods]
"""
    plain = f"import json, mpi4py; mpi4py.rc.initialize = False\n{describe}print(json.dumps(described))"
    originals = json.loads(subprocess.run([sys.executable, "-c", plain], capture_output=True, check=True).stdout)
    ranks.healthy(describe)
    assert ranks.pull("described") == originals
    assert ranks.pull("sum(hasattr(method, '__wrapped__') for method in methods)") > 200
