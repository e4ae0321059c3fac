"""The agent of a recorded rank: copies its trace to the storage, and has a quiet job judged."""

from __future__ import annotations

import math
import os
import signal
import threading
import time

from allranks.agent.to_storage.abort import AbortOn
from allranks.agent.to_storage.delay_notes import DelayNotes
from allranks.agent.to_storage.full_memory import FullMemory
from allranks.agent.to_storage.hangs import QUICK_TICK_SECONDS, HangWatch, Motion, tick_for
from allranks.agent.to_storage.inquiries import Inquiries
from allranks.agent.to_storage.judge import Judge
from allranks.agent.to_storage.last_states import LastStates
from allranks.agent.to_storage.lone_start import LoneStart
from allranks.agent.to_storage.lookout.lookout import Lookout
from allranks.agent.to_storage.lookout.speaker import Speaker
from allranks.agent.to_storage.meeting.choice import Meetings
from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.stderr import ErrorOutput, is_first_on_this_host, tell_user
from allranks.agent.to_storage.trace_copy import open_copy
from allranks.agent.watch import RankWatch
from allranks.protocol.agent import Flushed
from allranks.protocol.channel import CLOSED, Channel
from allranks.protocol.message import WireMessage
from allranks.protocol.rank import RECORDED_CELL, Flush, OrderDone, StartRecording, WatchMe
from allranks.trace import records
from allranks.trace.entries.cells import Aftermath, Cut
from allranks.trace.entries.process import ProcessState, Stop
from allranks.verbose import tolerate

# On a full host, each time that a thread wakes costs the ranks up to a millisecond.
_TICK_SECONDS = 0.2
_BUSY_TICK_SECONDS = 0.5  # while the rank keeps recording
_QUICKEST_TICK_SECONDS = 0.002
_POSTS_TICK_SECONDS = 0.5  # no meeting is polled more often than once a second
_SUSPENDED_SECONDS = 1.0  # by which a tick must be late for the job to count as suspended
_KILL_SECONDS = 1.0  # from SIGTERM to SIGKILL


