"""The mesh that `jax.set_mesh` puts around all operations."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from allranks.rank.probes.jax.private.imports import jax_module
from allranks.rank.probes.patching import Patches


def has_mesh() -> bool:
    """In this thread."""
    mesh = jax_module("mesh").get_concrete_mesh()
    return mesh is not None and not mesh.empty


def hook_set_mesh(patches: Patches, on_set: Callable[[], None]) -> None:
    """JAX's own helpers, such as `process_allgather`, set a mesh only around their own launch, and do not count."""

    def initialise(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("jax."):
            on_set()

    original = patches.wrap(jax_module("sharding_impls").set_mesh, "__init__", initialise)
