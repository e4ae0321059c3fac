"""Give a process the hash seed that the run's seed has for its rank."""

from __future__ import annotations

import os
import sys

from allranks.rank.probes.delays.schedule import hash_seed
from allranks.runtimes.launchers import LAUNCHERS

SEED_VARIABLE = "ALLRANKS_RUN_SEED"
RANK_VARIABLE = "ALLRANKS_LOCAL_RANK"  # from the hub, where it starts the ranks without a launcher


def launcher_rank() -> int:
    """Return the rank that the launcher gave this process, or 0."""
    for name in [RANK_VARIABLE, *(launcher.rank for launcher in LAUNCHERS)]:
        if name in os.environ:
            return int(os.environ[name])
    return 0


def restart_with_own_hash_seed() -> None:
    """Start this process anew if the run has a seed.

    Python reads PYTHONHASHSEED only as it starts, and a launcher gives all its processes the same one.
    """
    if seed := os.environ.pop(SEED_VARIABLE, None):
        os.environ["PYTHONHASHSEED"] = str(hash_seed(int(seed), launcher_rank()))
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
