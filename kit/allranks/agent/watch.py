"""Observe one rank from outside, and add to its trace what it cannot write itself."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import struct
import time
from collections import deque

import psutil

from allranks.agent import stacks
from allranks.agent.entries import entries_in
from allranks.agent.keeper import END_OF_PROCESS_1
from allranks.agent.memory.kills import MemoryKills
from allranks.agent.memory.watch import MemoryWatch
from allranks.agent.messages import RuntimeMessages
from allranks.agent.nccl.client import RasService, find_service
from allranks.agent.sampling.sampler import Sampler
from allranks.agent.timing.timekeeper import Timekeeper
from allranks.protocol import vitals
from allranks.protocol.channel import CLOSED, Channel
from allranks.protocol.message import WireMessage
from allranks.protocol.rank import GotSigterm, RankExited, WatchMe
from allranks.runtimes.messages import classify
from allranks.trace import records
from allranks.trace.changes import Change, Tail
from allranks.trace.entries.base import Frame
from allranks.trace.entries.process import RAS_PORT, Death, MainThread, Message, ProcessState, Settings, Stack
from allranks.trace.writing.live import Journal, anonymous_file
from allranks.verbose import tolerate

_NCCL_WARNING = re.compile(rb"[\w.-]{1,255}:[0-9]+:[0-9]+ \[-?[0-9]+\] .{0,200}[NR]CCL WARN .*")
_SAMPLE_SECONDS = 0.25  # the system counts CPU time in steps of 10 ms
_SUMS_SECONDS = 3.0  # for which a cell's end waits for its timing. An agent that is silent for 5 s counts as lost.
_SUMS_SECONDS_AT_DEATH = 0.1  # a scheduler may kill us at any moment


class _CpuMeter:
    """Samples a process's CPU time as the agent goes, so that a stack need not wait for a measurement."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._samples = deque([self._read()], maxlen=2)

    def _read(self) -> tuple[float, float]:
        times = self._process.cpu_times()
        return time.monotonic(), times.user + times.system

    def sample(self) -> None:
        if time.monotonic() - self._samples[-1][0] >= _SAMPLE_SECONDS:
            self._samples.append(self._read())

    def cores(self) -> float:
        """Return the CPU seconds per second, over the last half second or so."""
        began, used_before = self._samples[0]
        missing = began + _SAMPLE_SECONDS - time.monotonic()
        if missing > 0:  # the agent has only just started
            time.sleep(missing)
        now, used = self._read()
        return round((used - used_before) / (now - began), 2)


