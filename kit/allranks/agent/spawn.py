"""Start the agent, from inside its rank. The two then talk over a socket that is the agent's stdin."""

from __future__ import annotations

import faulthandler
import os
import signal
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterable

from allranks.agent.ptrace import allow_reading_by
from allranks.protocol.channel import Channel
from allranks.protocol.rank import WatchMe
from allranks.trace.writing.live import anonymous_file

STACK_SIGNAL = signal.SIGURG  # harmless by default, and used by neither MPI nor Slurm
# Prints the pid of its arguments' process, and exits. The shell would give a background job no stdin.
_IN_BACKGROUND = ["/bin/sh", "-c", 'exec 9<&0; "$@" <&9 9<&- >/dev/null & echo $!', "sh"]


class AgentProcess:
    """Runs `module` as this rank's agent. It inherits the files of the `trace`, and `other_fds`.

    A `detached` agent is no child of the rank, whose program may wait for all its children, or kill them.
    """

    def __init__(
        self,
        module: str,
        trace: dict[str, int],
        other_fds: Iterable[int] = (),
        stderr: int | None = None,
        *,
        detached: bool = False,
    ) -> None:
        self._faults, self._dumps = anonymous_file(), anonymous_file()
        ours, theirs = socket.socketpair()
        # A module of the user's on PYTHONPATH must not stand in for one of the standard library's.
        path = [sysconfig.get_path("stdlib"), *filter(None, [os.environ.get("PYTHONPATH")])]
        with theirs:
            self._process = subprocess.Popen(
                [*(_IN_BACKGROUND if detached else []), sys.executable, "-P", "-m", module],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE if detached else subprocess.DEVNULL,
                stderr=stderr,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
                pass_fds=[*trace.values(), self._faults, self._dumps, *other_fds],
                start_new_session=True,  # mpiexec kills a rank's whole process group
            )
        self.pid = int(self._process.communicate()[0]) if detached else self._process.pid
        self.channel = Channel(ours)
        self.channel.send(WatchMe(os.getpid(), trace, self._faults, self._dumps))
        self.handles_faults = not faulthandler.is_enabled()
        if self.handles_faults:
            faulthandler.enable(self._faults, all_threads=False)
        faulthandler.register(STACK_SIGNAL, self._dumps)
        allow_reading_by(self.pid)

    def stop_dumping_stacks(self) -> None:
        """Give faulthandler back to the program, and close the files to which it wrote."""
        faulthandler.unregister(STACK_SIGNAL)
        if self.handles_faults:
            faulthandler.disable()
        os.close(self._faults)
        os.close(self._dumps)

    def wait(self) -> None:
        self.channel.close()
        self._process.wait()
