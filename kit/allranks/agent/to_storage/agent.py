"""The agent of a recorded rank: copies its trace to the shared folder, and has a quiet job judged."""

from __future__ import annotations

import json
import os
import signal
import threading
import time

import msgspec

from allranks import ranges
from allranks.agent.to_storage.judge import Judge
from allranks.agent.to_storage.placement import Placement, RankPlace
from allranks.agent.to_storage.stderr import ErrorOutput, tell_user
from allranks.agent.to_storage.trace_copy import TraceCopy, reason_of
from allranks.agent.watch import Watch
from allranks.errors import AllranksError
from allranks.protocol.channel import CLOSED, Channel
from allranks.protocol.rank import Flush, Flushed, StartRecording, WatchMe
from allranks.trace import layout, records
from allranks.trace.changes import Change
from allranks.trace.entries import JAX_INIT, MPI_INIT, Cut, End, Exit, Identity, Join, ProcessState, Stop
from allranks.verbose import tolerate

TICK_SECONDS = 0.1
FIRST_STACK_SECONDS = 3.0
_SUSPENDED_SECONDS = 1.0  # by which a tick must be late for the job to count as suspended
_MILESTONES = (b'{"entry":"identity"', b'{"entry":"join"', b'{"entry":"exit"', b'{"entry":"end"')


class Milestones:
    """How far the rank has come, by its status journal."""

    def __init__(self) -> None:
        self.identity: Identity | None = None
        self.joins: dict[str, Join] = {}
        self.is_exiting = False
        self.has_ended = False

    def read(self, changes: list[Change]) -> bool:
        """Returns whether it has come further."""
        journal = b"".join(change.data for change in changes if change.file == records.STATUS)
        lines = [line for line in journal.splitlines() if line.startswith(_MILESTONES)]
        for line in lines:
            with tolerate("read a milestone", ValueError):
                self._add(msgspec.convert(json.loads(line), Identity | Join | Exit | End))
        return bool(lines)

    def _add(self, entry: Identity | Join | Exit | End) -> None:
        match entry:
            case Identity():
                self.identity = entry
            case Join():
                self.joins[entry.call] = entry.after(self.joins.get(entry.call))
            case Exit():
                self.is_exiting = True
            case End():
                self.has_ended = True

    @property
    def is_joining(self) -> bool:
        return any(join.state == "entered" for join in self.joins.values())

    @property
    def is_lone_world(self) -> bool:
        join = self.joins.get(MPI_INIT)
        return bool(join and join.size == 1 and join.launcher and join.launcher.is_mpi and not self.identity)