class RankWatch:
    """What both kinds of agent know of their rank: its trace, its stacks, and whether it is stopped or dead."""

    def __init__(self, rank: WatchMe) -> None:
        self.pid, self.fds = rank.pid, {**rank.trace, records.TIMING: anonymous_file()}
        self.tail = Tail(self.fds)
        self.status = Journal(self.fds[records.STATUS])
        self.dead = False
        self.stopped = False
        self.is_heard = False  # somebody passes its error output to `read_stderr`
        self.got_sigterm = False  # as far as others tell; a container's misses the agent
        self._exit_status = ""
        self._main_thread: int | None = None  # if the rank has named one
        self._faults, self._dumps = rank.faults, rank.dumps
        self._keeper: Channel | None = None
        if rank.keeper is not None:
            self._keeper = Channel.inherited(rank.keeper)
        self.messages = RuntimeMessages(self.status)
        self._memory_kills = MemoryKills()
        self._sources = stacks.UsersSources(self.fds[records.TABLES])
        self.sampler = Sampler(self.pid, self.fds, self._sources)
        self.timekeeper = Timekeeper(self.fds, self.sampler.subscribe(), self.status)
        self._memory = MemoryWatch(
            self.pid, self.fds[vitals.FILE], self.status, self.sampler.place_now, self.tail.progress
        )
        self._process: psutil.Process | None = None
        self._meter: _CpuMeter | None = None
        self._ras: RasService | None = None
        self._ras_port = ""  # if the rank has named one
        with tolerate("find the rank's process", psutil.Error):
            self._process = psutil.Process(self.pid)
            self._meter = _CpuMeter(self._process)

    def start_measuring(self) -> None:
        """Start the threads for time and memory. Call this last: where threads are limited, the others matter more."""
        with tolerate("start measuring", RuntimeError):
            self._memory.start()
            self.sampler.start()
            self.timekeeper.start()

    def check(self) -> bool:
        """Record a death, a stop or a resumption. Returns whether there was one."""
        if self.dead:
            return False
        with contextlib.suppress(*CLOSED):  # the keeper was killed, which the rank's death will tell
            self._hear_keeper(seconds=0)
        state = self._state()
        if state in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
            self.dead = True
            with tolerate("add the last reading of memory", Exception):
                self._memory.write_last()
            self.status.add(self._death())
            return True
        self._memory_kills.sample()
        is_stopped = state == psutil.STATUS_STOPPED
        if is_stopped == self.stopped:
            return False
        self.stopped = is_stopped
        self.status.add(ProcessState(time.time_ns(), "stopped" if is_stopped else "running"))
        return True

    def _state(self) -> str:
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return psutil.STATUS_DEAD
        except PermissionError:  # it has become another user's
            return psutil.STATUS_RUNNING
        if self._process and self._meter:
            with contextlib.suppress(psutil.Error):  # it has died just now
                self._meter.sample()
                return self._process.status()
        return psutil.STATUS_RUNNING

    def changes(self) -> list[Change]:
        """Return what is new in the rank's files since the last call."""
        if self.dead:
            self.messages.write_held()
        with tolerate("add the readings of memory", Exception):
            self._memory.write()
        changes = self.tail.changes()
        self._sources.catch_up()
        if self.timekeeper.finish_if_ended(changes, _SUMS_SECONDS_AT_DEATH if self.dead else _SUMS_SECONDS):
            changes += self.tail.changes()
        for named in entries_in(changes, MainThread):
            self._main_thread = named.thread
        for settings in entries_in(changes, Settings):
            self._ras_port = settings.values.get(RAS_PORT, self._ras_port)
        return changes

    def take_stacks(self, *, native: bool = False) -> None:
        """Add the rank's stacks to its trace. With `native` also the C++ frames, which takes seconds."""
        if self.dead or self._meter is None:
            return
        cores = None
        with tolerate("measure the rank's CPU time", psutil.Error, OSError):
            cores = self._meter.cores()
        threads = stacks.python_stacks(self.pid, self._dumps, self._main_thread)
        functions: tuple[str, ...] = ()
        if native and not self.stopped:  # unwinding stops the process and resumes it, which would thaw a frozen one
            functions = stacks.native_stack(self.pid)
        self.messages.write_held()
        self.has_nccl()  # so that an answer which another agent gets can be traced to this rank
        self.status.add(Stack(time.time_ns(), threads, functions, cores))

    def has_nccl(self) -> bool:
        """Whether NCCL's RAS service listens in the rank. When it is first seen to, the trace gets its addresses."""
        if self._ras is None:
            self._ras = find_service(self.pid, port=self._ras_port)
            if self._ras:
                self.status.add(self._ras.identity)
        return self._ras is not None

    def ask_nccl(self) -> bool:
        """Add NCCL's counts for the whole job to the trace, which takes seconds. Returns whether it was asked."""
        if self.dead or self.stopped or not self.has_nccl():
            return False
        assert self._ras
        self.status.add(self._ras.status())
        return True

    def read_stderr(self, data: bytes, *, shared: bool = False) -> None:
        """Keep the warnings of XLA and GPU libraries, and the words with which a runtime ends a process."""
        for line in data.decode(errors="replace").split("\n"):
            if classify(line).role:
                self.messages.add(Message(time.time_ns(), line.strip()[:600], shared))

    def read_stdout(self, data: bytes, *, shared: bool = False) -> None:
        """Keep NCCL's warnings, which go there. All else is the program's own text, whatever it looks like."""
        if b"CCL WARN" not in data:
            return
        for line in data.split(b"\n"):
            if b"CCL WARN" in line and (warning := _NCCL_WARNING.search(line)):
                self.read_stderr(warning[0], shared=shared)

    def signal(self, number: int) -> None:
        if self.pid == 1 and number == signal.SIGKILL:
            number = END_OF_PROCESS_1
        if not self.dead:
            with tolerate("signal the rank", OSError):
                os.kill(self.pid, number)

    def has_lost_entries(self) -> bool:
        """Whether the rank has failed to add to one of its journals."""
        return os.pread(self.fds[records.RINGS[0]], 1, records.LOST_AT) != b"\0"

    def set_control_word(self, offset: int, layout: str, value: int) -> None:
        """Set a word that the MPI shim polls."""
        os.pwrite(self.fds["mpi.ring"], struct.pack(layout, value), offset)

    def halt_mpi(self, level: int) -> None:
        """Raise the level of `records.Halt`. A rank that was cancelled early must not go back to being frozen."""
        [current] = os.pread(self.fds["mpi.ring"], 1, records.HALT_AT)
        self.set_control_word(records.HALT_AT, "<B", max(level, current))

    def _death(self) -> Death:
        now = time.time_ns()
        fault = os.pread(self._faults, 1 << 16, 0).decode(errors="replace")
        with tolerate("hear the exit status from the keeper", *CLOSED):
            self._hear_keeper(seconds=1.0)
        how = self._exit_status
        fatal = re.search(r"Fatal Python error: (.*)", fault)
        if fatal and not how:
            how = fatal[1].lower()
        frames: tuple[Frame, ...] = ()
        if threads := stacks.parse_dump(fault):
            frames = threads[0].frames
        return Death(now, how, frames, out_of_memory=self._memory_kills.is_recent(), was_heard=self.is_heard)

    def _hear_keeper(self, seconds: float) -> None:
        """Take in what only the rank's parent learns, if that is a keeper. Its last message is the exit status."""
        while self._keeper and not self._exit_status and self._keeper.has_data(seconds):
            match self._keeper.receive(WireMessage):
                case GotSigterm():
                    self.got_sigterm = True
                case RankExited(code=code):
                    self._exit_status = _describe_exit(code)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"killed by signal {-code}"
