"""The agent of a notebook's rank: sends its trace and output to the notebook, and carries out the notebook's orders."""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import signal
import sys
import threading
import time

from allranks.agent.watch import RankWatch
from allranks.protocol import agent
from allranks.protocol.channel import CLOSED, Channel, LogForwarder, connect
from allranks.protocol.message import WireMessage
from allranks.protocol.prompt import DebuggerEvent
from allranks.protocol.rank import OrderDone, StartRelay, WatchMe
from allranks.protocol.testing import PhaseOutcome
from allranks.rank.probes import frames
from allranks.trace import records
from allranks.trace.entries.cells import Cut
from allranks.trace.entries.process import ProcessState
from allranks.verbose import logger, tolerate

TICK_SECONDS = 0.04
# Each tick disturbs a loop of small collectives on a full host. So ticks grow with the time since a rank stood still.
_TICK_SHARE = 1 / 30
_LONGEST_TICK_SECONDS = 0.15  # the ranks' copies of a line must still arrive in time to be folded
# A rank that keeps recording is not stuck, so its records can wait and travel in bulk.
BULK_SECONDS = 1.0
WAITING_SECONDS = 0.2
_PIPE_SIZE = 1 << 20
_FLOOD_BYTES = 16_384


class Relay:
    """The main thread watches the rank and reads orders. Whatever may be slow runs in other threads."""

    def __init__(self, rank: Channel) -> None:
        self._rank = rank
        watched = rank.receive(WatchMe)
        self._start = start = rank.receive(StartRelay)
        self._watch = RankWatch(watched)
        self._notebook = _greet_notebook(start)
        os.dup2(start.launchers_stderr, 2)  # until now the rank has kept our errors, to say why we did not start
        os.close(start.launchers_stderr)
        logger.handlers = [LogForwarder(self._notebook, f"the agent of rank {start.rank}")]
        self._rank_orders: queue.SimpleQueue[agent.RankOrder] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._sent_at = 0.0
        self._waiting = False
        os.set_blocking(start.stdout, False)
        os.set_blocking(start.stderr, False)

    def run(self) -> None:
        """Relay until the notebook has gone."""
        threading.Thread(target=self._pass_orders_on, daemon=True).start()
        threading.Thread(target=self._hear_the_rank, daemon=True).start()
        self._watch.start_measuring()
        progress, was_quiet = 0, True
        pause, quiet_at = TICK_SECONDS, time.monotonic()
        with contextlib.suppress(*CLOSED):
            while True:
                if self._notebook.has_data(pause):
                    self._obey(self._notebook.receive(agent.Order))
                    continue
                before, progress = progress, self._watch.tail.progress()
                quiet = before == progress
                is_flooded = self._send(with_trace=self._is_trace_due(quiet, was_quiet), quiet=quiet)
                if quiet or self._watch.tail.seconds_since_progress() > TICK_SECONDS:  # it may have just got stuck
                    quiet_at = time.monotonic()
                pause = 0 if is_flooded else _tick_after(time.monotonic() - quiet_at)
                was_quiet = quiet

    def _is_trace_due(self, quiet: bool, was_quiet: bool) -> bool:
        """Whether to send the trace now. `quiet` says that the rank has added no record in this tick."""
        if self._watch.check():
            return True
        if quiet and (not was_quiet or self._watch.tail.has_status()):
            return True
        period = BULK_SECONDS
        if quiet and self._waiting:
            period = WAITING_SECONDS
        return time.monotonic() - self._sent_at > period

    def finish(self) -> None:
        """End a rank that allranks started. An attached one is unhooked, and keeps running."""
        if not self._start.owned:
            with tolerate("tell the rank to detach", *CLOSED):
                self._rank.send(agent.Detach())
            return
        self._watch.signal(signal.SIGKILL)
        if self._start.remote_profile_to_delete:
            shutil.rmtree(self._start.remote_profile_to_delete, ignore_errors=True)

    def _send(
        self,
        *,
        with_trace: bool,
        quiet: bool = True,
        answers: int = 0,
        debugger: DebuggerEvent | None = None,
        phase_outcome: PhaseOutcome | None = None,
    ) -> bool:
        """Send an update. Returns whether output arrives faster than we look."""
        with self._sending:
            stdout, stderr = _read_available(self._start.stdout), _read_available(self._start.stderr)
            self._watch.read_stdout(stdout)
            self._watch.read_stderr(stderr)
            changes = []
            if with_trace:
                changes = self._watch.changes()
                self._sent_at = time.monotonic()
                self._waiting = quiet and self._watch.tail.waiting()
            if with_trace or stdout or stderr:
                stalled = self._waiting or self._watch.stopped
                update = agent.Update(stdout, stderr, stalled, answers, debugger, phase_outcome)
                self._notebook.send(update, agent.pack_changes(changes))
            return len(stdout) + len(stderr) > _FLOOD_BYTES

    def _obey(self, order: agent.Order) -> None:
        watch = self._watch
        watch.check()
        match order:
            case agent.TakeStacks():
                threading.Thread(target=self._send_stacks, args=(order,), daemon=True).start()
                return
            case agent.AskNccl():
                threading.Thread(target=self._send_nccl_counts, args=(order,), daemon=True).start()
                return
            case agent.RankOrder() if not (watch.dead or watch.stopped):
                self._rank_orders.put(order)
                return
            case agent.ClaimCode():
                frames.claim(order.path)
            case agent.Interrupt():
                watch.signal(signal.SIGINT)
            case agent.HaltMpi():
                watch.halt_mpi(order.level)
            case agent.ReleaseMpi():
                watch.set_control_word(records.RELEASE_AT, "<Q", order.serial)
            case agent.CutCell():
                watch.status.add(Cut(order.cell, time.time_ns(), order.reason))
            case agent.RestartWaits() if not watch.stopped:
                watch.status.add(ProcessState(time.time_ns(), "running"))
        self._send(with_trace=True, answers=order.id)

    def _send_stacks(self, order: agent.TakeStacks) -> None:
        with tolerate("send the stacks", *CLOSED):
            self._send(with_trace=True)
            self._watch.take_stacks(native=order.native)
            self._send(with_trace=True, answers=order.id)

    def _send_nccl_counts(self, order: agent.AskNccl) -> None:
        self._watch.ask_nccl()
        with tolerate("send NCCL's counts", *CLOSED):
            self._send(with_trace=True, answers=order.id)

    def _pass_orders_on(self) -> None:
        """Send the rank its orders. That blocks once a rank that holds the GIL has let the socket fill up."""
        with tolerate("pass an order on to the rank", *CLOSED):
            while True:
                self._rank.send(self._rank_orders.get())

    def _hear_the_rank(self) -> None:
        with contextlib.suppress(*CLOSED):
            while True:
                message = self._rank.receive(WireMessage)
                if isinstance(message, OrderDone):
                    self._send(with_trace=True, answers=message.id)
                elif isinstance(message, DebuggerEvent):
                    self._send(with_trace=True, debugger=message)
                elif isinstance(message, PhaseOutcome):
                    self._send(with_trace=True, phase_outcome=message)


def _greet_notebook(start: StartRelay) -> Channel:
    try:
        notebook = connect(start.notebook, start.key)
        notebook.send(agent.AgentHello(start.rank))
    except CLOSED as error:
        host, port = start.notebook
        sys.exit(f"Cannot reach {host}:{port}: {error!r}. Check the firewall.")
    return notebook


def _tick_after(busy_seconds: float) -> float:
    return min(max(busy_seconds * _TICK_SHARE, TICK_SECONDS), _LONGEST_TICK_SECONDS)


def _read_available(fd: int) -> bytes:
    try:
        return os.read(fd, _PIPE_SIZE)
    except BlockingIOError:
        return b""


def main() -> None:
    relay = Relay(Channel.inherited(os.dup(0)))
    try:
        relay.run()
    finally:
        relay.finish()
    os._exit(0)  # the launcher waits for us, and there is nothing to flush


if __name__ == "__main__":
    main()
