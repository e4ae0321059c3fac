"""Write an operation down so that a plain-JAX script can repeat it, should the partitioner turn out to be at fault."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from allranks.rank.probes.jax.private import jaxprs
from allranks.rank.probes.jax.walk import Context, Walk
from allranks.trace import operations, sketches
from allranks.trace.entries.numbers import Operand, Recipe
from allranks.trace.privacy import is_name

_MOST_INDICES = 8 * sketches.LENGTH  # of an operand. Of more, the log gets the range of each column.
_MOST_CHARACTERS = 2000


class _NotPlain(Exception):
    """JAX has no public spelling for something, or it is the user's text."""


def recipe_of(equation: Any, operands: Sequence[Any], literals: Sequence[str]) -> Recipe | None:
    """`literals` has an entry for each operand, which is empty unless that is a plain number."""
    described: list[Operand] = []
    arguments = []
    try:
        for data, literal in zip(operands, literals, strict=True):
            kind = jax.typeof(data)
            dtype = _dtype(getattr(kind, "dtype", None))
            if literal and not kind.shape:
                arguments.append(f"jnp.array({_number(literal)}, {dtype!r})")
                continue
            arguments.append(f"x{len(described)}")
            described.append(Operand(dtype, tuple(kind.shape), _logged(equation, data)))
        return Recipe(_call(equation, arguments), tuple(described))
    except _NotPlain:
        return None


def index_rows(equation: Any, operands: Sequence[Any], literals: Sequence[str], dtype: Any) -> Any:
    """The values that `Operand.logged` counts, as rows for the log. There may be none."""
    parts = []
    for data, literal in zip(operands, literals):
        logged = _logged(equation, data)
        if not logged or (literal and not np.ndim(data)):
            continue
        if logged == np.size(data):
            parts.append(_unsharded(data).ravel())
        else:
            leading = tuple(range(data.ndim - 1))
            parts += [_unsharded(data.min(leading)), _unsharded(data.max(leading))]
    values = jnp.concatenate([np.zeros(0, dtype), *(part.astype(dtype) for part in parts)])
    return jnp.pad(values, (0, -len(values) % sketches.LENGTH)).reshape(-1, sketches.LENGTH)


def _logged(equation: Any, data: Any) -> int:
    kind, first = jax.typeof(data), equation.invars[0].aval
    if equation.primitive.name not in operations.INDEXING or not jax.dtypes.issubdtype(kind.dtype, np.integer):
        return 0
    if kind.size <= _MOST_INDICES:
        return int(kind.size)
    is_indices = kind.shape[-1] <= first.ndim and kind.shape != first.shape
    return 2 * kind.shape[-1] if is_indices else 0


def _unsharded(data: Any) -> Any:
    """Where shardings are part of the types, only equal ones can be joined."""
    sharding = jax.typeof(data).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(data, sharding.update(spec=jax.P()))
    return jnp.asarray(data)


def _call(equation: Any, arguments: Sequence[str]) -> str:
    parts = list(arguments)
    for name, value in equation.params.items():
        if name in ("sharding", "out_sharding") and equation.primitive.name != "sharding_constraint":
            value = None  # the script tries its own
        parts.append(f"{name}={_spelled(value)}")
    text = f"{_public_name(equation.primitive)}.bind({', '.join(parts)})"
    if len(text) > _MOST_CHARACTERS:
        raise _NotPlain
    return text


def _spelled(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{_public_name(type(value))}.{value.name}"
    if value is None or isinstance(value, bool) or (isinstance(value, str) and is_name(value)):
        return repr(value)
    if isinstance(value, int | float | np.integer | np.floating):
        return _number(str(value))
    if isinstance(value, np.dtype):
        return f"jnp.dtype({_dtype(value)!r})"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = [f"{name}={_spelled(item)}" for name, item in zip(value._fields, value)]
        return f"{_public_name(type(value))}({', '.join(fields)})"
    if isinstance(value, tuple | list):
        return f"({''.join(f'{_spelled(item)}, ' for item in value)})"
    if hasattr(value, "eqns"):
        return _function(value)
    raise _NotPlain


def _function(jaxpr: Any) -> str:
    """A function of scalars, such as that which combines a scatter's updates."""
    body, _ = jaxprs.opened(jaxpr)
    if any(variable.aval.shape for variable in body.invars):
        raise _NotPlain
    names = [f"a{position}" for position in range(len(body.invars))]
    results = ", ".join(_Speller().run(jaxpr, names, Context()))
    scalars = ", ".join(f"jnp.array(0, {_dtype(variable.aval.dtype)!r})" for variable in body.invars)
    text = f"jax.make_jaxpr(lambda {', '.join(names)}: [{results}])({scalars})"
    return f"{text}.jaxpr" if body is jaxpr else text


class _Speller(Walk[str]):
    """Turns a function into one expression."""

    def _constant(self, data: Any) -> str:
        raise _NotPlain

    def _literal(self, data: Any, context: Context) -> str:
        value = np.asarray(data)
        if value.ndim:
            raise _NotPlain
        return f"jnp.array({_spelled(value.item())}, {_dtype(jax.typeof(data).dtype)!r})"

    def _operation(self, equation: Any, operands: list[str], context: Context) -> list[str]:
        if equation.primitive.multiple_results:
            raise _NotPlain
        return [_call(equation, operands)]


def _number(text: str) -> str:
    try:
        number = float(text)
    except ValueError:  # a complex one
        raise _NotPlain from None
    if math.isfinite(number):
        return text
    return text.replace("inf", "jnp.inf").replace("nan", "jnp.nan")


def _dtype(dtype: Any) -> str:
    if not isinstance(dtype, np.dtype):  # as that of a random key
        raise _NotPlain
    return dtype.name


@functools.cache
def _public_name(thing: Any) -> str:
    """Of a primitive, or of the class of a parameter."""
    from jax.extend.core import primitives  # only now, since the import empties JAX's caches

    for module in (jax.lax, jax.lax.linalg, primitives):
        for name, value in vars(module).items():
            if value is thing and not name.startswith("_"):
                return f"{module.__name__}.{name}"
    raise _NotPlain
