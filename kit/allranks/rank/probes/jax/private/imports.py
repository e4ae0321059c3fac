"""JAX's private modules, imported on first use."""

from __future__ import annotations

import importlib
from typing import Any

from allranks.arrays.private import jax_module as jax_module


def jaxlib() -> Any:
    return importlib.import_module("jaxlib._jax")


def jaxlib_hlo() -> Any:
    try:
        return importlib.import_module("jaxlib._hlo")
    except ImportError:
        return jaxlib()
