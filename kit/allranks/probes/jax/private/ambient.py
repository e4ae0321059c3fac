"""The mesh that `jax.set_mesh` puts around all operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from allranks.probes.jax.private.imports import jax_module
from allranks.probes.patching import Patches


def has_mesh() -> bool:
    """In this thread."""
    mesh = jax_module("mesh").get_concrete_mesh()
    return mesh is not None and not mesh.empty


def hook_set_mesh(patches: Patches, on_set: Callable[[], None]) -> None:
    def initialise(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        on_set()

    original = patches.wrap(jax_module("sharding_impls").set_mesh, "__init__", initialise)
