"""The names that each top-level statement of a cell reads and may change. Where in doubt, it may."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from allranks.source.progress import assigned_names, root_name
from allranks.source.structure import LOOPS, SCOPES, blocks, header

_READ_ONLY = frozenset({"print", "len", "float", "int", "str", "repr", "min", "max", "sum", "range", "isinstance"})
_BINDING = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.For, ast.AsyncFor, ast.With, ast.AsyncWith)
CHANCE = "whether it fails"  # stands among the conditions of a statement in a `try`


@dataclass
class Effect:
    names: set[str] = field(default_factory=set)  # all that it mentions, also as attributes
    conditions: set[str] = field(default_factory=set)  # those that decide whether it runs
    binds: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)  # it sets a part of these, or calls a method of theirs
    uses: set[str] = field(default_factory=set)  # it hands these on, to a call or to another name


def effects(
    block: Sequence[ast.stmt], lockstep: Collection[ast.stmt], conditions: frozenset[str] = frozenset()
) -> Iterator[tuple[ast.stmt, Effect]]:
    """Each statement of a block and of the bodies in it, with its effect.

    The ranks went through the loops in `lockstep` together, so the headers of those are no conditions.
    `conditions` are the names that decide whether the block itself runs.
    """
    for statement in block:
        tested = set()
        if isinstance(statement, ast.Try | ast.TryStar):
            tested.add(CHANCE)
        for part in _parts(statement):
            effect = _effect(part)
            effect.conditions = set(conditions)
            tested |= effect.names
            yield statement, effect
        if isinstance(statement, SCOPES):
            continue
        if statement in lockstep or isinstance(statement, ast.With):
            tested = set()
        for body in blocks(statement):
            yield from effects(body, lockstep, conditions | tested)
        if not isinstance(statement, LOOPS) and has_jump(statement):
            conditions |= _names(statement)


def has_jump(statement: ast.stmt) -> bool:
    """Whether a statement holds a `break` or `continue`."""
    return any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))


def _parts(statement: ast.stmt) -> list[ast.stmt]:
    """Split an assignment of several values: `a, b = 0, rank` is two assignments."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return [ast.Assign([target], value) for target, value in zip(targets, values)]
    return [statement]


def _effect(statement: ast.stmt) -> Effect:
    """The effect of a statement without its bodies."""
    effect = Effect(binds=assigned_names(statement))
    for child in header(statement):
        effect.names |= _names(child)
        for node in ast.walk(child):
            match node:
                case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                    effect.stores.add(root_name(node))
                case ast.Call(func=ast.Attribute() as method):
                    effect.stores.add(root_name(method))
                    effect.uses |= _names(node)
                case ast.Call(func=function) if root_name(function) not in _READ_ONLY:
                    effect.uses |= _names(node)
    if isinstance(statement, _BINDING):
        effect.uses |= effect.names
    effect.uses |= effect.stores
    return effect


def _names(node: ast.AST) -> set[str]:
    names = set()
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name):
            names.add(inner.id)
        elif isinstance(inner, ast.Attribute):
            names.add(inner.attr)
    return names
