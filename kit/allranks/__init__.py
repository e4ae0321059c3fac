"""Run code on all ranks of a JAX or MPI job, and name the first place where they disagree.

PYTEST_DONT_REWRITE: under `allranks record -m pytest` this package is imported first, which pytest would warn of.
"""

from __future__ import annotations

import importlib
from typing import Any

from allranks.errors import AllranksError, Divergence

__all__ = ["AllranksError", "Cluster", "Divergence", "Report", "diff", "load", "record"]

# Loaded on first use: a recorded rank imports this package too, and must stay light.
_HOMES = {
    "Cluster": "allranks.cluster.cluster",
    "Report": "allranks.report",
    "diff": "allranks.report",
    "load": "allranks.report",
    "record": "allranks.rank.record.in_process",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'allranks' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module("allranks.frontends.magics").register(shell)
