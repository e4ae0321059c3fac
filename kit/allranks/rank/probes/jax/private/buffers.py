"""Where an array's data lies, or will be put."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from allranks.rank.probes.jax.private.imports import jax_module
from allranks.rank.probes.patching import Patches


def local_handles(array: Any) -> list[Any]:
    """Other arrays on the buffers of this one. They do not hinder donation, which deletes them too."""
    if array.sharding.is_fully_replicated:
        return [array._fully_replicated_shard()]
    return list(array._arrays)


def local_devices(sharding: Any) -> list[Any]:
    """In the order of the `local_handles` of an array with this sharding."""
    return list(sharding._addressable_device_assignment)


def is_committed(array: Any) -> bool:
    return bool(array._committed)


def ambient_mesh() -> Any:
    """The mesh that `jax.set_mesh` has put around all operations of this thread."""
    return jax_module("mesh").get_concrete_mesh()


@contextmanager
def outside_meshes() -> Iterator[None]:
    """Within it, operations are traced as if no mesh were set. In jax 0.7, `set_mesh` does not take None."""
    meshes = jax_module("mesh")
    setting = getattr(meshes, "device_context", None) or jax_module("config").device_context
    previous = setting.swap_local(meshes.empty_concrete_mesh)
    try:
        with meshes.use_abstract_mesh(meshes.empty_abstract_mesh):
            yield
    finally:
        setting.set_local(previous)


def has_ambient_mesh() -> bool:
    mesh = ambient_mesh()
    return mesh is not None and not mesh.empty


def hook_set_mesh(patches: Patches, on_set: Callable[[], None]) -> None:
    """Call `on_set` whenever the program sets a mesh.

    JAX's own helpers, such as `process_allgather`, set one only around their own launch, and do not count.
    """

    def initialise(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("jax."):
            on_set()

    original = patches.wrap(jax_module("sharding_impls").set_mesh, "__init__", initialise)


def hook_waits(patches: Patches, wrap: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]) -> None:
    """Wrap the ways to wait for arrays: a read of the value, and `block_until_ready` for one array or for a tree."""
    array, client = jax_module("array").ArrayImpl, jax_module("lib").xla_client
    patches.set(array, "_value", property(wrap(array._value.fget)))
    patches.set(array, "block_until_ready", wrap(array.block_until_ready))
    patches.set(client, "batched_block_until_ready", wrap(client.batched_block_until_ready))


def is_concrete_array_type(kind: type) -> bool:
    """Whether this is the class of JAX's arrays. Unlike `isinstance`, it asks no object for its class."""
    return kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jax")


def is_jit_options_type(kind: type) -> bool:
    """Whether this is the class in which a jitted function keeps what `jax.jit` was told."""
    return kind.__name__ == "PjitInfo" and kind.__module__.startswith("jax")


def closures_of_jitted(value: object) -> list[types.FunctionType]:
    """The Python functions that a jitted one calls back, and in which its shardings live. Empty for other values."""
    if type(value).__name__ != "PjitFunction":
        return []
    return [held for held in gc.get_referents(value) if isinstance(held, types.FunctionType)]