class RecordingAgent:
    """The main thread copies the trace. Another takes stacks and judges, which may be slow."""

    def __init__(self, rank: Channel) -> None:
        self._rank = rank
        self._rank_has_hung_up = False
        watched = rank.receive(WatchMe)
        self._options = options = rank.receive(StartRecording)
        self._watch = Watch(watched, options.keeper)
        self._stderr = ErrorOutput(self._watch, options.stderr)
        self._milestones = Milestones()
        self._placement = Placement(options)
        self._copy = TraceCopy(self._watch.fds)
        self._judge = Judge(self._copy, options.timeout, options.abort)
        self._is_starting = False  # in the start-up folder
        self._has_final_place = False
        self._is_waiting = False
        self._has_timed_out = threading.Event()  # a message to the main thread, which alone may move the trace
        self._active_at = self._marked_at = self._flushed_at = self._stack_at = time.monotonic()
        self._terminated_at = 0
        self._was_suspended = self._has_warned = self._has_noted_loss = False

    def run(self) -> None:
        # The scheduler signals every process of the job. Evidence must outlast the rank.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated_at", time.time_ns()))
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_was_suspended", True))
        threading.Thread(target=self._watch_for_hangs, daemon=True).start()
        watch, progress = self._watch, 0
        while not watch.dead:
            asked = self._wait_for_flush_request()
            if asked:  # the script ends by itself
                self._terminated_at = 0
            before, progress = progress, watch.tail.progress()
            changed = watch.check()
            if changed or before != progress or self._was_suspended:
                self._note_activity()
            if changed or asked or watch.tail.has_status() or time.monotonic() - self._flushed_at >= self._period:
                self._flush(last=asked or watch.dead)
                if self._options.abort and not watch.dead and (self._judge.ends_job or self._is_aborted()):
                    self._abort()
            if asked:
                with tolerate("answer the rank", *CLOSED):
                    self._rank.send(Flushed())

    @property
    def _period(self) -> float:
        return records.flush_seconds(self._copy.place.size if self._copy.place else 1)

    def _is_aborted(self) -> bool:
        place = self._copy.place
        return place is not None and place.board.is_aborted()

    def _wait_for_flush_request(self) -> bool:
        """Waits for one tick at most. Returns whether a request came."""
        began, asked = time.time(), False
        if self._rank_has_hung_up:
            time.sleep(TICK_SECONDS)
        elif self._rank.has_data(TICK_SECONDS):
            try:
                asked = bool(self._rank.receive(Flush))
            except CLOSED:
                self._rank_has_hung_up = True
        if time.time() - began > _SUSPENDED_SECONDS:  # a frozen container, or a laptop's sleep, sends no signal
            self._was_suspended = True
        return asked

    def _note_activity(self) -> None:
        self._active_at, self._judge.has_verdict = time.monotonic(), False

    # Copying

    def _flush(self, *, last: bool) -> None:
        self._add_observations(last)
        changes = self._watch.changes()
        if self._milestones.read(changes) or any(change.file in records.RINGS for change in changes):
            self._note_activity()
        self._is_waiting = self._watch.tail.waiting() or self._milestones.is_joining
        try:
            self._choose_place(last)
        except (OSError, AllranksError) as error:
            self._warn(reason_of(error))
        self._copy.write(changes, last=last)
        if self._copy.error:
            self._warn(self._copy.error)
        self._flushed_at = time.monotonic()
        if self._marked_at < self._active_at and self._flushed_at - self._marked_at >= self._options.timeout / 4:
            if self._copy.place:
                self._copy.place.board.mark_progress()
            self._marked_at = self._flushed_at
        if self._watch.dead or self._has_timed_out.is_set():
            self._has_timed_out.clear()
            self._note_job_formed_without_us(last)

    def _add_observations(self, last: bool) -> None:
        watch = self._watch
        if self._was_suspended and not watch.stopped:
            watch.status.add(ProcessState(time.time_ns(), "running"))
        self._was_suspended = False
        if not self._has_noted_loss and os.pread(watch.fds[records.RINGS[0]], 1, records.LOST_AT) != b"\0":
            self._has_noted_loss = True
            watch.status.add(Stop(time.time_ns(), "the process could no longer add to it"))
        if last:
            self._stderr.catch_up()
            watch.messages.write_held()
        if watch.dead and not self._milestones.has_ended:
            self._stderr.read_end_of_file()
        # A death after SIGTERM is no crash. The signal alone ends nothing: a job may go on to a checkpoint.
        if watch.dead and self._terminated_at:
            before_peers_failed = time.time_ns() - int(1.5 * self._period * 1e9)
            watch.status.add(Cut(1, max(self._terminated_at, before_peers_failed), "interrupt"))

    def _choose_place(self, last: bool) -> None:
        milestones, placement, copy = self._milestones, self._placement, self._copy
        expected = self._expected_rank_and_size()
        if milestones.identity:
            if not self._has_final_place:
                copy.move_to(self._place_in_job(milestones.identity))
                self._is_starting, self._has_final_place = False, True
        elif self._is_starting and copy.place and expected:
            layout.ensure_manifest(copy.place.folder, max(copy.place.size, expected[1]))
        elif expected:
            if last or milestones.is_lone_world or placement.is_slow_to_join(expected[1]):
                copy.move_to(placement.starting(*expected))
                self._is_starting = True
        elif copy.place is None and (last or milestones.joins or milestones.is_exiting or self._watch.tail.progress()):
            copy.move_to(placement.alone())

    def _place_in_job(self, identity: Identity) -> RankPlace:
        if identity.run:
            return self._placement.in_named_run(identity)
        join = self._milestones.joins.get(MPI_INIT)
        return self._placement.in_mpi_world(identity, join.time if join else identity.time)

    def _expected_rank_and_size(self) -> tuple[int, int] | None:
        """Of a process that has peers to meet."""
        launcher, join = self._options.launcher, self._milestones.joins.get(JAX_INIT)
        declared = min(join.size or 0, ranges.MAX_RANKS) if join else 0
        if launcher:
            return launcher.rank, max(launcher.size, declared)
        if join and join.rank is not None and declared > 1 and 0 <= join.rank < ranges.MAX_RANKS:
            return join.rank, declared
        return None

    def _note_job_formed_without_us(self, last: bool) -> None:
        join, place = self._milestones.joins.get(JAX_INIT), self._copy.place
        if not (self._is_starting and join and place) or join.formed_size:
            return
        with tolerate("look for the job of the others", OSError, AllranksError):
            if size := self._placement.formed_size(join, place):
                self._watch.status.add(msgspec.structs.replace(join, formed_size=size))
                layout.write_manifest(place.folder, place.size)  # as the newest run, which a report opens
                if last:  # no further copy will be made
                    self._copy.write(self._watch.changes(), last=True)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            tell_user(f"cannot write the trace to {self._options.out}: {reason}. The job goes on.")

    def _abort(self) -> None:
        watch = self._watch
        watch.status.add(Cut(1, time.time_ns(), "timeout"))
        self._flush(last=True)
        for number, pause in ((signal.SIGTERM, 1.5 * self._period), (signal.SIGKILL, 1.0)):
            time.sleep(pause)  # first for the other agents to get this far
            watch.check()
            watch.signal(number)
        self._flush(last=True)

    # Judging

    def _watch_for_hangs(self) -> None:
        timeout, stack_due = self._options.timeout, FIRST_STACK_SECONDS
        while True:
            time.sleep(TICK_SECONDS)
            place, now = self._copy.place, time.monotonic()
            if place is None or self._watch.stopped or self._was_suspended:
                continue
            quiet = now - self._active_at
            # The pause that earns a stack doubles, so that a job which pauses often soon pays for none.
            if min(stack_due, timeout) <= quiet and (quiet < timeout or self._lacks_stack(now)):
                self._take_stack(place, is_overdue=quiet >= timeout)
                stack_due = 2 * quiet
            with tolerate("judge the job", Exception):
                self._look(place, quiet)

    def _lacks_stack(self, now: float) -> bool:
        """One is due at the timeout, and again after each further one until there is a verdict."""
        timeout = self._options.timeout
        is_stale = now - self._stack_at >= max(timeout, FIRST_STACK_SECONDS) and not self._judge.has_verdict
        return self._stack_at < self._active_at + timeout or is_stale

    def _take_stack(self, place: RankPlace, *, is_overdue: bool) -> None:
        is_first = is_overdue and self._stack_at < self._active_at + self._options.timeout
        self._stack_at = time.monotonic()
        if is_first:
            self._stderr.read_end_of_file()
            self._has_timed_out.set()
        self._watch.take_stacks(native=is_first and self._is_waiting and place.rank < 2)

    def _look(self, place: RankPlace, quiet: float) -> None:
        if self._milestones.is_lone_world:
            self._judge.look_for_lone_worlds(place)
        elif self._is_starting and not self._milestones.is_joining:
            return  # it may be one of several tasks that have nothing to do with each other
        elif quiet >= self._options.timeout + 1.5 * self._period:
            self._judge.look_for_hang(place, is_waiting=self._is_waiting)


if __name__ == "__main__":
    RecordingAgent(Channel.inherited(os.dup(0))).run()
