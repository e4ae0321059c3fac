"""Start the agent, from inside its rank. The two then talk over a socket that is the agent's stdin."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable

from allranks.channel import Channel
from allranks.log import tolerate
from allranks.protocol.rank import WatchMe
from allranks.trace.writer import anonymous_file

STACK_SIGNAL = signal.SIGURG  # harmless by default, and used by neither MPI nor Slurm
_PR_SET_PTRACER = 0x59616D61


class AgentProcess:
    """Runs `module` as this rank's agent. It inherits the files of the `trace`, and `other_fds`."""

    def __init__(
        self, module: str, trace: dict[str, int], other_fds: Iterable[int] = (), stderr: int | None = None
    ) -> None:
        self._faults, self._dumps = anonymous_file(), anonymous_file()
        self._handles_faults = not faulthandler.is_enabled()
        if self._handles_faults:
            faulthandler.enable(self._faults, all_threads=False)
        faulthandler.register(STACK_SIGNAL, self._dumps)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                pass_fds=[*trace.values(), self._faults, self._dumps, *other_fds],
                start_new_session=True,  # mpiexec kills a rank's whole process group
            )
        self.channel = Channel(ours)
        self.channel.send(WatchMe(os.getpid(), trace, self._faults, self._dumps))
        # Where Yama restricts ptrace, this lets our own py-spy in.
        with tolerate("allow the agent to read stacks", AttributeError, OSError):
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(self._process.pid), 0, 0, 0)

    def stop_dumping_stacks(self) -> None:
        """Give faulthandler back to the program, and close the files to which it wrote."""
        faulthandler.unregister(STACK_SIGNAL)
        if self._handles_faults:
            faulthandler.disable()
        os.close(self._faults)
        os.close(self._dumps)

    def wait(self) -> None:
        self.channel.close()
        self._process.wait()
