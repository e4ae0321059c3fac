"""A recorded rank's side of its agent. The program must not notice the agent, nor suffer if it dies."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import select
import stat
import time
from typing import Any

import msgspec

from allranks.agent.spawn import AgentProcess
from allranks.protocol.channel import CLOSED
from allranks.protocol.rank import Flush, Flushed, StartRecording
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.verbose import tolerate

_FLUSH_SECONDS = 10


class AgentLink:
    """Starts the agent, and has it write the trace before the process ends."""

    def __init__(self, recorder: Recorder, options: StartRecording) -> None:
        self._stderr = _StderrPipe() if _is_own_pipe() else None
        options = msgspec.structs.replace(options, stderr=self._stderr.reader if self._stderr else None)
        passed = [fd for fd in (options.stderr, options.keeper) if fd is not None]
        self._agent = AgentProcess("allranks.agent.to_storage.agent", recorder.fds, passed, detached=True)
        self._agent.channel.send(options)
        self._socket = os.fstat(self._agent.channel.socket.fileno())
        if options.keeper is not None:
            os.close(options.keeper)
        recorder.tables.holder = recorder.status.holder = self._agent.pid
        self._disguise = Patches()
        if self._agent.handles_faults:
            self._hide_faulthandler()

    def share_stderr(self) -> None:
        """From now on the agent sees the runtime's own error output."""
        if self._stderr and self._is_connected():
            with tolerate("pass stderr through the agent", OSError, RuntimeError):
                self._stderr.divert(self._agent.channel.socket.fileno())

    def flush(self) -> None:
        """A scheduler kills the agent as soon as its rank has gone."""
        if self._stderr:
            self._stderr.restore()
        if not self._is_connected():
            time.sleep(0.5)  # the agent notices by itself, a little later
            return
        channel = self._agent.channel
        with tolerate("have the agent write the trace", *CLOSED):
            channel.send(Flush())
            if channel.has_data(_FLUSH_SECONDS):
                channel.receive(Flushed)

    def close(self) -> None:
        if self._is_connected():
            self._agent.channel.close()
        else:
            self._agent.channel.socket.detach()

    def leave_to_parent(self) -> None:
        """For a forked child, whose crash is not the rank's."""
        self.close()
        if self._stderr:
            self._stderr.close()
        if not faulthandler.is_enabled():
            faulthandler.disable()
        self._disguise.undo()

    def _is_connected(self) -> bool:
        return _is_same_file(self._agent.channel.socket.fileno(), self._socket)

    def _hide_faulthandler(self) -> None:
        """A program that finds it enabled does not enable it, and would then lose the traceback of its crash."""

        def enable(*args: Any, **kwargs: Any) -> None:
            self._disguise.undo()
            original(*args, **kwargs)

        original = self._disguise.wrap(faulthandler, "enable", enable)
        self._disguise.wrap(faulthandler, "is_enabled", lambda: False)


class _StderrPipe:
    """Takes the place of a stderr that is a pipe already, so that the program cannot tell."""

    def __init__(self) -> None:
        self._original = os.dup(2)
        self.reader, self._writer = os.pipe()
        self._original_file, self._pipe = os.fstat(2), os.fstat(self._writer)
        self._is_diverted = False

    def divert(self, agent_socket: int) -> None:
        if not self._is_diverted and _is_same_file(2, self._original_file) and _is_same_file(self._writer, self._pipe):
            _thread.start_new_thread(self._outlast_agent, (agent_socket,))  # unseen by `threading.enumerate`
            os.dup2(self._writer, 2)
            self._is_diverted = True

    def restore(self) -> None:
        if _is_same_file(2, self._pipe) and _is_same_file(self._original, self._original_file):
            os.dup2(self._original, 2)

    def close(self) -> None:
        """A child that becomes a daemon must not keep the launcher's pipe open through our copy."""
        for fd, file in ((self._original, self._original_file), (self.reader, self._pipe), (self._writer, self._pipe)):
            if _is_same_file(fd, file):
                os.close(fd)

    def _outlast_agent(self, agent_socket: int) -> None:
        """If the agent dies, pass on what is still written to the pipe, as by child processes."""
        hang_up = select.poll()
        hang_up.register(agent_socket, 0)
        [(_, event)] = hang_up.poll()
        if event & select.POLLNVAL:  # we closed it ourselves
            return
        self.restore()
        with contextlib.suppress(OSError):
            while _is_same_file(self.reader, self._pipe) and (data := os.read(self.reader, 1 << 16)):
                os.write(self._original, data)


def _is_own_pipe() -> bool:
    """If stdout leads to the same place, a detour for stderr alone would change the order of their lines."""
    stderr = os.fstat(2)
    return stat.S_ISFIFO(stderr.st_mode) and not _is_same_file(1, stderr)


def _is_same_file(fd: int, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), file)
    except OSError:
        return False
