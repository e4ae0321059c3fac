"""The timeouts of cells, tests and recorded jobs, with a made-up clock and made-up traces."""

import dataclasses
import subprocess
import sys

import pytest

from allranks.diagnosis.timing.outlook import outlook_of
from allranks.diagnosis.timing.timeouts import Outlook, Policy, Signs, Timers, next_actions
from allranks.diagnosis.verdict import diagnose
from allranks.trace.entries.process import Stack
from allranks.trace.records import State
from tests.made_up import EPOCH, Job

HELD, ENTERED = {"state": State.HELD}, {"state": State.ENTERED}
SUSPECT, CALM = Signs(is_suspect=True), Signs()
FAILED = Signs(has_failed=True, has_returned=True)


class Loop:
    """Ticks like a real loop, and notes when each action was asked for."""

    def __init__(self, policy, tick=0.5, cost=0.0):
        self.policy, self.tick, self.cost = policy, tick, cost
        self.now, self.timers, self.stop = 0.0, Timers.start(0.0), None
        self.asked = []

    def run(self, until, signs, look=None):
        """`look` gives the outlook at a time. Without it no outlook is passed back, as in an agent."""
        while self.now < until and not self.stop:
            self.now += self.tick
            actions = self._ask(signs)
            if actions.diagnose and look:
                self.now += self.cost
                self.stop = self._ask(signs, look(self.now)).stop
        return self

    def times(self, action):
        return sorted({now for now, actions in self.asked if getattr(actions, action)})

    def _ask(self, signs, outlook=None):
        actions, self.timers = next_actions(self.policy, self.timers, signs, self.now, outlook)
        self.asked.append((self.now, actions))
        return actions


def standing(job, since=0.0, unfinished=(0, 1)):
    """The outlook of ranks that have made no record since then."""
    return lambda now: outlook_of(diagnose(job.cell(now - since)), unfinished)


def one_waits(timeout):
    return Job(2, timeout=timeout).launch([0, 1]).launch([0], **HELD)


def compiling(cores):
    job = Job(2, timeout=8).launch([0, 1]).launch([0], **HELD).compile([1], **ENTERED)
    return job.set([1], stack=Stack(EPOCH, (), (), cores))


def test_the_timers_that_are_given_stay_as_they_were():
    timers = Timers.start(0.0)
    before = dataclasses.replace(timers)
    _, after = next_actions(Policy.for_cell(5), timers, FAILED, 3.0)
    assert timers == before != after


def test_an_agent_can_ask_without_loading_numpy():
    code = "import sys, allranks.diagnosis.timing.timeouts; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


# Cells


def test_a_cell_in_which_no_rank_waits_is_never_diagnosed_or_stopped():
    loop = Loop(Policy.for_cell(5), tick=10).run(10_000, CALM, standing(Job(2, timeout=5)))
    assert (loop.times("diagnose"), loop.stop) == ([], None)


def test_calls_that_differ_stop_a_cell_at_once():
    job = Job(2).launch([0], **HELD).launch([1], shape="f32[5]", **HELD)
    loop = Loop(Policy.for_cell(None)).run(100, SUSPECT, standing(job))
    assert (loop.stop, loop.now) == ("finding", 0.5)


def test_a_wait_gets_stacks_then_a_notice_and_stops_at_the_timeout():
    loop = Loop(Policy.for_cell(12)).run(100, SUSPECT, standing(one_waits(12)))
    assert (loop.stop, loop.now) == ("timeout", 12)
    assert loop.times("show_notice")[0] == 2
    assert loop.times("take_stacks") == [1, 2.5, 5.5, 9]  # at the tick after each gap of 1, 2.5 and 3 s


def test_without_a_timeout_a_wait_goes_on_and_its_stacks_thin_out():
    loop = Loop(Policy.for_cell(None), tick=1).run(10_000, SUSPECT, lambda now: Outlook(suspected_for=now))
    *_, before_last, last = loop.times("take_stacks")
    assert loop.stop is None
    assert last - before_last == pytest.approx(0.02 * before_last, abs=1)


def test_when_a_wait_ends_its_notice_goes_and_the_next_wait_starts_afresh():
    loop = Loop(Policy.for_cell(None)).run(20, SUSPECT, standing(one_waits(None))).run(30, CALM)
    assert loop.times("show_notice")[-1] == 20
    loop.run(31, SUSPECT, standing(one_waits(None), since=30))
    assert loop.times("take_stacks")[-1] == 31


def test_diagnoses_take_a_tenth_of_the_time_and_the_notice_stays_between_them():
    loop = Loop(Policy.for_cell(None), cost=1).run(100, SUSPECT, lambda now: Outlook(longest_wait=5))
    assert loop.times("diagnose")[:4] == [0.5, 2, 12, 22]  # the first may have been slow for its imports
    assert all(actions.show_notice for _, actions in loop.asked[1:])


def test_ranks_that_linger_after_another_has_ended_get_stacks_and_a_notice_but_no_timeout():
    job = Job(2, timeout=5).launch([0, 1]).end([0])
    loop = Loop(Policy.for_cell(5)).run(20, Signs(has_returned=True), standing(job, unfinished=[1]))
    assert (loop.times("take_stacks")[0], loop.times("show_notice")[0], loop.stop) == (2, 2.5, None)


def test_a_failure_stops_the_cell_as_soon_as_a_rank_waits_for_the_one_that_failed():
    loop = Loop(Policy.for_cell(60)).run(100, FAILED, standing(one_waits(60).raises([1])))
    assert (loop.stop, loop.now) == ("finding", 0.5)


