"""What peek makes of ranks that wait for GPUs or TPUs, on made-up sightings."""

import pytest

from allranks.frontends.cli import peek as command
from allranks.readers.stacks import watching
from allranks.readers.stacks.sightings import Doing, JobEndedError, Place, Process, Sighting, Survey
from allranks.trace.entries import Frame


def at(*lines, moved=False):
    sightings = []
    for rank, line in enumerate(lines):
        place = Place(Doing.DEVICE, "in a compiled program", (Frame("train.py", line),))
        process = Process(10 + rank, variables={"RANK": str(rank)})
        sightings.append(Sighting(process, 10, place, moved=moved, awaits_accelerator=True))
    return Survey(sightings, [])


@pytest.mark.parametrize(
    ("surveys", "says"),
    [
        ([at(5, 5)], "no finding, but ranks 0-1 wait for their devices at one line"),
        ([at(5, 7), at(5, 7, moved=True)], "The ranks move"),
        ([at(5, 7), None], "Ranks 0-1 have just ended"),
        ([at(5, 7), at(5, 7)], "the ranks wait at different lines  (absent"),
    ],
)
def test_a_long_program_is_no_finding(surveys, says):
    by_seconds = dict(zip([watching.SECONDS, watching.LONGEST], surveys))

    def watch(seconds):
        if by_seconds[seconds] is None:
            raise JobEndedError("The job has ended.")
        return by_seconds[seconds]

    assert says in str(command._report("a job", watch, all_hosts=True))
