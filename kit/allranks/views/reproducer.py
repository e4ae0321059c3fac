"""A plain-JAX script that makes one operation on one device and sharded, and compares the results."""

from __future__ import annotations

import ast
import math
import re
import string
import textwrap
from collections.abc import Iterator

import numpy as np

from allranks.diagnosis.numbers.outcome import Miscomputed
from allranks.trace.entries.numbers import Operand

DIFFERS = "The results differ"  # begins the script's last line, if they do

_DTYPE = re.compile(r"bool|(u?int|b?float|complex)\d+\w*")
_WORD = r"[A-Za-z][A-Za-z0-9_]*"
_NAME = re.compile(
    rf"[xa]\d+|jnp\.(array|dtype|inf|nan)|jax\.make_jaxpr"
    rf"|jax\.(lax|lax\.linalg|extend\.core\.primitives)\.({_WORD}_p\.bind|[A-Z]\w+(\.[A-Z]\w*)?)"
)
_PLAIN = (ast.Call, ast.keyword, ast.Constant, ast.Tuple, ast.List, ast.UnaryOp, ast.USub, ast.Load)
_LAMBDA = (ast.Lambda, ast.arguments, ast.arg)
_SCRIPT = string.Template('''\
"""Does the result of $name depend on the sharding of its operands? If so, this exits with 1."""

import itertools
import sys

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", $devices)
jax.config.update("jax_enable_x64", $x64)
rng = np.random.default_rng(0)
operands = [
$operands
]


def operation($names):
    return $call


def layouts(array):
    """Whole on each device, or split along one axis."""
    return [P(), *(P(*[None] * axis, "x") for axis, length in enumerate(array.shape) if length > 1)]


def sharded(mesh, specs):
    def place(array, spec):
        return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    def run(*arrays):
        results = operation(*map(place, arrays, specs))
        return jax.tree.map(lambda result: place(result, specs[-1]), results)

    return jax.jit(run, in_shardings=NamedSharding(mesh, P()))


def difference(results, expected):
    """The largest, as a share of the largest element."""
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected))
    pairs = [np.nan_to_num(np.array(pair, complex), nan=-1, posinf=2, neginf=-2) for pair in pairs]
    return max(abs(a - b).max() / (abs(b).max() or 1) for a, b in pairs)


expected, largest = jax.jit(operation)(*operands), 0
choices = [layouts(array) for array in (*operands, jax.tree.leaves(expected)[0])]
for count in $counts:
    mesh = Mesh(np.array(jax.devices()[:count]), ("x",))
    for specs in itertools.islice(itertools.product(*choices), 200):
        try:
            results = sharded(mesh, specs)(*map(np.asarray, operands))
        except jax.errors.JaxRuntimeError as error:
            print(f"XLA fails with {specs}: {str(error).splitlines()[0]}", file=sys.stderr)
            continue
        largest = max(largest, difference(results, expected))
        if largest > $tolerance:  # more than rounding
            print(f"jax {jax.__version__}, operands {specs[:-1]}, result {specs[-1]}")
            print(f"On one device:\\n{expected}\\nOn {count}:\\n{results}")
            print(f"$differs by {largest:.2g} of the largest element, between 1 device and {count}.")
            sys.exit(1)
print(f"The results agree, to within {largest:.2g} of the largest element.")
''')


class Unwritable(Exception):
    """Its message completes "since ..."."""


def file_stem(miscomputed: Miscomputed) -> str:
    return f"sharded_{_name(miscomputed)}"


def _name(miscomputed: Miscomputed) -> str:
    return re.sub(r"[^a-z0-9]", "_", miscomputed.node.operation)[:40]


def script(miscomputed: Miscomputed) -> str:
    """Nothing of the trace gets into it but numbers, and a call whose every name is checked."""
    recipe = miscomputed.node.recipe
    if recipe is None or not recipe.operands:
        raise Unwritable("the operation cannot be spelled with JAX's public names")
    call = _checked_call(recipe.call)
    dtypes = [operand.dtype for operand in recipe.operands]
    if not all(map(_DTYPE.fullmatch, dtypes)):
        raise Unwritable("an operand's type is unknown")
    counts = [int(count) for count in miscomputed.counts]
    return _SCRIPT.substitute(
        name=_name(miscomputed),
        devices=max(counts),
        counts=counts,
        x64=bool(re.search(r"(int|float)64|complex128", " ".join([*dtypes, recipe.call]))),
        operands="\n".join(_operand_lines(miscomputed)),
        names=", ".join(f"x{position}" for position in range(len(dtypes))),
        call=_laid_out(call),
        tolerance=_tolerance(miscomputed),
        differs=DIFFERS,
    )


def _checked_call(text: str) -> ast.Call:
    try:
        call = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        call = None
    if not isinstance(call, ast.Call) or not _is_plain(call):
        raise Unwritable("the trace describes the operation in an unknown way")
    return call


def _is_plain(node: ast.AST) -> bool:
    """Whether it is made of constants, operands, and JAX's primitives with the classes of their parameters."""
    if isinstance(node, ast.Attribute) and node.attr == "jaxpr":
        return _is_plain(node.value)
    if isinstance(node, ast.Name | ast.Attribute):
        return _NAME.fullmatch(ast.unparse(node)) is not None
    return isinstance(node, (*_PLAIN, *_LAMBDA)) and all(map(_is_plain, ast.iter_child_nodes(node)))


def _laid_out(call: ast.Call) -> str:
    """With a line for each parameter."""
    lines = [", ".join(map(ast.unparse, call.args)), *map(ast.unparse, call.keywords)]
    arguments = "".join(f"        {line},\n" for line in lines)
    return f"{ast.unparse(call.func)}(\n{arguments}    )"


def _operand_lines(miscomputed: Miscomputed) -> Iterator[str]:
    for operand, logged in miscomputed.operands_with_indices():
        values = _values(operand, logged, miscomputed.node.operation)
        line = f"jnp.array({values}, {operand.dtype!r}).reshape({tuple(map(int, operand.shape))}),"
        yield textwrap.fill(line, 120, initial_indent=" " * 4, subsequent_indent=" " * 8, break_long_words=False)


def _values(operand: Operand, logged: np.ndarray, operation: str) -> str:
    """Indices are the run's own. Of many only the range is known, so those are spread evenly over it."""
    size = int(math.prod(operand.shape))
    if len(logged) == size:
        return str(logged.tolist())
    if len(logged):
        least, most = logged.reshape(2, -1).tolist()
        return f"np.linspace({least}, {most}, {size // len(least)}).round()"
    if operand.dtype == "bool" or (operation == "select_n" and "int" in operand.dtype):
        return f"rng.integers(2, size={size})"
    if "int" in operand.dtype:
        return f"rng.permutation({size}) + 1"
    return f"rng.uniform(0.1, 1, {size})"


def _tolerance(miscomputed: Miscomputed) -> float:
    dtypes = " ".join(operand.dtype for operand in miscomputed.operands)
    if re.search(r"float(16|[468]_)", dtypes):
        return 0.05
    if re.search(r"float|complex", dtypes):
        return 1e-4
    return 0
