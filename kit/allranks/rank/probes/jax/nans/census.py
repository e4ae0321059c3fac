"""Count the NaNs and infinities in this rank's own shards."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from allranks.arrays import unseen
from allranks.arrays.leaves import is_jax_array, portable, shards
from allranks.rank.probes.jax.private import buffers
from allranks.verbose import tolerate

_PART = """
    %wide{i} = stablehlo.convert %array{i} : ({array}) -> {wide}
    %zero{i} = stablehlo.constant dense<{zero}> : {scalar}
    %sum{i} = stablehlo.reduce(%wide{i} init: %zero{i}) applies stablehlo.add across dimensions = {axes}
        : ({wide}, {scalar}) -> {scalar}
    %size{i} = stablehlo.abs %sum{i} : ({scalar}) -> {real}
    %single{i} = stablehlo.convert %size{i} : ({real}) -> tensor<f32>
    %total{next} = stablehlo.add %total{i}, %single{i} : tensor<f32>
"""
_PROGRAM = """
module @allranks_sum {{
  func.func @main({arguments}) -> tensor<f32> {{
    %total0 = stablehlo.constant dense<0.0> : tensor<f32>
    {parts}
    return %total{count} : tensor<f32>
  }}
}}
"""

Type = tuple[tuple[int, ...], np.dtype[Any]]


class Census(NamedTuple):
    nans: int = 0
    infinities: int = 0


def count(values: Iterable[Any]) -> Census:
    """Count on the host."""
    nans, infinities = 0, 0
    for value in values:
        if not is_inexact(value):
            continue
        with jax.transfer_guard("allow"):
            for shard in shards(value).values():
                part = portable(shard)
                nans += int(np.isnan(part).sum())
                infinities += int(np.isinf(part).sum())
    return Census(nans, infinities)


def count_results(results: Sequence[Any]) -> Census:
    """Count, mostly without reading the arrays: each device adds up its shards, and a finite sum settles it."""
    arrays, by_device = [], defaultdict(list)
    for result in results:
        if is_jax_array(result) and is_inexact(result):
            arrays.append(result)
            for shard in buffers.local_handles(result):
                by_device[shard.sharding].append(shard)
    with tolerate("add up the results on their devices", RuntimeError, Exception), jax.transfer_guard("allow"):
        sums = []
        for sharding, own in by_device.items():
            types = tuple((shard.shape, shard.dtype) for shard in own)
            sums.append(_adder(sharding, types)(own))
        if np.isfinite([np.asarray(each) for each in sums]).all():
            return Census()
    return count(arrays)


def is_inexact(value: Any) -> bool:
    """Whether its type has NaNs."""
    if isinstance(value, float | complex):
        return True
    return hasattr(value, "dtype") and _is_inexact_type(value.dtype)


@functools.cache
def _is_inexact_type(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@functools.lru_cache(maxsize=1024)
def _adder(sharding: Any, types: tuple[Type, ...]) -> Callable[[Sequence[Any]], Any]:
    """A program that adds up all elements of arrays of these types, on the one device of `sharding`."""
    parts, arguments = [], []
    for index, (shape, dtype) in enumerate(types):
        wide = dtype
        if dtype.itemsize < 4:  # its sum would soon overflow
            wide = np.dtype(np.float32)
        real = np.finfo(wide).dtype
        names = {"array": (shape, dtype), "wide": (shape, wide), "scalar": ((), wide), "real": ((), real)}
        spelled = {name: unseen.tensor_type(*each) for name, each in names.items()}
        zero = "(0.0, 0.0)" if wide.kind == "c" else "0.0"
        parts.append(_PART.format(i=index, next=index + 1, zero=zero, axes=list(range(len(shape))), **spelled))
        arguments.append(f"%array{index}: {spelled['array']}")
    [device] = sharding.device_set
    text = _PROGRAM.format(arguments=", ".join(arguments), parts="".join(parts), count=len(types))
    return unseen.compile_unseen(text, device)


def forget() -> None:
    """Drop the programs, which would keep an old backend alive."""
    _adder.cache_clear()
