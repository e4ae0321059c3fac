"""Trace a program again so that it rounds otherwise. How far that moves a result is the allowance for rounding.

Sharding changes the order of sums, so those are nudged most. The rest only gets the last bit of its inputs changed.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from allranks.arrays.rounding import Precision, precision_of
from allranks.arrays.spelling import dtype_name
from allranks.rank.probes.jax.numbers.taps import Applied, NoTaps, Tap
from allranks.rank.probes.jax.private import jaxprs
from allranks.rank.probes.jax.walk import Context, Walk, scan_operands
from allranks.trace import operations
from allranks.verbose import tolerate

_NUDGED_PASSES = 128  # of a while_loop. If it runs until it has converged, it must get there in the end.


class Traced(NamedTuple):
    data: Any
    tap: Tap = Tap()


def nudge(data: Any, amount: Any, salt: int = 0) -> Any:
    """Move each element up or down by this share, as a hash of it says. Whole numbers are exact, and stay."""
    if precision(data) is None:
        return data
    if jnp.iscomplexobj(data):
        return jax.lax.complex(nudge(data.real, amount, salt), nudge(data.imag, amount, salt))
    return _nudge_real(data, amount, np.uint32(salt))


@jax.jit  # type: ignore[untyped-decorator]
def _nudge_real(data: Any, amount: Any, salt: Any) -> Any:
    wide = data.astype(jnp.promote_types(data.dtype, np.float32))
    bits = jax.lax.bitcast_convert_type(wide, np.dtype(f"u{wide.dtype.itemsize}")).astype(np.uint32)
    mixed = (bits ^ (bits >> 16) ^ salt) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
    amount = amount.astype(wide.dtype)
    moved = wide * (1 + jnp.where(mixed >> 31, amount, -amount))
    is_count = (wide == jnp.round(wide)) & (jnp.abs(wide) < 2.0**24)
    is_exact = is_count | (jnp.abs(wide) > 0.5 * float(jnp.finfo(data.dtype).max))
    return jnp.where(is_exact, data, moved.astype(data.dtype))


def precision(data: Any) -> Precision | None:
    """None for a value that is not nudged: it does not round, or it is weakly typed and must stay so."""
    kind = data if isinstance(data, jax.core.ShapedArray) else jax.typeof(data)
    if getattr(kind, "weak_type", True):
        return None
    return precision_of(dtype_name(kind.dtype))


class NudgedWalk(Walk[Traced]):
    """Runs while JAX traces. `strength` is a scalar, usually 1 or -1, or None for no nudges.

    The `taps` see each value. Their log and the strength are passed through all loops, branches and maps.
    """

    def __init__(self, strength: Any, taps: NoTaps) -> None:
        self._strength, self._taps = strength, taps

    def launch(self, jaxpr: Any, inputs: Sequence[Any], amounts: Any = None) -> list[Traced]:
        """The results of a program. Each input is nudged by its amount, or else by one step of its type.

        `amounts` is a list of scalars, and not an array, so that XLA compiles one kernel for all inputs of a shape.
        """
        arguments = []
        for position, data in enumerate(inputs):
            if amounts is None:
                data = self._by_steps(data, 1)
            else:
                data = nudge(data, amounts[position])
            arguments.append(self._tapped("", data, [], Context()))
        return self.run(jaxpr, arguments, Context().inside(jaxpr))

    def _constant(self, data: Any, context: Context | None = None) -> Traced:
        return self._tapped(operations.CONSTANT, self._by_steps(data, 1), [], context or Context())

    def _literal(self, data: Any, context: Context) -> Traced:
        if np.ndim(data):
            return self._constant(data, context)
        return Traced(data, self._taps.literal(data))

    def _operation(self, equation: Any, operands: list[Traced], context: Context) -> list[Traced]:
        name = equation.primitive.name
        if enter := self._ways_in.get(name):
            # What cannot be entered still runs whole. All ranks fail alike.
            with tolerate(f"enter a {name}", Exception), self._taps.undone_by_errors(), equation.ctx.manager:
                results = enter(equation, operands, context)
                return [self._tapped(name, result.data, [result], context) for result in results]
        data = [operand.data for operand in operands]
        if name in operations.SUMS or enter:
            salt = zlib.crc32(repr((name, context.places[:1])).encode())  # the same when remat computes it again
            data = self._sum(equation, data, salt)
        else:
            data = jaxprs.bind(equation, data)
        taps = [operand.tap for operand in operands]
        applied = Applied(equation, [operand.data for operand in operands])
        return [Traced(each, self._taps.add(name, each, taps, context, applied)) for each in data]

    def _sum(self, equation: Any, operands: list[Any], salt: int) -> list[Any]:
        """Nudge the terms too, since a sum that cancels is off by a share of those."""
        terms = len(operands) - 1 if equation.primitive.name.startswith("scatter") else 0
        if operands:
            operands[terms] = self._by_steps(operands[terms], None, salt)
        return [self._by_steps(result, None, salt + 1) for result in jaxprs.bind(equation, operands)]

    def _by_steps(self, data: Any, steps: int | None, salt: int = 0) -> Any:
        """Nudge by so many steps of its type, or by half as many as rounding moves a sum at most."""
        if self._strength is None or not (found := precision(data)):
            return data
        return nudge(data, self._strength * (found.epsilon * (steps or found.most_steps // 2)), salt % 2**32)

    def _tapped(self, operation: str, data: Any, operands: Sequence[Traced], context: Context) -> Traced:
        return Traced(data, self._taps.add(operation, data, [operand.tap for operand in operands], context))

    # Operations with a body

    @functools.cached_property
    def _ways_in(self) -> dict[str, Callable[[Any, list[Traced], Context], list[Traced]]]:
        return {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}

    def _scan(self, equation: Any, operands: list[Traced], context: Context) -> list[Traced]:
        constants, first, stacked = scan_operands(equation, operands)
        carried_count = len(first)
        results: list[Traced] = []

        def one_pass(state: Any, slices: list[Any]) -> Any:
            log, carried = state
            with self._taps.in_body(log, loop="scan") as body:
                loop = self._loop_state(first, carried, context)
                sliced = [self._tapped(operations.LOOP_SLICE, x, [whole], context) for x, whole in zip(slices, stacked)]
                results[:] = self.run(equation.params["jaxpr"], [*constants, *loop, *sliced], context)
                self._close_loop(loop, results)
            data = [result.data for result in results]
            return (body.log, data[:carried_count]), data[carried_count:]

        options = {name: equation.params[name] for name in ("length", "reverse")}
        start = self._taps.flushed(), [each.data for each in first]
        (self._taps.log, carried), outputs = jax.lax.scan(one_pass, start, [each.data for each in stacked], **options)
        return _with_data(results, [*carried, *outputs])

    def _while(self, equation: Any, operands: list[Traced], context: Context) -> list[Traced]:
        parameters = equation.params
        tested, start = parameters["cond_nconsts"], parameters["cond_nconsts"] + parameters["body_nconsts"]
        # Devices that meet in each pass make equally many.
        is_in_step = bool(jaxprs.primitives_in(parameters["body_jaxpr"]) & operations.COLLECTIVES)
        results: list[Traced] = []

        def goes_on(state: Any) -> Any:
            _, _, carried = state
            arguments = [*operands[:tested], *map(Traced, carried)]
            return type(self)(None, NoTaps()).run(parameters["cond_jaxpr"], arguments, context)[0].data

        def one_pass(state: Any) -> Any:
            passes, log, carried = state
            strength = self._strength
            if strength is not None:
                strength = jnp.where(passes < _NUDGED_PASSES, strength, 0)
            with self._taps.in_body(log, loop="while", is_in_step=is_in_step) as body:
                walk = type(self)(strength, self._taps)
                loop = walk._loop_state(operands[start:], carried, context)
                results[:] = walk.run(parameters["body_jaxpr"], [*operands[tested:start], *loop], context)
                walk._close_loop(loop, results)
            return passes + 1, body.log, [result.data for result in results]

        first = np.int32(0), self._taps.flushed(), [each.data for each in operands[start:]]
        _, self._taps.log, carried = jax.lax.while_loop(goes_on, one_pass, first)
        return _with_data(results, carried)

    def _loop_state(self, first: Sequence[Traced], carried: Sequence[Any], context: Context) -> list[Traced]:
        return [
            self._tapped(operations.LOOP_STATE, self._by_steps(data, 1), [start], context)
            for start, data in zip(first, carried)
        ]

    def _close_loop(self, loop: Sequence[Traced], results: Sequence[Traced]) -> None:
        for state, result in zip(loop, results):
            self._taps.add_operand(state.tap, result.tap)

    def _cond(self, equation: Any, operands: list[Traced], context: Context) -> list[Traced]:
        index, *arguments = operands
        outcomes: list[list[Traced]] = []

        def branch(jaxpr: Any, log: Any) -> Any:
            with self._taps.in_body(log, is_in_step=False) as body:
                outcomes.append(self.run(jaxpr, arguments, context))
            return body.log, [result.data for result in outcomes[-1]]

        branches = [functools.partial(branch, jaxpr) for jaxpr in equation.params["branches"]]
        if equation.params.get("branches_platforms"):  # each can be compiled only for its own
            return [Traced(data, index.tap) for data in jaxprs.bind(equation, [each.data for each in operands])]
        self._taps.log, data = jax.lax.switch(index.data, branches, self._taps.flushed())
        return [
            Traced(each, Tap.joined([index.tap, *(result.tap for result in results)]))
            for each, results in zip(data, zip(*outcomes))
        ]

    def _shard_map(self, equation: Any, operands: list[Traced], context: Context) -> list[Traced]:
        results: list[Traced] = []
        extra, tree = jax.tree.flatten((self._strength, self._taps.flushed()))

        def body(*shards: Any) -> list[Any]:
            strength, log = tree.unflatten(shards[len(operands) :])
            with self._taps.in_map(log, equation, context) as mapped:
                arguments = _with_data(operands, shards[: len(operands)])
                results[:] = type(self)(strength, self._taps).run(equation.params["jaxpr"], arguments, context)
            return [*(result.data for result in results), *jax.tree.leaves((strength, mapped.log))]

        data = jaxprs.shard_map_like(equation, body, len(extra))(*(jnp.asarray(each.data) for each in operands), *extra)
        _, self._taps.log = tree.unflatten(data[len(results) :])
        return _with_data(results, data[: len(results)])


class ReplacingWalk(NudgedWalk):
    """Traces a program that runs in place of the real one."""

    keeps_prints = True


def _with_data(values: Sequence[Traced], data: Sequence[Any]) -> list[Traced]:
    return [Traced(own, value.tap) for own, value in zip(data, values, strict=True)]
