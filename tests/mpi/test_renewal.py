"""What a failed cell costs: MPI has a fixed number of communicators, and replacing one cancels its open receives."""

import pytest

from allranks import AllranksError
from allranks.cluster.supervisor import health
from tests.ranks import words

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3, "mpi")]

# Copies of COMM_SELF are not traced, so each takes just one.
TAKE_ALL = """
taken = []
try:
    while True: taken.append(MPI.COMM_SELF.Dup())
except MPI.Exception:
    pass
"""
STALE_MESSAGE = "if rank == 0: other.send('stale', 1)"


@pytest.fixture
def ranks(ranks):
    ranks.healthy("other, room, left, right = comm.Dup(), np.zeros(1), (rank - 1) % 3, (rank + 1) % 3")
    return ranks


def spare_communicators(ranks):
    ranks.healthy(f"{TAKE_ALL}for each in taken: each.Free()\nspare = min(comm.allgather(len(taken)))")
    return ranks.pull("spare")


def test_calls_that_the_guard_stopped_cost_nothing_and_leave_open_receives_alone(ranks):
    ranks.healthy("standing = comm.Irecv(room, left, 7); comm.allreduce(1)")
    before = spare_communicators(ranks)
    failing = {
        "if rank: comm.Barrier()": "absent",
        "if rank == 0: comm.allreduce(1)": "absent",
        "comm.Bcast(np.zeros(1 + rank))": "mismatch",
        "other.recv()": "cycle",
        "comm.Barrier(); 1 / rank; comm.Barrier()": "error",
    }
    for source, cause in failing.items():
        assert ranks.run(source).cause == cause
        ranks.healthy("assert comm.allreduce(rank) == 3")
    assert spare_communicators(ranks) == before
    ranks.healthy("comm.Send(np.ones(1), right, 7); standing.Wait(); assert room[0] == 1")


def test_a_stale_message_spoils_only_its_own_communicator_whose_open_receives_then_fail(ranks):
    ranks.healthy("kept, lost, given_up = [each.Irecv(np.zeros(1), left, 7) for each in (comm, other, other)]")
    before = spare_communicators(ranks)
    assert ranks.run(STALE_MESSAGE).cause == "absent"
    assert spare_communicators(ranks) == before - 2
    ranks.healthy("comm.Send(room, right, 7); kept.Wait(); given_up.Cancel(); given_up.Wait()")
    report = ranks.run("lost.Wait()")
    assert report.cause == "error", str(report)
    assert "Post it again" in words(report)
    ranks.healthy("assert other.sendrecv(rank, right) == left")


@pytest.mark.spoils_cluster
def test_a_restart_is_advised_before_communicators_run_out_and_demanded_after(ranks, monkeypatch):
    monkeypatch.setattr(health, "_MANY_COMMUNICATORS", 3)
    ranks.run(STALE_MESSAGE)
    ranks.healthy(TAKE_ALL)
    assert "Run `%ranks restart` soon" in words(ranks.run(STALE_MESSAGE))
    with pytest.raises(AllranksError, match="MPI has no communicator left"):
        ranks.run("pass")
    assert ranks.pull("size") == 3
