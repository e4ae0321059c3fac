"""The arguments of a jitted call as far as JAX compiles for them, and how they differ from an earlier call's."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field

import jax

from allranks.arrays.spelling import shape_of, sharding_of
from allranks.rank.probes.jax.private.jax_frames import JitCall
from allranks.trace import privacy

_MOST_CHANGES = 3
_LONGEST_SHOWN = 120


@dataclass
class Signature:
    """Both parts are by argument, such as `argument params['w']` or `static argument n`."""

    shown: dict[str, tuple[str, str]] = field(default_factory=dict)  # a shape or static value, and a sharding
    compared: dict[str, object] = field(default_factory=dict)  # what may differ though it is shown the same

    @classmethod
    def of(cls, call: JitCall) -> Signature:
        names = _positional_names(call)
        static = {*call.static_names, *(names[index] for index in call.static_positions if index < len(call.args))}
        signature = cls()
        for name, value in [*zip(names, call.args), *call.kwargs.items()]:
            if name in static:
                signature.shown[f"static argument {name}"] = privacy.spell(value)[:_LONGEST_SHOWN], ""
                signature.compared[f"static argument {name}"] = value
                continue
            leaves, signature.compared[f"static data in argument {name}"] = jax.tree_util.tree_flatten_with_path(value)
            for path, leaf in leaves:
                signature.shown[f"argument {name}{jax.tree_util.keystr(path)}"] = shape_of(leaf), sharding_of(leaf)
        return signature

    def changes_since(self, before: Signature) -> str:
        """Empty where nothing has changed."""
        changes = []
        for name in {**before.shown, **self.shown}:
            old, new = before.shown.get(name, ("absent", "")), self.shown.get(name, ("absent", ""))
            if old != new:
                part = 1 if old[0] == new[0] else 0  # the sharding is shown only where the shape stayed
                changes.append(f"{privacy.public_path(name)} was {old[part]} and is now {new[part]}")
        if not changes:
            pairs = ((name, before.compared.get(name, new), new) for name, new in self.compared.items())
            unequal = [name for name, old, new in pairs if old is not new and old != new]
            changes = [f"{privacy.public_path(name)} was not equal to the last" for name in unequal]
        more = f"; and {len(changes) - _MOST_CHANGES} more" if len(changes) > _MOST_CHANGES else ""
        return "; ".join(changes[:_MOST_CHANGES]) + more


def _positional_names(call: JitCall) -> list[str]:
    try:
        parameters = inspect.signature(call.function).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):
        names = []
    return names + [f"args[{index}]" for index in range(len(names), len(call.args))]
