"""Where an array's data lies, or will be put."""

from __future__ import annotations

from typing import Any

from allranks.rank.probes.jax.private.imports import jax_module


def local_handles(array: Any) -> list[Any]:
    """Other arrays on the buffers of this one. They do not hinder donation, which deletes them too."""
    return [array._fully_replicated_shard()] if array.sharding.is_fully_replicated else list(array._arrays)


def is_committed(array: Any) -> bool:
    return bool(array._committed)


def ambient_mesh() -> Any:
    return jax_module("mesh").get_concrete_mesh()