class RecordingAgent:
    """The main thread copies the trace. Others, which may be slow, judge hangs, read the posts and keep a lookout."""

    def __init__(self, rank: Channel) -> None:
        self._rank = rank
        self._watch = watch = RankWatch(rank.receive(WatchMe))
        self._options = options = rank.receive(StartRecording)
        self._stderr = ErrorOutput(watch, options.stderr)
        self._milestones = Milestones()
        self._copy = open_copy(options, watch, self._milestones)
        self._meetings = Meetings(options, watch.fds, self._milestones, self._copy)
        self._inquiries = Inquiries(rank, watch, self._milestones, options.history)
        self._last_states = LastStates(options, watch, self._milestones, self._meetings, self._inquiries)
        self._abort_on = AbortOn(options.abort_on)
        self._judge = Judge(self._copy, self._inquiries, abort=options.abort, abort_on=self._abort_on)
        self._speaker = Speaker(self._judge, self._abort_on, watch.fds, self._milestones, self._copy)
        self._lookout = Lookout(self._meetings, self._milestones, self._speaker)
        self._delay_notes = DelayNotes(self._meetings, self._milestones, watch.timekeeper)
        self._full_memory = FullMemory(self._milestones, self._copy)
        self._lone_start = LoneStart(self._milestones, self._meetings, self._judge, self._abort_on)
        self._motion = Motion(time.monotonic())
        self._hangs = HangWatch(
            options.timeout, watch, self._motion, self._milestones, self._meetings,
            self._copy, self._stderr, self._inquiries, self._judge,
        )  # fmt: skip

        self._rank_has_hung_up = False
        self._is_holding_rank = False  # it waits for our answer to its `Flush`
        self._asked_at = -math.inf  # when that came
        self._marked_at = self._flushed_at = time.monotonic()
        self._terminated_at = 0  # on the trace's clock
        self._warned = threading.Lock()  # taken for good by the thread that warns
        self._has_noted_loss = False

    def run(self) -> None:
        """Returns when the rank has died, and its trace is written."""
        self._handle_signals()
        threading.Thread(target=self._hangs.run, daemon=True).start()
        threading.Thread(target=self._follow_posts, daemon=True).start()
        threading.Thread(target=self._lookout.run, daemon=True).start()
        threading.Thread(target=self._delay_notes.run, daemon=True).start()
        self._watch.start_measuring()
        watch, progress, is_busy = self._watch, 0, False
        while not watch.dead:
            request = self._wait_for_flush_request(self._tick(is_busy))
            before, progress = progress, watch.tail.progress()
            is_busy = before != progress
            has_changed = watch.check()
            if has_changed or is_busy or self._motion.was_suspended:
                self._note_activity()
            is_due = time.monotonic() - self._flushed_at >= self._copy.flush_seconds
            if request or has_changed or is_due or watch.tail.has_status():
                self._flush(last=watch.dead or bool(request and request.is_last))
                if self._must_abort():
                    self._abort()
            if request:
                self._is_holding_rank = True
                self._delay_notes.hold_rank()
                self._lookout.hold_rank(has_open_requests=watch.tail.has_open_requests())
            if self._is_holding_rank and self._lookout.may_release_rank and self._delay_notes.may_release_rank:
                self._release_rank()
        # Only now, since a scheduler may kill us at any moment, and the death matters more.
        if self._inquiries.at_death():
            self._copy.write(watch.changes(), last=True)
        if self._last_states.tells_of_failure:
            with tolerate("judge the rank's death", Exception):
                self._speaker.speak_of_death()

    def _handle_signals(self) -> None:
        """Outlast the rank, though the scheduler signals every process of the job."""

        def note_termination(*_: object) -> None:
            self._terminated_at = time.time_ns()
            self._copy.hurry()

        def note_suspension(*_: object) -> None:
            self._motion.was_suspended = True

        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, note_termination)
        signal.signal(signal.SIGCONT, note_suspension)

    def _tick(self, is_busy: bool) -> float:
        """Return the seconds until the next look at the rank. A long tick must not put off a flush."""
        tick = tick_for(self._options.timeout, _BUSY_TICK_SECONDS if is_busy else _TICK_SECONDS)
        until_flush = self._flushed_at + self._copy.flush_seconds - time.monotonic()
        return min(tick, max(until_flush, _QUICKEST_TICK_SECONDS))

    def _wait_for_flush_request(self, tick: float) -> Flush | None:
        """Wait for one tick at most."""
        began = time.time()
        message = self._next_message(tick)
        if time.time() - began > tick + _SUSPENDED_SECONDS:  # a frozen container, or a laptop's sleep, sends no signal
            self._motion.was_suspended = True
        if isinstance(message, OrderDone):
            self._inquiries.hear(message)
        if not isinstance(message, Flush):
            return None
        self._asked_at = time.monotonic()
        if message.is_last:
            self._terminated_at = 0  # the script ends by itself
            self._inquiries.is_rank_leaving = True
        return message

    def _release_rank(self) -> None:
        """Let the rank go on, unless the last look has found a reason to end it."""
        self._is_holding_rank = False
        if self._must_abort():
            self._abort()
        with tolerate("answer the rank", *CLOSED):
            self._rank.send(Flushed())

    def _next_message(self, tick: float) -> WireMessage | None:
        # After a `Flush` the rank waits for our answer, and then its launcher waits for our end.
        seconds = max((time.monotonic() - self._asked_at) / 10, _QUICKEST_TICK_SECONDS)
        if self._rank_has_hung_up:
            time.sleep(min(seconds, QUICK_TICK_SECONDS))
        elif self._rank.has_data(min(seconds, tick)):
            try:
                return self._rank.receive(WireMessage)
            except CLOSED:
                self._rank_has_hung_up = True
        return None

    def _note_activity(self) -> None:
        self._motion.active_at = time.monotonic()
        self._judge.has_verdict = False

    # Copying

    def _flush(self, *, last: bool) -> None:
        self._add_observations(last)
        changes = self._watch.changes()
        has_come_further = self._milestones.read(changes)
        with tolerate("look out for faults", Exception):
            self._full_memory.read(changes)
            self._lookout.read(changes)
        if has_come_further or any(change.file in records.RINGS for change in changes):
            self._note_activity()
        self._motion.is_waiting = self._watch.tail.waiting() or self._milestones.is_joining
        self._inquiries.withdraw_outdated()
        if not self._copy.is_in_place:  # a store may take seconds, in which the rank's container goes
            self._update_last_state()
        self._copy.write(changes, last=last)
        self._update_last_state()
        if last:  # no time is left to agree on who warns
            self._warn()
        self._lone_start.update(last=last)
        self._flushed_at = time.monotonic()
        self._mark_progress()

    def _add_observations(self, last: bool) -> None:
        """Add to the trace what the rank cannot write itself."""
        watch = self._watch
        if self._motion.was_suspended and not watch.stopped:
            watch.status.add(ProcessState(time.time_ns(), "running"))
        self._motion.was_suspended = False
        if not self._has_noted_loss and watch.has_lost_entries():
            self._has_noted_loss = True
            watch.status.add(Stop(time.time_ns(), "the process could no longer add to it"))
        if last:
            self._stderr.catch_up()
            watch.messages.write_held()
        if not watch.dead:
            return
        if not self._milestones.has_ended:
            self._stderr.read_end_of_file()
        # A death after SIGTERM is no crash. The signal alone ends nothing: a job may go on to a checkpoint.
        if self._terminated_at:
            before_peers_failed = time.time_ns() - int(self._copy.round_seconds * 1e9)
            watch.status.add(Cut(RECORDED_CELL, max(self._terminated_at, before_peers_failed), "interrupt"))

    def _update_last_state(self) -> None:
        self._last_states.update(
            self._motion.active_at,
            is_waiting=self._motion.is_waiting,
            is_terminated=bool(self._terminated_at) or self._watch.got_sigterm,
            has_verdict=self._judge.has_verdict,
        )

    def _mark_progress(self) -> None:
        """Tell the other agents that our rank gets on, at most four times within a timeout."""
        is_due = self._flushed_at - self._marked_at >= self._options.timeout / 4
        if is_due and self._marked_at < self._motion.active_at:
            if meeting := self._meetings.current():
                meeting.mark_progress()
            self._marked_at = self._flushed_at

    def _warn(self, *, is_ours_to_say: bool = True) -> None:
        """Say once that the trace cannot be written, if that is so."""
        is_first_time = self._copy.warning and self._warned.acquire(blocking=False)
        if not (is_first_time and is_ours_to_say):
            return
        identity = self._milestones.identity
        if identity and identity.size > 1:
            job = records.digest(identity.run or self._options.launch, identity.size, self._options.out)
            if not is_first_on_this_host(job):
                return
        tell_user(self._copy.warning)

    def _must_abort(self) -> bool:
        meeting = self._meetings.current()
        if self._watch.dead or not (self._options.abort or self._options.abort_on):
            return False
        if self._judge.ends_job or self._abort_on.ordered_for:
            return True
        if self._motion.is_waiting and self._last_states.calls_for_abort(self._motion.active_at):
            return True
        return meeting is not None and meeting.is_aborted()

    def _abort(self) -> None:
        watch = self._watch
        reason = "timeout"
        if cause := self._abort_on.cause_of_order(self._meetings.current()):
            reason = "finding"
            watch.status.add(Aftermath(RECORDED_CELL, f"allranks ended the job, as --abort-on {cause} asked."))
        watch.status.add(Cut(RECORDED_CELL, time.time_ns(), reason))
        self._last_states.write_final(self._motion.active_at)
        self._flush(last=True)
        lag = self._copy.round_seconds
        if meeting := self._meetings.current():
            lag = max(lag, 1.5 * meeting.notice_seconds) + self._copy.lag
        for number, pause in ((signal.SIGTERM, lag), (signal.SIGKILL, _KILL_SECONDS)):
            time.sleep(pause)  # first for the other agents to get this far
            watch.check()
            watch.signal(number)
        self._flush(last=True)

    # Meeting the other agents

    def _follow_posts(self) -> None:
        meeting = None
        while not self._watch.dead:
            time.sleep(tick_for(self._options.timeout, _POSTS_TICK_SECONDS) if meeting else QUICK_TICK_SECONDS)
            with tolerate("meet the other agents", OSError, Exception):
                if self._copy.warning and not self._warned.locked():
                    self._warn(is_ours_to_say=self._meetings.is_first_to_say(self._copy.warning))
                self._meetings.look_for_peers()
                meeting = self._meetings.current()
                if meeting and self._milestones.has_begun_to_join:
                    self._hangs.read_posts(meeting)


def _leave() -> None:
    """Exit once the rank's error output is passed on. Python would also wait for a driver's hanging look-up in DNS."""
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    os._exit(0)


if __name__ == "__main__":
    RecordingAgent(Channel.inherited(os.dup(0))).run()
    _leave()
