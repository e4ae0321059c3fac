"""Notice that a recorded rank has fallen quiet, collect the evidence, and have the job judged."""

from __future__ import annotations

import time
from dataclasses import dataclass

from allranks.agent.to_storage.inquiries import Inquiries
from allranks.agent.to_storage.judge import Judge
from allranks.agent.to_storage.meeting.choice import Meetings
from allranks.agent.to_storage.meeting.place import MeetingPlace
from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.stderr import ErrorOutput
from allranks.agent.to_storage.trace_copy import TraceCopy
from allranks.agent.watch import RankWatch
from allranks.diagnosis.timing.timeouts import Policy, Signs, Timers, next_actions
from allranks.protocol.posts import Conclusion, Inquiry, RollCall
from allranks.verbose import tolerate

QUICK_TICK_SECONDS = 0.1
_TICK_SECONDS = 1.0
_TICKS_PER_TIMEOUT = 30
_NATIVE_STACKS = 2  # so many ranks take one, since it stops the process for seconds


def tick_for(timeout: float, usual: float) -> float:
    """Shorten a tick for a short timeout. Or a busy rank could seem quiet for that long, and verdicts would be late."""
    return min(usual, max(timeout / _TICKS_PER_TIMEOUT, QUICK_TICK_SECONDS))


@dataclass
class Motion:
    """What the thread that copies the trace has last seen of the rank."""

    active_at: float  # when it last got on
    is_waiting: bool = False  # in a call that waits for others
    was_suspended: bool = False  # together with its agent, and the trace has yet to say so


class HangWatch:
    """One agent's part in the verdict on a job that stands still."""

    def __init__(
        self,
        timeout: float,
        watch: RankWatch,
        motion: Motion,
        milestones: Milestones,
        meetings: Meetings,
        copy: TraceCopy,
        stderr: ErrorOutput,
        inquiries: Inquiries,
        judge: Judge,
    ) -> None:
        self._timeout = timeout
        self._watch, self._motion, self._milestones = watch, motion, milestones
        self._meetings, self._copy, self._stderr = meetings, copy, stderr
        self._inquiries, self._judge = inquiries, judge

    def run(self) -> None:
        """Carry out what `next_actions` decides, until the rank has died. This needs a thread of its own."""
        timers = Timers.start(time.monotonic())
        while not self._watch.dead:
            time.sleep(tick_for(self._timeout, _TICK_SECONDS))
            meeting = self._meetings.current()
            has_nothing_to_show = meeting is None and not self._milestones.has_begun_to_join
            if has_nothing_to_show or self._motion.was_suspended or self._watch.stopped:
                continue
            policy = Policy.for_recorded_job(self._timeout, self._copy.round_seconds)
            signs = Signs(
                active_at=self._motion.active_at,
                is_suspect=self._milestones.is_lone_world,
                has_verdict=self._judge.has_verdict,
            )
            actions, timers = next_actions(policy, timers, signs, time.monotonic())
            if actions.take_stacks:
                self._collect_evidence(meeting, has_timed_out=actions.has_timed_out)
            if actions.diagnose:
                with tolerate("judge the job", OSError, Exception):
                    self._look(policy)

    def _collect_evidence(self, meeting: MeetingPlace | None, *, has_timed_out: bool) -> None:
        if has_timed_out:
            self._stderr.read_end_of_file()
            self._copy.note_timeout()
        is_among_the_first = meeting is not None and meeting.rank < _NATIVE_STACKS
        may_pause = is_among_the_first and not self._watch.has_nccl()  # NCCL would tell the judge that it is lost
        self._watch.take_stacks(native=has_timed_out and self._motion.is_waiting and may_pause)
        if self._motion.is_waiting or self._milestones.is_exiting:
            self._inquiries.at_pause()

    def _look(self, policy: Policy) -> None:
        is_lone_world = self._milestones.is_lone_world
        # A process that has not begun to join may be one of several tasks that have nothing to do with each other.
        may_be_independent = self._copy.is_in_startup_folder and not self._milestones.is_joining
        if may_be_independent and not is_lone_world:
            return
        self._meetings.look_for_other_folders()
        meeting = self._meetings.current()
        if meeting is None:
            return
        if is_lone_world:
            self._judge.look_for_lone_worlds(meeting, policy)
        else:
            self._judge.look_for_hang(meeting, policy, is_waiting=self._motion.is_waiting)

    def read_posts(self, meeting: MeetingPlace) -> None:
        """Help the agent that judges the job. This may be slow, and is for another thread than `run`."""
        quiet = time.monotonic() - self._motion.active_at
        if self._milestones.is_exiting:  # a last look at the job must not wait for a slow poll
            quiet = max(quiet, self._timeout)
        for post in meeting.news(quiet):
            match post:
                case Inquiry():
                    self._inquiries.answer_once(post, meeting.rank)
                case RollCall():
                    self._copy.hurry()
                case Conclusion():
                    self._judge.has_verdict = True