@pytest.mark.parametrize(("timeout", "stop", "now"), [(10, "timeout", 16), (None, None, 30)])
def test_after_a_failure_the_others_have_the_whole_timeout_to_save_their_work(timeout, stop, now):
    job = Job(2, timeout=timeout).launch([0, 1]).raises([1])
    loop = Loop(Policy.for_cell(timeout)).run(5, CALM).run(30, FAILED, standing(job, unfinished=[0]))
    assert (loop.stop, loop.now) == (stop, now)


def test_after_a_failure_ranks_that_still_communicate_are_not_stopped():
    job = Job(3, timeout=5).launch([0, 1], members=[0, 1]).raises([2])
    loop = Loop(Policy.for_cell(5)).run(20, FAILED, lambda now: outlook_of(diagnose(job.cell(1)), [0, 1]))
    assert loop.stop is None


# Tests, which nobody attends


def test_a_test_whose_ranks_all_sleep_is_stopped_just_after_the_timeout():
    loop = Loop(Policy.for_test(8)).run(100, CALM, standing(Job(2, timeout=8)))
    assert (loop.stop, loop.now) == ("quiet", 9)


def test_a_tests_timeout_counts_from_its_last_communication():
    job = Job(2, timeout=8).launch([0, 1])
    loop = Loop(Policy.for_test(8)).run(6, CALM, standing(job)).run(100, CALM, standing(job, since=6))
    assert (loop.stop, loop.now) == ("quiet", 15)


def test_a_wait_that_begins_late_in_a_test_gets_its_own_timeout_and_no_notice():
    loop = Loop(Policy.for_test(8)).run(7, CALM, standing(Job(2, timeout=8)))
    loop.run(100, SUSPECT, standing(Job(2, timeout=8).launch([0], **HELD), since=7))
    assert (loop.stop, loop.now, loop.times("show_notice")) == ("timeout", 15, [])


def test_a_test_without_a_timeout_is_left_alone():
    loop = Loop(Policy.for_test(None), tick=100).run(100_000, CALM, standing(Job(2)))
    assert (loop.times("diagnose"), loop.stop) == ([], None)


def test_a_compilation_that_uses_the_cpu_is_excused_but_not_for_ever():
    job, loop = compiling(cores=1.0), Loop(Policy.for_test(8), tick=2.5)

    def look(now):
        return standing(job, since=max([0, *loop.times("restart_waits")]))(now)

    loop.run(2000, SUSPECT, look)
    assert (loop.times("measure")[0], loop.times("restart_waits")[0]) == (2.5, 5)
    assert (loop.stop, loop.now) == ("timeout", 910)


def test_a_compilation_that_uses_no_cpu_is_not_excused():
    loop = Loop(Policy.for_test(8)).run(100, SUSPECT, standing(compiling(cores=0.0)))
    assert loop.times("measure")
    assert (loop.times("restart_waits"), loop.stop) == ([], "timeout")
    assert loop.now <= 8.5


def test_a_compilation_does_not_put_off_a_certain_finding():
    job = Job(3, timeout=1).launch([0], **HELD).launch([1], shape="f32[5]", **HELD).compile([2], **ENTERED)
    loop = Loop(Policy.for_test(1)).run(100, SUSPECT, standing(job.set([2], stack=Stack(EPOCH, (), (), 1.0))))
    assert (loop.stop, loop.now) == ("finding", 0.5)


def test_a_cell_with_a_user_excuses_no_compilation():
    loop = Loop(Policy.for_cell(8)).run(100, SUSPECT, standing(compiling(cores=1.0)))
    assert (loop.times("measure"), loop.stop, loop.now) == ([], "timeout", 8)


# Recorded jobs


def test_an_agent_whose_rank_is_active_does_nothing():
    loop = Loop(Policy.for_recorded_job(20, lag=1.5))
    for second in range(1000):
        loop.run(second + 1, Signs(active_at=second))
    assert loop.times("take_stacks") == loop.times("diagnose") == []


def test_an_agent_takes_stacks_early_and_diagnoses_only_after_the_timeout():
    loop = Loop(Policy.for_recorded_job(20, lag=1.5)).run(60, CALM)
    assert loop.times("take_stacks") == [3, 6, 12, 20, 40, 60]
    assert loop.times("has_timed_out") == [20]
    assert loop.times("diagnose") == [21.5, 31.5, 41.5, 51.5]


def test_an_agent_rests_after_a_verdict_until_its_rank_has_moved_and_stalled_again():
    loop = Loop(Policy.for_recorded_job(20, lag=1.5)).run(22, CALM).run(100, Signs(has_verdict=True))
    assert (loop.times("take_stacks")[-1], loop.times("diagnose")) == (20, [21.5])
    loop.run(122, Signs(active_at=100))
    assert (loop.times("has_timed_out"), loop.times("diagnose")) == ([20, 120], [21.5, 121.5])


def test_a_job_that_pauses_often_soon_pays_for_no_stacks():
    loop = Loop(Policy.for_recorded_job(300, lag=1.5))
    for start in range(0, 1000, 10):
        loop.run(start + 10, Signs(active_at=start))
    assert loop.times("take_stacks") == [3, 6]


def test_a_short_timeout_gets_its_stacks_on_time_but_no_flood():
    loop = Loop(Policy.for_recorded_job(1, lag=0.5)).run(8, CALM)
    assert loop.times("take_stacks") == [1, 4, 7]
    assert loop.times("diagnose") == [1.5, 3.5, 5.5, 7.5]


def test_an_agent_with_a_suspicion_diagnoses_before_the_timeout():
    assert Loop(Policy.for_recorded_job(300, lag=1.5)).run(200, SUSPECT).times("diagnose") == [0.5, 150.5]
