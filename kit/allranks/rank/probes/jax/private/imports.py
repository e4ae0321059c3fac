"""JAX's private modules, imported on first use."""

from __future__ import annotations

import importlib
from typing import Any


def jax_module(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


def jaxlib() -> Any:
    return importlib.import_module("jaxlib._jax")


def jaxlib_hlo() -> Any:
    try:
        return importlib.import_module("jaxlib._hlo")
    except ImportError:
        return jaxlib()
