"""Count the NaNs and infinities in this rank's own shards."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from allranks.arrays.leaves import is_jax_array, portable, shards
from allranks.rank.probes.jax.private import buffers, unseen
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
    """On the host."""
    with jax.transfer_guard("allow"):
        parts = [portable(part) for value in values if is_inexact(value) for part in shards(value).values()]
    return Census(sum(int(np.isnan(part).sum()) for part in parts), sum(int(np.isinf(part).sum()) for part in parts))


def count_results(results: Sequence[Any]) -> Census:
    """A sum is finite only if all its terms are. So each device adds up its shards, and mostly that settles it."""
    arrays = [result for result in results if is_jax_array(result) and is_inexact(result)]
    by_device = defaultdict(list)
    for array in arrays:
        for shard in buffers.local_handles(array):
            by_device[shard.sharding].append(shard)
    with tolerate("add up the results on their devices", Exception), jax.transfer_guard("allow"):
        sums = [_adder(sharding, tuple((s.shape, s.dtype) for s in own))(own) for sharding, own in by_device.items()]
        if all(np.isfinite(np.asarray(each)) for each in sums):
            return Census()
    return count(arrays)


def is_inexact(value: Any) -> bool:
    return isinstance(value, float | complex) or (hasattr(value, "dtype") and _is_inexact_type(value.dtype))


@functools.cache
def _is_inexact_type(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@functools.lru_cache(maxsize=1024)
def _adder(sharding: Any, types: tuple[Type, ...]) -> Callable[[Sequence[Any]], Any]:
    parts, arguments = [], []
    for index, (shape, dtype) in enumerate(types):
        wide = np.dtype(np.float32) if dtype.itemsize < 4 else dtype  # or the sum would soon overflow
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
    """The programs would keep an old backend alive."""
    _adder.cache_clear()
