"""Describe a compiled program for `--numbers`, at its first launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from msgspec.structs import replace

from allranks.arrays.leaves import plain_array
from allranks.arrays.owners import ranks_of
from allranks.arrays.spelling import shape_of
from allranks.protocol.checks import Rerun
from allranks.rank.probes import jax_frames
from allranks.rank.probes.jax.arguments import leaves_in_progress
from allranks.rank.probes.jax.numbers.shards import Plan
from allranks.rank.probes.jax.numbers.twins import Twin
from allranks.rank.probes.jax.numbers.uses import Uses
from allranks.rank.probes.jax.private import functions, jaxprs
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.functions import JittedFunction
from allranks.rank.probes.jax.private.keys import has_key_type
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.walk import is_jax_function
from allranks.trace import operations
from allranks.trace.entries.numbers import SketchedArray, SketchedFunction
from allranks.trace.privacy import public_path


@dataclass
class FollowedFunction:
    entry: SketchedFunction
    twin: Twin
    has_sums: bool
    constants: int  # among its inputs. They are left out, since older versions of JAX build them into the program.
    signature: int  # of the program, if this rank meets others in it
    meeting: tuple[Any, ...]  # then the devices of those ranks and its own
    id: int = 0  # once the entry has been written
    launches: int = 0  # in this cell
    plan: Plan | None = None  # for its results

    def wants_twin(self, rerun: Rerun) -> bool:
        if not self.entry.results or not (self.has_sums or self.entry.inputs):  # nothing would be nudged
            return False
        if self.entry.is_of_jax:  # there are many, and only those on several devices are compared
            return self.has_sums and self.entry.devices > 1 and not rerun.last_calls
        return rerun.measures_rounding


def describe(executable: Executable, program: Program | None, arguments: Sequence[Any]) -> FollowedFunction | None:
    """None for an operation of a shard_map outside `jit`, whose partial values differ by right."""
    if jax_frames.is_in_eager_shard_map():
        return None
    function = functions.function_of(executable)
    jaxpr, inputs = function.jaxpr(), executable.kept(arguments)[function.constants :]
    shardings = executable.argument_shardings()[function.constants :]
    names = _input_names(executable, function, arguments)
    paths = function.result_paths
    results = executable.results()
    if len(paths) != len(results):
        paths = tuple(f"result[{position}]" for position in range(len(results)))

    name, is_of_jax = executable.name, jaxpr is not None and is_jax_function(jaxpr)
    if jax_frames.is_in_pmap() and (call := jax_frames.jit_call_in_progress()):
        name, is_of_jax = getattr(call.function, "__name__", name), False
    devices = executable.devices()
    uses, arrays = Uses(jaxpr), list(map(_array, names, map(jax.typeof, inputs), shardings))
    for position, array in enumerate(arrays):
        arrays[position] = replace(array, is_seed=position in uses.seeds, is_index=position in uses.indices)
    entry = SketchedFunction(
        0,
        name,
        tuple(arrays),
        tuple(_array(path, kind, sharding) for path, (sharding, kind) in zip(paths, results)),
        devices=len(devices),
        is_global=len({device.process_index for device in devices}) > 1,
        is_of_jax=is_of_jax,
        has_gradient=uses.has_gradient,
    )
    has_sums = jaxpr is not None and bool(jaxprs.primitives_in(jaxpr) & operations.SUMS)
    signature = 0
    meeting: tuple[Any, ...] = ()
    if program and program.group:
        signature, meeting = program.signature, _devices_of(program.ranks, devices)
    twin = Twin(executable, function, signature, is_in_step=not entry.is_global or len(meeting) == len(devices))
    return FollowedFunction(entry, twin, has_sums, function.constants, signature, meeting)


def _devices_of(ranks: frozenset[int], devices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(device for device, rank in zip(devices, ranks_of(devices)) if rank in ranks)


def _input_names(executable: Executable, function: JittedFunction, arguments: Sequence[Any]) -> Sequence[str]:
    """The user's names for the arguments that the program uses, or else JAX's."""
    count, jaxpr = len(arguments) - function.constants, function.jaxpr()
    names = [leaf.path for leaf in leaves_in_progress()]
    if len(names) != count:
        own = jaxprs.opened(jaxpr)[0].debug_info.arg_names if jaxpr else None
        if own and len(own) == executable.input_count - function.constants:
            return list(own)
        names = [f"argument {position}" for position in range(count)]
    return executable.kept([""] * function.constants + names)[function.constants :]


def _array(name: str, kind: Any, sharding: Any) -> SketchedArray:
    kind = getattr(kind, "inner_aval", kind)  # of a ref
    shards: tuple[int, ...] = ()
    if not sharding.is_fully_replicated and np.prod(kind.shape):
        shards = tuple(whole // own for whole, own in zip(kind.shape, sharding.shard_shape(kind.shape)))
    return SketchedArray(public_path(name), shape_of(plain_array(kind)), shards, has_key_type(kind))
