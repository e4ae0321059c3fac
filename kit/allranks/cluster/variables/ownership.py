"""Which variables may hold something of a rank's own, so that `%ranks sync` must not overwrite them unasked.

Those that were not known to be equal before the cell do. But a list that was empty everywhere may since have got each
rank's own losses, and the values alone cannot tell that from one rank being a step ahead. So whatever a statement or
a function may change is a rank's own too, if it mentions anything that is.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from allranks.cluster.variables.variable import Variable
from allranks.source.effects import CHANCE, Effect

# Libraries that give equal results for equal arguments. Any other may look at the process, a file or a clock.
_PURE = re.compile(r"(collections|copy|dataclasses|flax|functools|itertools|jax|math|numpy|operator|optax|typing)\b.*")
# The parts of those, and the builtins, that do so all the same.
_IMPURE = re.compile(
    r"addressable_\w+|local_devices|process_index|distributed|load|loadtxt|genfromtxt|fromfile|memmap|empty|empty_like"
    r"|local_device_count|local_mesh|host_id|pmap|global_array_to_host_local_array|read_text|read_bytes|r?glob|iterdir"
    r"|open|input|id|hash|eval|exec|globals|get_ipython"
)


def own_variables(variables: Mapping[str, Variable], statements: Iterable[Effect]) -> set[str]:
    """Name the variables that may hold something of a rank's own, after statements with these effects."""
    own = {CHANCE}
    numpy = set()  # the names under which NumPy is known
    changeable = set()
    effects = list(statements)
    for name, variable in variables.items():
        if _is_own_by_itself(variable):
            own.add(name)
        if "numpy" in variable.origins:
            numpy.add(name)
        if variable.aliases:
            effects.append(Effect(names=variable.aliases, binds={name}))
        if variable.code:  # a function passes on what it is called with, and the conditions under which it is
            effects.append(variable.code)
            changeable.add(name)
        elif variable.may_have_changed and not variable.is_immutable:
            changeable.add(name)

    def reads_own(effect: Effect) -> bool:
        names = effect.names | effect.conditions
        if names & own:
            return True
        if names & numpy and "random" in names:  # numpy.random has a hidden state
            return True
        return any(_IMPURE.fullmatch(name) for name in names - variables.keys())

    while reached := [effect for effect in effects if reads_own(effect)]:
        effects = [effect for effect in effects if not reads_own(effect)]
        for effect in reached:
            own |= effect.binds | (effect.uses & changeable)
    return own


def _is_own_by_itself(variable: Variable) -> bool:
    if not (variable.was_equal or variable.is_new):
        return True
    return not all(_is_pure(origin) for origin in variable.origins)


def _is_pure(origin: str) -> bool:
    if origin.startswith("numpy.random"):
        return False
    for part in origin.split("."):
        if _IMPURE.fullmatch(part):
            return False
    return bool(_PURE.fullmatch(origin))
