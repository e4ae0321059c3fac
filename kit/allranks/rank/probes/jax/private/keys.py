"""Which inputs of a program are random keys.

A raw key is a plain array of two or four words, as a pair of indices may be. Only what the program does with it tells.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.imports import jax_module
from allranks.rank.probes.patching import Patches
from allranks.verbose import tolerate

_DRAWS = {"random_wrap", "threefry2x32", "rng_bit_generator"}
# A step may just carry a key along, as a part of its state.
_MOVES = {"broadcast_in_dim", "copy", "device_put", "reshard", "select_n", "sharding_constraint"}

_positions: ByArray[frozenset[int]] = ByArray()  # by the set of kept arguments, which JAX hands on to the executable


def install(patches: Patches) -> None:
    """An executable does not know its jaxpr, so we look at that as JAX drops the unused arguments."""

    def prune(*args: Any, **kwargs: Any) -> Any:
        pruned = original(*args, **kwargs)
        with tolerate("find a program's random keys", Exception):
            jaxpr, _, kept = pruned
            _positions[kept] = keys_among(getattr(jaxpr, "jaxpr", jaxpr))
        return pruned

    pxla = jax_module("interpreters.pxla")
    if hasattr(pxla, "_dce_jaxpr"):
        original = patches.wrap(pxla, "_dce_jaxpr", prune)


def positions(executable: Executable) -> frozenset[int] | None:
    """Among the inputs that it uses. None if we did not see it lowered, as when it was deserialised."""
    return _positions.get(executable.owner.kept_var_idx)


def has_key_type(array: Any) -> bool:
    """Whether it is a typed key, or could be a raw one."""
    dtype = getattr(array, "dtype", None)
    if dtype == np.uint32:
        return array.shape[-1:] in ((2,), (4,))
    return dtype is not None and bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def keys_among(jaxpr: Any) -> frozenset[int]:
    found = set()
    for position, variable in enumerate(jaxpr.invars):
        if has_key_type(variable.aval):
            uses = _follow(jaxpr, {variable}) if variable.aval.dtype == np.uint32 else set()
            if uses & _DRAWS or uses <= _MOVES:
                found.add(position)
    return frozenset(found)


def _follow(jaxpr: Any, reached: set[Any]) -> set[str]:
    """The operations that take these variables, or words that are made from them. Adds those to `reached`."""

    def is_reached(atom: Any) -> bool:
        return not hasattr(atom, "val") and atom in reached  # a literal cannot be hashed

    uses = set()
    for equation in jaxpr.eqns:
        if not any(map(is_reached, equation.invars)):
            continue
        bodies = list(jax_module("core").jaxprs_in_params(equation.params))
        if not bodies or equation.primitive.name.startswith(("scatter", "reduce")):  # their bodies only combine
            uses.add(equation.primitive.name)
            reached.update(each for each in equation.outvars if getattr(each.aval, "dtype", None) == np.uint32)
            continue
        for body in bodies:
            # From the end, since a branch's index and the constants of a loop's condition come first.
            pairs = zip(reversed(equation.invars), reversed(body.invars))
            reached.update(inner for outer, inner in pairs if is_reached(outer))
            uses |= _follow(body, reached)
            reached.update(outer for outer, inner in zip(equation.outvars, body.outvars) if is_reached(inner))
    return uses
