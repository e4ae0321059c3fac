"""Stand in as process 1 of a container.

When process 1 ends, the kernel kills all others, and it ignores signals that it has no handler for. So the agent could
neither record the death of such a rank nor end it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from typing import NoReturn

from allranks.protocol.channel import CLOSED, Channel
from allranks.protocol.rank import RankExited
from allranks.verbose import tolerate

_SI_KERNEL = 0x80  # a terminal's signal, which the rank gets by itself
_AGENT_SECONDS = 20


def fork_under_keeper() -> int:
    """Returns in the child, with the socket for its agent. The parent passes on signals, and the exit status."""
    ours, theirs = socket.socketpair()
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    rank = os.fork()
    if rank:
        theirs.close()
        _finish(_wait_for(rank), Channel(ours))
    ours.close()
    signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
    return theirs.detach()


def _wait_for(rank: int) -> int:
    while True:
        received = signal.sigwaitinfo(signal.valid_signals())
        if received.si_signo != signal.SIGCHLD and received.si_code != _SI_KERNEL:
            with contextlib.suppress(OSError):  # it has ended
                os.kill(rank, received.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # orphans, too, are ours to reap
            if ended[0] == rank:
                return os.waitstatus_to_exitcode(ended[1])


def _finish(code: int, agent: Channel) -> NoReturn:
    with tolerate("tell the agent the exit status", *CLOSED):
        agent.send(RankExited(code))
        agent.has_data(_AGENT_SECONDS)  # it hangs up when the trace is written
    os._exit(code if code >= 0 else 128 - code)
