"""The arguments of a jitted call as far as JAX compiles for them, and how they differ from an earlier call's."""

from __future__ import annotations

import contextlib
import inspect
from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from allranks.arrays.spelling import shape_of, sharding_of
from allranks.rank.probes.jax_frames import JitCall
from allranks.trace import privacy

_MOST_CHANGES = 3
_LONGEST_SHOWN = 120


class _Shown(NamedTuple):
    text: str  # a shape, or a static value
    sharding: str = ""


@dataclass
class Signature:
    """Both parts are by argument, such as `argument params['w']` or `static argument n`."""

    shown: dict[str, _Shown] = field(default_factory=dict)
    compared: dict[str, object] = field(default_factory=dict)  # what may differ though it is shown the same

    @classmethod
    def of(cls, call: JitCall) -> Signature:
        names = _positional_names(call)
        static = set(call.static_names)
        for index in call.static_positions:
            if index < len(call.args):
                static.add(names[index])
        signature = cls()
        for name, value in [*zip(names, call.args), *call.kwargs.items()]:
            if name in static:
                signature.shown[f"static argument {name}"] = _Shown(privacy.spell(value)[:_LONGEST_SHOWN])
                signature.compared[f"static argument {name}"] = value
                continue
            leaves, structure = jax.tree_util.tree_flatten_with_path(value)
            signature.compared[f"static data in argument {name}"] = structure
            for path, leaf in leaves:
                shown = _Shown(shape_of(leaf), sharding_of(leaf))
                signature.shown[f"argument {name}{jax.tree_util.keystr(path)}"] = shown
        return signature

    def changes_since(self, before: Signature) -> str:
        """Say, for the user, how it differs from an earlier call's. Empty where nothing has changed."""
        changes = self._shown_changes(before)
        if not changes:
            changes = self._hidden_changes(before)
        if len(changes) > _MOST_CHANGES:
            changes[_MOST_CHANGES:] = [f"and {len(changes) - _MOST_CHANGES} more"]
        return "; ".join(changes)

    def _shown_changes(self, before: Signature) -> list[str]:
        changes, absent = [], _Shown("absent")
        for name in before.shown | self.shown:
            old, new = before.shown.get(name, absent), self.shown.get(name, absent)
            if old.text != new.text:
                changes.append(f"{privacy.public_path(name)} was {old.text} and is now {new.text}")
            elif old.sharding != new.sharding:
                changes.append(f"{privacy.public_path(name)} was {old.sharding} and is now {new.sharding}")
        return changes

    def _hidden_changes(self, before: Signature) -> list[str]:
        changes = []
        for name, new in self.compared.items():
            old = before.compared.get(name, new)
            if old is not new and old != new:
                changes.append(f"{privacy.public_path(name)} was not equal to the last")
        return changes


def _positional_names(call: JitCall) -> list[str]:
    names = []
    with contextlib.suppress(TypeError, ValueError):  # it has no signature
        for parameter in inspect.signature(call.function).parameters.values():
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                names.append(parameter.name)
    for index in range(len(names), len(call.args)):
        names.append(f"args[{index}]")
    return names
