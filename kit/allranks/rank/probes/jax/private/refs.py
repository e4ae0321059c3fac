"""A launch that changes refs, seen as a pure function: their old contents go in, and their new ones come out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from allranks.rank.probes.jax.private.imports import jax_module
from allranks.rank.probes.patching import Patches

_WRITES = ("WriteEffect", "AccumEffect")
_EFFECTS = (*_WRITES, "ReadEffect", "InternalMutableArrayEffect")


def are_used(jaxpr: Any) -> bool:
    """Whether it reads, writes or makes a ref."""
    return any(type(effect).__name__ in _EFFECTS for effect in jaxpr.effects)


def contents(ref: Any) -> Any:
    """The array within a ref, which stays the same object through all writes. Any other value is its own contents."""
    inner = getattr(ref, "_refs", ref)
    return getattr(inner, "_buf", inner)


def hook_creation(patches: Patches, on_copy: Callable[[Any, Any], None]) -> None:
    """`on_copy` gets the array from which a ref is made outside `jit`, and the copy that the ref holds."""

    def create(initial: Any, **parameters: Any) -> Any:
        ref = original(initial, **parameters)
        on_copy(initial, contents(ref))
        return ref

    if primitive := getattr(jax_module("core"), "ref_p", None):
        original = patches.wrap(primitive, "impl", create)


def written(jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
    """The contents of the refs that a call will write, be they arguments or in the function's closure."""
    writes = [effect for effect in jaxpr.effects if type(effect).__name__ in _WRITES]
    if not writes:
        return []
    body = getattr(jaxpr, "jaxpr", jaxpr)
    variables = [*body.constvars, *body.invars]
    targets = set()
    for effect in writes:
        if hasattr(effect, "input"):
            targets.add(effect.input)
        else:
            targets.add(variables[effect.input_index])
    values = [*jaxpr.consts, *arguments]
    return [contents(ref) for variable, ref in zip(variables, values) if variable in targets]


def copies(arrays: Sequence[Any]) -> dict[int, Any]:
    """A copy of each, by its id. A launch overwrites a ref in place, and a replay needs what it held before."""
    return {id(array): jax.numpy.copy(array) for array in arrays}


def discharged(jaxpr: Any, arguments: Sequence[Any], changed: Sequence[Any]) -> tuple[Any, list[Any], list[int]]:
    """The pure jaxpr and its inputs, and which of its outputs are the call's results, followed by those `changed`."""
    pure, _, mutation = jax_module("interpreters.pxla")._discharge_refs(jaxpr)
    inputs = [contents(each) for each in (*arguments, *mutation.in_mut)]
    results, by_array = [], {}
    for position, source in enumerate(mutation.out_mut):
        if source is None:
            results.append(position)
        else:
            by_array[id(inputs[source])] = position
    return pure, inputs, results + [by_array[id(array)] for array in changed]
