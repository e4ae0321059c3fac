"""Run a jaxpr one operation at a time, and follow each NaN and infinity from where it arises to the results.

All ranks replay together. They pool what they find in their own shards, so they always take the same next step.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from allranks.arrays.leaves import local_values
from allranks.errors import Refused
from allranks.rank.probes.jax.nans import census
from allranks.rank.probes.jax.nans.origins import CLEAN, MEANT, Origin, Taint, Value, culprit, earliest, merge
from allranks.rank.probes.jax.private import jaxprs
from allranks.rank.probes.jax.walk import Context, Walk, acts_outside, first_line, scan_operands

Union = Callable[[Sequence[bool]], list[bool]]  # for each flag, whether any rank has it set


class CannotRun(Exception):
    """An operation that must not run twice, or that fails by itself."""

    def __init__(self, reason: str, operands: Sequence[Value]) -> None:
        super().__init__(reason)
        self.origin = culprit(_taints_of(operands))


class Replay(Walk[Value]):
    """`on_step` is told the number of each operation. A replay that `is_alone` may launch no collective."""

    def __init__(self, union: Union, on_step: Callable[[int], None], *, is_alone: bool) -> None:
        self._union, self._on_step, self._is_alone = union, on_step, is_alone
        self._step = 0

    def argument(self, name: str, data: Any, *, is_meant: bool) -> Value:
        """The value for an input of the launch. An infinity that comes in is taken for a mask."""
        [(found, own)] = self._survey([data])
        is_here = own.nans > 0 and not is_meant
        nan = MEANT
        if found.nans and self._union([is_here])[0]:
            nan = Origin(0, "NaN", is_here, argument=name, operands=(data,))
        return Value(data, _only_found(Taint(nan, MEANT), found))

    def _constant(self, data: Any) -> Value:
        return self.argument("a constant of the function", data, is_meant=np.size(data) == 1)

    def _literal(self, data: Any, context: Context) -> Value:
        """A NaN that is written out is meant, except in JAX's own functions.

        Those write one where they have no answer, as for the variance of one number.
        """
        nan = MEANT
        if function := context.function.strip("_"):
            nan = Origin(self._step, "NaN", True, function, context=context)
        return Value(data, _only_found(Taint(nan, MEANT), census.count([data])))

    def _operation(self, equation: Any, operands: list[Value], context: Context) -> list[Value]:
        """Run one operation, and work out where the NaNs and infinities in its results come from."""
        name = equation.primitive.name
        self._step += 1
        self._on_step(self._step)
        results = self._bind(equation, operands)
        survey = self._survey(results)
        if not any(any(found) for found, _ in survey):
            return [Value(result) for result in results]
        obstacle = ""
        if enter := self._ways_in.get(name):
            try:
                return _with_taints(results, enter(equation, operands, context))
            except Exception as error:  # all ranks fail alike
                obstacle = first_line(error)
        taints = _taints_of(operands)
        if name == "select_n":
            taints = self._selected(equation, operands)
        data = tuple(jaxprs.concrete(operand.data) for operand in operands)
        values = []
        for result, (found, own) in zip(results, survey):
            if found.nans:
                kind, is_here = "NaN", bool(own.nans)
            else:
                kind, is_here = "infinity", bool(own.infinities)
            born = Origin(self._step, kind, is_here, name, context=context, operands=data, obstacle=obstacle)
            values.append(Value(result, _inherit(found, merge(taints), born)))
        return values

    def _bind(self, equation: Any, operands: Sequence[Value]) -> list[Any]:
        name = equation.primitive.name
        if any(map(acts_outside, equation.effects)):
            raise CannotRun(f"{name} acts on the world outside, so it must not run twice", operands)
        try:
            return jaxprs.bind(equation, _data_of(operands))
        except Refused:
            if not self._is_alone:  # the cell is being stopped
                raise
            raise CannotRun(f"{name} by itself needs other ranks, which the launch did not", operands) from None
        except Exception as error:
            raise CannotRun(f"{name} does not run by itself: {first_line(error)}", operands) from error

    def _survey(self, results: Sequence[Any]) -> list[tuple[census.Census, census.Census]]:
        """For each: whether any rank has NaNs and infinities in it, and how many this one has."""
        own, flags = [], []
        for result in results:
            counted = census.count([jaxprs.concrete(result)])
            own.append(counted)
            flags += [counted.nans > 0, counted.infinities > 0]
        if any(map(census.is_inexact, results)):
            flags = self._union(flags)
        anywhere = map(census.Census, flags[0::2], flags[1::2])
        return list(zip(anywhere, own))

    def _selected(self, equation: Any, operands: Sequence[Value]) -> list[Taint]:
        """The taints of the cases of a `where`, as far as their elements were chosen."""
        which, *cases = operands
        taints = []
        for case in cases:
            if case.taint == CLEAN:
                continue
            alone = []
            for each in cases:
                if each is case:
                    alone.append(each)
                else:
                    alone.append(Value(jnp.zeros_like(each.data)))
            [(found, _)] = self._survey(self._bind(equation, [which, *alone]))
            taints.append(_only_found(case.taint, found))
        return taints

    # Operations with a body. They have run whole, and are entered only to learn the taints of their results.

    @functools.cached_property
    def _ways_in(self) -> dict[str, Callable[[Any, list[Value], Context], list[Taint]]]:
        return {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}

    def _scan(self, equation: Any, operands: list[Value], context: Context) -> list[Taint]:
        constants, carried, stacked = scan_operands(equation, operands)
        carried_count = len(carried)
        length, one_pass = equation.params["length"], self._passes(equation.params["jaxpr"], context)
        outputs = [CLEAN] * (len(equation.outvars) - carried_count)
        indices = range(length)
        if equation.params["reverse"]:
            indices = indices[::-1]
        for index in indices:
            slices = [self._slice(each, index) for each in stacked]
            results = one_pass([*constants, *carried, *slices], f"pass {index} of the scan (of {length}, from 0)")
            carried = results[:carried_count]
            for position, result in enumerate(results[carried_count:]):
                outputs[position] = merge([outputs[position], result.taint])
        return _taints_of(carried) + outputs

    def _while(self, equation: Any, operands: list[Value], context: Context) -> list[Taint]:
        parameters = equation.params
        tested, start = parameters["cond_nconsts"], parameters["cond_nconsts"] + parameters["body_nconsts"]
        test, one_pass = _jitted(parameters["cond_jaxpr"]), self._passes(parameters["body_jaxpr"], context)
        carried = operands[start:]
        for index in itertools.count():
            if not self._choice(test(*_data_of([*operands[:tested], *carried]))[0], 2):
                break
            carried = one_pass([*operands[tested:start], *carried], f"pass {index} of the while_loop (from 0)")
        return _taints_of(carried)

    def _cond(self, equation: Any, operands: list[Value], context: Context) -> list[Taint]:
        branches = equation.params["branches"]
        branch = branches[self._choice(operands[0].data, len(branches))]
        return _taints_of(self.run(branch, operands[1:], context))

    def _shard_map(self, equation: Any, operands: list[Value], context: Context) -> list[Taint]:
        taints: list[Taint] = []

        def body(*shards: Any) -> list[Any]:
            arguments = [Value(shard, operand.taint) for shard, operand in zip(shards, operands)]
            results = self.run(equation.params["jaxpr"], arguments, context)
            taints.extend(_taints_of(results))
            return _data_of(results)

        jaxprs.shard_map_like(equation, body)(*(jnp.asarray(operand.data) for operand in operands))
        return taints

    def _passes(self, body: Any, context: Context) -> Callable[[list[Value], str], list[Value]]:
        """A function that runs one pass of a loop whole.

        It enters the pass if its results are not finite, and no earlier pass was alike.
        """
        whole = _jitted(body)
        known: dict[object, list[Taint]] = {}

        def one_pass(arguments: list[Value], name: str) -> list[Value]:
            self._step += 1
            self._on_step(self._step)
            results = whole(*_data_of(arguments))
            found = tuple(found for found, _ in self._survey(results))
            if not any(map(any, found)):
                return [Value(result) for result in results]
            key = found, tuple(_taints_of(arguments))
            if key not in known:
                inside = replace(context, passes=(*context.passes, name))
                known[key] = _taints_of(self.run(body, arguments, inside))
            return _with_taints(results, known[key])

        return one_pass

    def _slice(self, stacked: Value, index: int) -> Value:
        data = jax.lax.dynamic_index_in_dim(stacked.data, np.int32(index), keepdims=False)
        if stacked.taint == CLEAN:
            return Value(data)
        [(found, _)] = self._survey([data])
        return Value(data, _only_found(stacked.taint, found))

    def _choice(self, index: Any, count: int) -> int:
        """Which of `count` ways all devices take."""
        own = np.clip(local_values(jaxprs.concrete(index)).astype(int), 0, count - 1)
        chosen = np.flatnonzero(self._union([bool((own == each).any()) for each in range(count)]))
        if len(chosen) != 1:
            raise ValueError("its devices or batch elements take different ways")
        return int(chosen[0])


def _data_of(values: Sequence[Value]) -> list[Any]:
    return [value.data for value in values]


def _taints_of(values: Sequence[Value]) -> list[Taint]:
    return [value.taint for value in values]


def _with_taints(results: Sequence[Any], taints: Sequence[Taint]) -> list[Value]:
    return [Value(*pair) for pair in zip(results, taints, strict=True)]


def _only_found(taint: Taint, found: census.Census) -> Taint:
    """The taint of a part of a value, which may lack the NaNs or the infinities of the whole."""
    nan, infinity = taint
    if not found.nans:
        nan = None
    if not found.infinities:
        infinity = None
    return Taint(nan, infinity)


def _inherit(found: census.Census, operands: Taint, born: Origin) -> Taint:
    """The taint of an operation's result: that of its operands, or else `born`, the operation itself.

    A NaN that an infinity leads to, as in inf / inf, is put down to that infinity, unless it was meant.
    """
    nan, infinity = operands
    if nan is not MEANT and infinity is not MEANT:
        nan = earliest([nan, infinity])
    taint = _only_found(Taint(nan or born, infinity or born), found)
    for origin in taint:
        if origin and origin is not MEANT:
            origin.reaches(born.context)
    return taint


def _jitted(jaxpr: Any) -> Any:
    return jax.jit(functools.partial(jaxprs.evaluate, jaxpr))
