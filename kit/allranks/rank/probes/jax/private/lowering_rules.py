"""Add steps around a primitive as it is lowered, where transformations such as `grad` no longer see them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from allranks.rank.probes.jax.private.imports import jax_module
from allranks.rank.probes.patching import Patches

_mlir = jax_module("interpreters.mlir")

Filter = Callable[[Any], Any]  # a function of JAX's, from an array to one of the same type


class Filters(NamedTuple):
    before: Filter | None = None  # for the first operand
    after: Filter | None = None  # for the first result
    with_operand: Callable[[Any, Any], Any] | None = None  # like `after`, but it also takes the first operand


def surround(patches: Patches, name: str, choose: Callable[[Mapping[str, Any]], Filters]) -> None:
    """Put filters around the primitive `name`, on each platform that has a rule of its own for it.

    `choose` gives them for an equation's parameters.
    """
    for rules in _mlir._platform_specific_lowerings.values():
        for primitive, entry in list(rules.items()):
            if primitive.name == name:
                rules[primitive] = dataclasses.replace(entry, rule=functools.partial(_lower, entry.rule, choose))
                patches.on_undo(functools.partial(rules.__setitem__, primitive, entry))


def _lower(
    rule: Any, choose: Callable[[Mapping[str, Any]], Filters], context: Any, /, *operands: Any, **parameters: Any
) -> list[Any]:
    before, after, with_operand = choose(parameters)
    if before:
        operands = _apply(before, context, context.avals_in[:1], operands[:1]), *operands[1:]
    results = list(rule(context, *operands, **parameters))
    if after:
        results[0] = _apply(after, context, context.avals_out[:1], results[:1])
    if with_operand:
        kinds = [context.avals_in[0], context.avals_out[0]]
        results[0] = _apply(with_operand, context, kinds, [operands[0], results[0]])
    return results


def _apply(function: Callable[..., Any], context: Any, kinds: Sequence[Any], values: Sequence[Any]) -> Any:
    """The result has the type of the last value."""
    own = context.replace(
        primitive=None, avals_in=list(kinds), avals_out=[kinds[-1]], tokens_in=_mlir.TokenSet(), tokens_out=None
    )
    [result] = _mlir.lower_fun(function, multiple_results=False)(own, *values)
    return result
