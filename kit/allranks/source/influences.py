"""The variables and attributes from which a line's values may have been computed.

This goes by names alone, without their scopes or the order of statements. So it errs towards too many.
"""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from allranks.source.conditions import MUTATORS
from allranks.source.structure import LOOPS, Definition, Position, children, header, parse

Names = set[str]  # those of attributes begin with a dot
_Flows = dict[str, Names]  # for each name, those that are read to set it


def reads(nodes: Iterable[ast.AST]) -> Names:
    """The variables and attributes that these nodes read."""
    names = set()
    for outer in nodes:
        for node in ast.walk(outer):
            match node:
                case ast.Name(ctx=ast.Load()):
                    names.add(node.id)
                case ast.Attribute(ctx=ast.Load()):
                    names.add(f".{node.attr}")
    return names


def influences(names: Names, sources: Iterable[str], entered: Collection[str] = ()) -> Names:
    """These names, and all that flow into them in any of the sources.

    The `entered` functions are passed over: they are on the stack, so that only some of their lines count.
    """
    all_flows = [_flows(text) for text in sources]
    found, pending = set(names), list(names)
    while pending:
        name = pending.pop()
        if name.removeprefix(".") in entered:
            continue
        for flows in all_flows:
            new = flows.get(name, set()) - found
            found |= new
            pending += new
    return found


@functools.lru_cache(maxsize=256)
def reads_anywhere(text: str) -> frozenset[str]:
    return frozenset(reads([parse(text)]))


def counters(position: Position) -> Names:
    """The variables that count the passes of the loops around a line."""
    names: Names = set()
    for loop in position.around(*LOOPS):
        if isinstance(loop, ast.For):
            names.update(_targets(loop.target))
        for _, statement in children(loop):
            match statement:
                case ast.AugAssign(value=ast.Constant(value=int())):
                    names.update(_targets(statement.target))
    return names


@functools.lru_cache(maxsize=256)
def _flows(text: str) -> _Flows:
    flows: _Flows = defaultdict(set)
    _add_flows(parse(text), set(), flows)
    return dict(flows)


def _add_flows(parent: ast.AST, deciding: Names, flows: _Flows) -> None:
    """Add the statements inside a node. `deciding` is what the conditions around them read."""
    for _, statement in children(parent):
        if isinstance(statement, Definition):
            used = _used_by(statement)
            flows[statement.name] |= used
            flows[f".{statement.name}"] |= used
            _add_flows(statement, set(), flows)
            continue
        read = reads(header(statement)) | deciding
        for part in header(statement):
            for name in _changed_in(part):
                flows[name] |= read
        _add_flows(statement, read, flows)


def _used_by(definition: Definition) -> Names:
    """What a function takes from outside. Of a class, only the special methods run without being named."""
    if isinstance(definition, ast.ClassDef):
        used = set()
        for method in definition.body:
            if isinstance(method, ast.FunctionDef) and method.name.endswith("__"):
                used |= _used_by(method)
        return used
    own = set()
    for node in ast.walk(definition):
        match node:
            case ast.Name(ctx=ast.Store()):
                own.add(node.id)
            case ast.arg():
                own.add(node.arg)
    return (reads(definition.body) - own) | reads([definition.args, *definition.decorator_list])


def _changed_in(part: ast.AST) -> Iterator[str]:
    for node in ast.walk(part):
        match node:
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                yield from _targets(node)
            case ast.Attribute() if node.attr in MUTATORS:
                yield from _targets(node.value)


def _targets(node: ast.expr) -> Iterator[str]:
    match node:
        case ast.Name():
            yield node.id
        case ast.Attribute():
            yield f".{node.attr}"
        case ast.Subscript() | ast.Starred():
            yield from _targets(node.value)
        case ast.Tuple() | ast.List():
            for element in node.elts:
                yield from _targets(element)
