"""A slow step is no hang, however early someone asks."""

from allranks.diagnosis.pace import usual_wait
from allranks.trace.records import Flag, State
from tests.made_up import EPOCH, Job


def lasting(seconds):
    return {"start": EPOCH - int(seconds * 1e9), "end": EPOCH}


def test_the_usual_wait_follows_the_longest_communication_that_has_ended():
    job = Job(2)
    assert usual_wait(job.cell()) == 0
    job.mpi([0], **lasting(3)).mpi([1], **lasting(8)).compile([0], **lasting(90))
    job.receive(0, 1, flags=Flag.PEEK, **lasting(50)).mpi([0], state=State.ENTERED)
    assert usual_wait(job.cell(after=100)) == 16
