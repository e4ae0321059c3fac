"""The agent of a recorded rank: copies its trace to the shared folder, and prints a verdict when the job hangs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import msgspec

from allranks.agent.watch import Watch
from allranks.channel import CLOSED, Channel
from allranks.errors import AllranksError
from allranks.log import tolerate
from allranks.protocol.rank import Flush, Flushed, StartRecording, WatchMe
from allranks.trace import folder, records
from allranks.trace.changes import Change, Tail
from allranks.trace.entries import Cut, Identity
from allranks.trace.records import digest

TICK_SECONDS = 0.1
FLUSH_SECONDS = 1.0  # what a SIGKILL of rank and agent together can lose
FIRST_STACK_SECONDS = 3.0
_PEERS_SECONDS = 1.5  # for the other agents to do the same


class RecordingAgent:
    """One loop that copies the trace. The agents of a job have no link, and cooperate through files in its folder."""

    def __init__(self, rank: Channel) -> None:
        self._rank = rank
        self._rank_has_hung_up = False
        self._watch = Watch(rank.receive(WatchMe))
        self._options = rank.receive(StartRecording)
        self._identity: Identity | None = None
        self._provisional = False
        self._warned = False
        self._active_at = time.monotonic()
        self._stack_due = min(FIRST_STACK_SECONDS, self._options.timeout)
        self._has_stack = self._has_verdict = False
        self._diagnosis_due = 0.0
        self._terminated_at = 0

    @property
    def _folder(self) -> Path:
        assert self._identity
        return Path(self._options.out, f"run-{self._identity.run}")

    def run(self) -> None:
        watch, flushed_at, progress = self._watch, 0.0, 0
        # The scheduler signals every process of the job. Evidence must outlast the rank.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated_at", time.time_ns()))
        while not watch.dead:
            asked = self._wait_for_flush_request()
            if asked:  # the script ends by itself
                self._terminated_at = 0
            before, progress = progress, watch.tail.progress()
            just_paused = before == progress and self._active_at >= flushed_at
            if before != progress:
                self._note_activity()
            if watch.check() or asked or just_paused or time.monotonic() - flushed_at > FLUSH_SECONDS:
                self._mark_cancellation()
                self._flush(last=asked or watch.dead)
                flushed_at = time.monotonic()
                self._check_for_hang()
            if asked:
                with tolerate("answer the rank", *CLOSED):
                    self._rank.send(Flushed())

    def _wait_for_flush_request(self) -> bool:
        """Waits for one tick at most. Returns whether a request came."""
        if self._rank_has_hung_up:
            time.sleep(TICK_SECONDS)
        elif self._rank.has_data(TICK_SECONDS):
            try:
                self._rank.receive(Flush)
                return True
            except CLOSED:
                self._rank_has_hung_up = True
        return False

    def _note_activity(self) -> None:
        self._active_at, self._has_stack, self._has_verdict = time.monotonic(), False, False

    def _mark_cancellation(self) -> None:
        """A death after SIGTERM is no crash. The signal alone ends nothing: a job may go on to a checkpoint."""
        if self._watch.dead and self._terminated_at:
            before_peers_failed = time.time_ns() - int(_PEERS_SECONDS * 1e9)
            self._watch.status.add(Cut(1, max(self._terminated_at, before_peers_failed), "interrupt"))

    def _flush(self, *, last: bool = False) -> None:
        watch = self._watch
        if self._identity is None or self._provisional:
            self._identify(anyway=last or watch.tail.progress() > 0)
        if self._identity is None:
            return
        changes = watch.changes()
        if any(change.file in records.RINGS for change in changes):
            self._note_activity()
        self._write(changes)

    def _write(self, changes: list[Change]) -> None:
        assert self._identity
        try:
            folder.create(self._folder, self._identity.size)
            folder.write(self._folder, self._identity.rank, changes)
        except OSError as error:
            self._watch.tail = Tail(self._watch.fds)  # start over, in case there is room later
            if not self._warned:
                self._warned = True
                _tell_user(
                    f"allranks: cannot write the trace to {self._options.out}: {error.strerror}. The job goes on."
                )

    def _identify(self, *, anyway: bool) -> None:
        """A process that computes without joining a job is a run of its own, until it does join one."""
        watch = self._watch
        status = os.pread(watch.fds[records.STATUS], 1 << 22, 0)
        found = re.search(rb'^\{"entry":"identity".*\}$', status, re.M)
        if found:
            if self._provisional:
                shutil.rmtree(self._folder, ignore_errors=True)
                watch.tail = Tail(watch.fds)
            self._identity, self._provisional = msgspec.convert(json.loads(found[0]), Identity), False
        elif anyway and self._identity is None:
            self._identity = Identity(0, 1, 0, socket.gethostname(), watch.pid, self._options.fallback_run)
            self._provisional = True

    def _check_for_hang(self) -> None:
        timeout, watch = self._options.timeout, self._watch
        quiet = time.monotonic() - self._active_at
        if self._identity is None or watch.dead:
            return
        if quiet >= self._stack_due and not self._has_stack:
            # The pause that earns a stack doubles, so that a job which pauses often soon pays for none.
            self._has_stack, self._stack_due = self._stack_due >= timeout, min(2 * quiet, timeout)
            watch.take_stacks(native=self._has_stack and watch.tail.waiting() and self._identity.rank < 2)
            self._write(watch.changes())
        if quiet >= timeout + _PEERS_SECONDS and not self._has_verdict:
            # FileExistsError means that another agent has taken this turn, or has printed this verdict.
            with tolerate("diagnose the hang", OSError), contextlib.suppress(FileExistsError):
                self._diagnose(max(timeout / 2, 2.0))
        if self._options.abort and (self._folder / "abort").exists():
            self._abort()

    def _diagnose(self, period: float) -> None:
        """Agents take turns to read the whole trace. One file per verdict keeps it from being printed twice."""
        if time.monotonic() < self._diagnosis_due:
            return
        self._diagnosis_due = time.monotonic() + period
        turn, waiting = int(time.time() / period), self._watch.tail.waiting()
        # Only a waiting rank reports an unreadable trace. Agents tick in step, so another could win all of its turns.
        (self._folder / f".turn-{turn}{'.waiting' if waiting else ''}").touch(0o600, exist_ok=False)
        for old in self._folder.glob(".turn-*"):
            if int(old.stem.removeprefix(".turn-")) < turn - 2:
                old.unlink(missing_ok=True)
        # NumPy is loaded only now: a healthy job never pays for it.
        from allranks.diagnosis.verdict import diagnose
        from allranks.views.text import verdict_text

        try:
            cell = folder.load(self._folder).cell(1)
        except AllranksError as error:
            if waiting:
                self._announce("none", f"a rank has waited past the timeout, but there is no verdict. {error}")
            return
        verdict = diagnose(cell)
        if verdict.findings:
            first = verdict.findings[0]
            hint = f"\n\nFor the timeline: allranks report {self._folder} --html report.html"
            name = f"{digest(first.culprits, sorted(first.marks.items())):016x}"
            self._announce(name, verdict_text(cell, verdict), hint)

    def _announce(self, name: str, text: str, hint: str = "") -> None:
        self._has_verdict = True
        path = self._folder / f"verdict-{name}.txt"
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text + "\n")
        _tell_user(f"allranks: {text}{hint}")
        if self._options.abort:
            (self._folder / "abort").touch(0o600)

    def _abort(self) -> None:
        watch = self._watch
        watch.status.add(Cut(1, time.time_ns(), "timeout"))
        self._flush()
        for number, pause in ((signal.SIGTERM, _PEERS_SECONDS), (signal.SIGKILL, 1.0)):
            time.sleep(pause)
            watch.signal(number)


def _tell_user(text: str) -> None:
    with contextlib.suppress(OSError):  # the log would go to the same place
        os.write(2, text.encode(errors="replace") + b"\n")


if __name__ == "__main__":
    RecordingAgent(Channel.inherited(os.dup(0))).run()
