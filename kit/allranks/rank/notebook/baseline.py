"""Note the state of the variables before a cell, so that a verdict can tell what the cell did to them.

This runs before every cell. So it reads only the variables that the cell can reach by name, and only a little of each.
"""

from __future__ import annotations

import dis
import re
import types
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from allranks.protocol.variables import Glimpse, VariableChange
from allranks.rank.notebook.glimpses import GlimpseLimit, Glimpser, names_used_by, package_of
from allranks.source.names import NOT_THE_USERS

_BEFORE = GlimpseLimit(2000, 1 << 20)
_AFTER = GlimpseLimit(20_000, 16 << 20)
_LARGE_VARIABLES = 5  # once that many limits are spent, only small variables are read
_SMALL = GlimpseLimit(100, 1 << 14)


class _Reading(NamedTuple):
    glimpse: Glimpse
    codes: list[types.CodeType]  # of the user's functions and methods in the variable
    unread_arrays: list[weakref.ref[Any]]
    parts: dict[int, int]  # their digests, by the id of what owns their memory


class Baseline:
    """Digests of the variables in a namespace, from before the last cell."""

    def __init__(self, namespace: Mapping[str, object]) -> None:
        self._namespace = namespace
        self._named: set[str] = set()
        self._existing: set[str] = set()
        self._before: dict[str, _Reading] = {}

    def take(self, source: str) -> None:
        """Read the variables that a cell with this source can reach."""
        self._named = set(re.findall(r"\w+", source))
        self._existing = set(self._namespace)
        self._before = {}  # in case of an Interrupt
        self._before = self._read(self._named, _BEFORE)

    def changes(self) -> dict[str, VariableChange]:
        """Read them again, and return each one's state before and after, by name."""
        after = self._read(self._named | self._before.keys(), _AFTER)
        changes = {name: VariableChange(self._before[name].glimpse) for name in self._before.keys() - after.keys()}
        for name, reading in after.items():
            changes[name] = self._change(name, reading, self._aliases(name, after))
        return changes

    def _aliases(self, name: str, after: Mapping[str, _Reading]) -> frozenset[str]:
        """Return the other variables that hold a part of this one which the cell has changed in place."""
        if name not in self._before:
            return frozenset()
        before = self._before[name].parts
        changed = {key for key, digest in after[name].parts.items() if before.get(key, digest) != digest}
        holders = {other for other, reading in after.items() if not changed.isdisjoint(reading.parts)}
        return frozenset(holders - {name})

    def _change(self, name: str, now: _Reading, aliases: frozenset[str]) -> VariableChange:
        before = None
        old_arrays = set()
        if name in self._before:
            before = self._before[name].glimpse
            old_arrays = {id(array()) for array in self._before[name].unread_arrays}
        elif name in self._existing:
            before = Glimpse(None)
        value = self._namespace[name]
        imported, bound = set(), set()
        for code in now.codes:
            for instruction in dis.get_instructions(code):
                if instruction.opname == "IMPORT_NAME":
                    imported.add(instruction.argval)
                elif instruction.opname == "STORE_GLOBAL":
                    bound.add(instruction.argval)
        return VariableChange(
            before,
            now.glimpse,
            has_new_unread_arrays=any(id(array()) not in old_arrays for array in now.unread_arrays),
            aliases=aliases,
            is_code=issubclass(type(value), type | types.FunctionType),
            origins=frozenset(imported | _origin(value)),
            code_names=frozenset(names_used_by(now.codes)),
            code_binds=frozenset(bound),
        )

    def _read(self, names: set[str], limit: GlimpseLimit) -> dict[str, _Reading]:
        """Read these variables, and those that the functions and classes in them refer to."""
        found: dict[str, _Reading] = {}
        readers = []  # they hold what they have read, so that no id is used twice
        queue = deque(sorted(names))
        parts_left = limit.parts * _LARGE_VARIABLES
        while queue:
            name = queue.popleft()
            if name in found or name not in self._namespace or NOT_THE_USERS.fullmatch(name):
                continue
            reader = Glimpser(limit if parts_left > 0 else _SMALL)
            readers.append(reader)
            glimpse = reader.glimpse(self._namespace[name])
            found[name] = _Reading(glimpse, reader.codes, reader.unread_arrays, reader.part_digests())
            parts_left -= reader.parts
            queue.extend(sorted(reader.global_names))
        return found


def _origin(value: Any) -> set[str]:
    """Return the full name of a module, or of a function or class that was imported."""
    if issubclass(type(value), types.ModuleType):
        return {str(object.__getattribute__(value, "__dict__").get("__name__"))}
    if not callable(value) or package_of(value) == "__main__":
        return set()
    name = ""
    if type(value) in (types.FunctionType, types.BuiltinFunctionType):
        name = value.__name__
    return {f"{getattr(value, '__module__', '')}.{name}"}
