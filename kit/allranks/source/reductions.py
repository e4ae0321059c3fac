"""What the source says about a reduction whose result differs between two runs. This goes by names, without scopes."""

from __future__ import annotations

import ast
import functools

from allranks.source.clocks import is_measured
from allranks.source.structure import calls_in, is_call_of, last_name, parse, position

_GENERATORS = ("default_rng", "RandomState", "Random", "SeedSequence", "PCG64", "MT19937", "Philox", "seed")
_KEYS = ("key", "PRNGKey")
_OF_COMMUNICATOR = ("rank", "Get_rank", "allreduce", "Allreduce", "reduce", "Reduce", "Iallreduce", "Barrier")


def sends_measurement(text: str, line: int, callee: str) -> bool:
    """Whether the data that a line passes to `callee` comes from a clock, or from the process's use of memory."""
    for call in _calls_at(text, line, callee):
        data = [argument for argument in call.args if last_name(argument) != "IN_PLACE"]
        data += [keyword.value for keyword in call.keywords]
        if data and is_measured(text, data[0]):
            return True
    return False


@functools.lru_cache(maxsize=256)
def unseeded_line(text: str) -> int | None:
    """The line of a generator that has no seed or takes it from the clock, or of a draw from one without a seed."""
    calls = sorted(calls_in(parse(text)), key=lambda call: call.lineno)
    has_global_seed = any(last_name(call.func) == "seed" for call in calls)
    for call in calls:
        name, seeds = last_name(call.func), [*call.args, *(keyword.value for keyword in call.keywords)]
        if name in _GENERATORS + _KEYS:
            lacks_seed = name in _GENERATORS and all(ast.unparse(seed) == "None" for seed in seeds)
            if lacks_seed or any(is_measured(text, seed) for seed in seeds):
                return call.lineno
        elif not has_global_seed and _is_global_draw(call, text):
            return call.lineno
    return None


def _is_global_draw(call: ast.Call, text: str) -> bool:
    module, _, name = ast.unparse(call.func).rpartition(".")
    if module == "random":  # or else it is JAX's
        return any(isinstance(node, ast.Import) and "random" in ast.unparse(node).split() for node in parse(text).body)
    return module in ("np.random", "numpy.random") and name.islower()


def is_divided_by_ranks(text: str, line: int, callee: str) -> bool:
    """Whether the function goes on to divide what a line gets from `callee` by the number of ranks."""
    calls, place = _calls_at(text, line, callee), position(text, line)
    sizes, reciprocals = _names_of_size(text)
    results = {ast.unparse(call) for call in calls}
    for call in calls:
        if callee[0].isupper() or _is_alone(call, text):
            results.update(map(_variable, call.args[:2]))
    for loop in place.around(ast.For):
        if isinstance(loop, ast.For) and _terms(loop.target) & results:
            results.add(_variable(loop.iter))
    later = [node for node in ast.walk(place.scope) if isinstance(node, ast.stmt | ast.BinOp)]
    for node in sorted((node for node in later if node.lineno >= place.line), key=lambda node: node.lineno):
        match node:
            case ast.BinOp(left, ast.Div() | ast.FloorDiv(), right) | ast.AugAssign(left, ast.Div(), right):
                if _terms(left) & results and _terms(right) & sizes:
                    return True
            case ast.BinOp(_, ast.Mult()) | ast.AugAssign(_, ast.Mult()):
                if _terms(node) & results and (_terms(node) & reciprocals or _divides_by(node, sizes)):
                    return True
            case ast.Assign(targets, value) if _terms(value) & results:
                for target in targets:
                    results.update(map(_variable, target.elts if isinstance(target, ast.Tuple) else [target]))
    return False


def _is_alone(call: ast.Call, text: str) -> bool:
    """Whether a call is a statement of its own, and so works in place."""
    return any(getattr(node, "value", None) is call for node in position(text, call.lineno).around(ast.Expr))


@functools.lru_cache(maxsize=256)
def _names_of_size(text: str) -> tuple[set[str], set[str]]:
    """The terms that stand for the number of ranks, and the variables that have been divided by it."""
    nodes = list(ast.walk(parse(text)))
    sizes, reciprocals = set(), set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr in _OF_COMMUNICATOR:
            sizes.add(f"{ast.unparse(node.value)}.size")
        elif last_name(node) in ("Get_size", "process_count"):
            sizes.add(ast.unparse(node))
        elif last_name(node) == "COMM_WORLD":
            sizes.add(f"{ast.unparse(node)}.size")
        elif is_call_of(node, "allreduce") and ast.unparse(node).partition("(")[2].startswith(("1)", "1,", "1.0)")):
            sizes.add(ast.unparse(node))
    for assignment in sorted((node for node in nodes if isinstance(node, ast.Assign)), key=lambda node: node.lineno):
        targets, values = assignment.targets[:1], [assignment.value]
        if isinstance(targets[0], ast.Tuple) and isinstance(values[0], ast.Tuple):
            targets, values = targets[0].elts, values[0].elts
        for target, value in zip(targets, values):
            if _divides_by(value, sizes):
                reciprocals.add(ast.unparse(target))
            elif _is_size(value, sizes):
                sizes.add(ast.unparse(target))
    return sizes, reciprocals


def _is_size(value: ast.expr, sizes: set[str]) -> bool:
    """Also as a float, or as a factor of the global batch."""
    match value:
        case ast.Call(ast.Name("float" | "int"), [inner]):
            return _is_size(inner, sizes)
        case ast.Call(called, []):
            return _is_size(called, sizes)
        case ast.BinOp(left, ast.Mult(), right):
            return _is_size(left, sizes) or _is_size(right, sizes)
    return ast.unparse(value) in sizes


def _divides_by(outer: ast.AST, sizes: set[str]) -> bool:
    for node in ast.walk(outer):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and _terms(node.right) & sizes:
            return True
    return False


def _calls_at(text: str, line: int, callee: str) -> list[ast.Call]:
    nodes = position(text, line).expressions()
    return [node for node in nodes if isinstance(node, ast.Call) and is_call_of(node, callee)]


def _terms(outer: ast.AST) -> set[str]:
    """The variables, attributes and calls within an expression."""
    return {ast.unparse(node) for node in ast.walk(outer) if isinstance(node, ast.Name | ast.Attribute | ast.Call)}


def _variable(node: ast.expr) -> str:
    """The `a` of `a[0]`, and of a buffer such as `[a, MPI.DOUBLE]`."""
    match node:
        case ast.Subscript(inner) | ast.List([inner, *_]) | ast.Tuple([inner, *_]):
            return _variable(inner)
    return ast.unparse(node)
