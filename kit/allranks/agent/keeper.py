"""Run a rank under a keeper: a parent process that learns how the rank ends."""

from __future__ import annotations

import ctypes
import os
import signal
import socket

from allranks.protocol.channel import CLOSED, Channel
from allranks.protocol.rank import RankExited
from allranks.verbose import tolerate

VARIABLE = "ALLRANKS_KEEPER"  # the rank's end of the socket, which it hands to its agent
_PR_SET_PDEATHSIG = 1


def fork_under_keeper() -> None:
    """Returns in the child. The parent reports the child's exit status to its agent.

    It then stays for as long as the agent does. Otherwise mpiexec and srun would kill the surviving ranks.
    """
    ours, theirs = socket.socketpair()
    child = os.fork()
    if child == 0:
        ours.close()
        os.environ[VARIABLE] = str(theirs.detach())
        with tolerate("tie the rank to its keeper", AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    theirs.close()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTERM})  # it shares the rank's group
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with tolerate("tell the agent the exit status", *CLOSED):
        Channel(ours).send(RankExited(code))
        ours.recv(1)
    os._exit(code if code >= 0 else 128 - code)
