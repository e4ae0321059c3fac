"""Start an ipyparallel engine under a keeper: a parent process that learns how the engine ends."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import sys

from allranks.channel import CLOSED, Channel
from allranks.engine.hash_seed import restart_with_own_hash_seed
from allranks.log import tolerate
from allranks.protocol.rank import RankExited

_PR_SET_PDEATHSIG = 1


def fork_under_keeper() -> None:
    """Returns in the child. The parent reports the child's exit status to its agent.

    It then stays for as long as the agent does. Otherwise mpiexec and srun would kill the surviving ranks.
    """
    ours, theirs = socket.socketpair()
    child = os.fork()
    if child == 0:
        ours.close()
        os.environ["ALLRANKS_KEEPER"] = str(theirs.detach())
        with tolerate("tie the engine to its keeper", AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    theirs.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with tolerate("tell the agent the exit status", *CLOSED):
        Channel(ours).send(RankExited(code))
        ours.recv(1)
    os._exit(code if code >= 0 else 128 - code)


def main() -> None:
    restart_with_own_hash_seed()
    fork_under_keeper()
    # The engine catches SIGTERM. The user's worker processes must not, or a multiprocessing pool cannot end them.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    from ipyparallel.engine.app import IPEngine

    if os.environ.pop("ALLRANKS_PRELOAD", None):
        import jax  # noqa: F401 (the controller is still starting, so this time is free)
    # With --mpi the engine would import mpi4py, before the shim can be loaded.
    engine = IPEngine.instance()
    engine.initialize([argument for argument in sys.argv[1:] if argument != "--mpi"])
    engine.redirect_output = lambda socket: None  # output goes through the agent
    engine.start()


if __name__ == "__main__":
    main()
