"""How long ranks are waited for while a cell is being stopped, with made-up traces."""

import math

import pytest

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.timing import grace
from allranks.diagnosis.verdict import diagnose
from allranks.trace.entries.cells import Return
from allranks.trace.entries.process import HOOKS, Exit
from allranks.trace.records import State
from tests.made_up import EPOCH, Job

HELD, ENTERED = {"state": State.HELD}, {"state": State.ENTERED}


def graph(job, after=1.0):
    return Evidence(job.cell(after)).graph


def diverged(size, usual, **options):
    """Rank 0 and the `usual` ranks are held at different calls. The others are still on their way."""
    return Job(size, **options).launch([0], shape="f32[5]", **HELD).launch(usual, **HELD)


def seconds_of_settling(job):
    verdict, limit = diagnose(job.cell(1.0)), grace.GRACE_SECONDS
    moving = grace.moving_ranks(verdict.evidence.graph, set(job.all))
    for elapsed in range(1000):
        limit = grace.settling_limit(verdict, moving, elapsed, limit)
        if not moving or elapsed >= limit:
            return elapsed
    return math.inf


@pytest.mark.parametrize(
    ("job", "seconds"),
    [
        pytest.param(diverged(3, [1, 2]), 0, id="all have come"),
        pytest.param(diverged(5, [1, 2, 3]), 3, id="the majority stands"),
        pytest.param(diverged(3, [1]), 15, id="the last rank decides"),
        pytest.param(diverged(3, [1], timeout=6), 6, id="within the timeout"),
        pytest.param(diverged(5, [1, 2, 3]).compile([4], **ENTERED), 63, id="it compiles"),
        pytest.param(diverged(5, [1, 2, 3], timeout=20).compile([4], **ENTERED), 23, id="it compiles too long"),
    ],
)
def test_ranks_on_their_way_get_longer_where_they_matter_or_compile(job, seconds):
    assert seconds_of_settling(job) == seconds


def test_a_rank_that_has_only_just_come_to_a_call_is_still_moving():
    assert grace.moving_ranks(graph(diverged(2, [1]), after=0.1), {0, 1}) == {0, 1}


def test_a_rank_is_not_interrupted_between_its_hold_and_its_call():
    entered = Job(2).launch([0, 1], **ENTERED)
    assert grace.is_about_to_enter(graph(Job(2).launch([0], **HELD)), {0})
    assert grace.is_about_to_enter(graph(entered, after=0.1), {0})
    assert not grace.is_about_to_enter(graph(entered), {0})
    assert not grace.is_about_to_enter(graph(Job(2).launch([0], **HELD)), {1})


def test_a_vote_of_mpi_is_waited_for_only_once_all_have_cast_theirs():
    assert grace.is_voting(graph(Job(2).mpi([0, 1], **HELD)))
    assert not grace.is_voting(graph(Job(2).mpi([0], **HELD)))


def test_ranks_inside_a_collective_are_not_waited_for_but_one_in_a_receive_is():
    inside = graph(Job(2).launch([0], **ENTERED))
    assert not grace.can_still_end(inside, {0})
    assert grace.can_still_end(inside, {0, 1})
    assert grace.can_still_end(graph(Job(2).receive(0, 1, **ENTERED)), {0})


def test_exit_hooks_get_the_timeout_unless_they_wait_for_a_peer():
    def exiting():
        return Job(2, timeout=10).set([0], returned=Return(1, EPOCH), exit=Exit(EPOCH, HOOKS))

    assert grace.is_leaving(graph(exiting(), after=9), 0)
    assert not grace.is_leaving(graph(exiting(), after=11), 0)
    assert not grace.is_leaving(graph(exiting().mpi([0], **ENTERED), after=3), 0)
    assert not grace.is_leaving(graph(exiting()), 1)


def test_a_teardown_gets_the_timeout_but_at_least_ten_seconds():
    assert [grace.teardown_limit(timeout) for timeout in (1, 60, None)] == [10, 60, math.inf]
