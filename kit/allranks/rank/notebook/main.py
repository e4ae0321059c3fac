"""Start an ipyparallel engine under a keeper."""

from __future__ import annotations

import os
import signal
import sys

from allranks.agent.keeper import fork_under_keeper


def main() -> None:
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
