"""What all ranks together say of one global variable, before a cell and after it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from allranks.diagnosis.grouping import variants
from allranks.english import label
from allranks.protocol.variables import Glimpse, VariableChange
from allranks.ranges import alike
from allranks.source.effects import Effect


class Variable:
    """Sums up each rank's `VariableChange`."""

    def __init__(self, name: str, changes: Mapping[int, VariableChange]) -> None:
        self.name = name
        self._after = {rank: change.after for rank, change in changes.items()}

        before = {change.before for change in changes.values()}
        self.is_new = before == {None}
        self.was_equal = len(before) == 1 and _is_whole(next(iter(before)))

        self.is_whole = self.is_immutable = True
        self.is_unread = self.has_iterator = self.has_shards = False
        for glimpse in self._after.values():
            if glimpse:
                self._add_glimpse(glimpse)
        self.differs = not self.is_unread and len(set(self._after.values())) > 1

        self.may_have_changed = self.is_unread
        self.can_be_copied = not self.has_iterator  # a copy of an iterator would be cut off from what it runs over
        self.has_new_unread_arrays = False
        self.aliases: set[str] = set()
        self.origins: set[str] = set()
        for change in changes.values():
            self._add_change(change)
        self.code = _effect_of_code(name, changes.values())  # of the user's functions and methods in it

    def _add_glimpse(self, glimpse: Glimpse) -> None:
        self.is_whole &= _is_whole(glimpse)
        self.is_immutable &= glimpse.is_immutable
        self.is_unread |= glimpse.digest is None
        self.has_iterator |= glimpse.has_iterator
        self.has_shards |= glimpse.has_shards

    def _add_change(self, change: VariableChange) -> None:
        self.may_have_changed |= change.before != change.after
        self.can_be_copied &= not change.is_code
        self.has_new_unread_arrays |= change.has_new_unread_arrays
        self.aliases |= change.aliases
        self.origins |= change.origins

    def is_touched_by(self, effect: Effect) -> bool:
        """Whether code with this effect may change the variable."""
        if self.name in effect.binds:
            return True
        if self.is_immutable:
            return False
        if self.has_iterator:  # merely reading it may change it
            return self.name in effect.names
        return self.name in effect.uses

    def differs_among(self, ranks: Iterable[int]) -> bool:
        return len({self._after[rank] for rank in ranks}) > 1

    def difference(self) -> str:
        """Say how the ranks differ: with their values, where those can be shown."""
        shown = dict.fromkeys(self._after, "not defined")
        for rank, glimpse in self._after.items():
            if glimpse:
                shown[rank] = glimpse.shown
        if all(shown.values()) and len(set(shown.values())) > 1:
            return ", ".join(f"{text} on {label(same)}" for same, text in variants(shown))
        return "differs between " + " and ".join(label(same) for same in alike(self._after))


def _effect_of_code(name: str, changes: Iterable[VariableChange]) -> Effect | None:
    names: set[str] = set()
    binds: set[str] = set()
    for change in changes:
        names |= change.code_names
        binds |= change.code_binds
    if not names:
        return None
    return Effect(names=names | {name}, binds=binds, uses=names | {name})


def _is_whole(glimpse: Glimpse | None) -> bool:
    """Whether equal digests mean equal values. A sharded array is one value to all ranks, and `sync` keeps it."""
    if glimpse is None or glimpse.digest is None:
        return False
    return not (glimpse.has_large_arrays or glimpse.has_communicator)
