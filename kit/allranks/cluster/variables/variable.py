"""What all ranks together say of one global variable, before a cell and after it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from allranks.english import label
from allranks.protocol.variables import Change, Glimpse
from allranks.ranges import alike
from allranks.source.effects import Effect


class Variable:
    def __init__(self, name: str, changes: Mapping[int, Change]) -> None:
        self.name = name
        self._after = {rank: change.after for rank, change in changes.items()}
        before = {change.before for change in changes.values()}
        now = [glimpse for glimpse in self._after.values() if glimpse]

        self.is_new = before == {None}
        self.was_equal = len(before) == 1 and all(glimpse and _is_whole(glimpse) for glimpse in before)
        self.is_whole = all(map(_is_whole, now))
        self.is_unread = any(glimpse.digest is None for glimpse in now)
        self.differs = not self.is_unread and len(set(self._after.values())) > 1
        self.may_have_changed = self.is_unread or any(change.before != change.after for change in changes.values())
        self.is_immutable = all(glimpse.is_immutable for glimpse in now)
        self.has_iterator = any(glimpse.has_iterator for glimpse in now)
        self.has_shards = any(glimpse.has_shards for glimpse in now)

        # A copy of an iterator would be cut off from what it runs over.
        self.can_be_copied = not (self.has_iterator or any(change.is_code for change in changes.values()))
        self.has_new_unread_arrays = any(change.has_new_unread_arrays for change in changes.values())
        self.aliases = {alias for change in changes.values() for alias in change.aliases}
        self.origins = {origin for change in changes.values() for origin in change.origins}
        self.code: Effect | None = None  # of the user's functions and methods in it
        if names := {each for change in changes.values() for each in change.code_names}:
            binds = {each for change in changes.values() for each in change.code_binds}
            self.code = Effect(names=names | {name}, binds=binds, uses=names | {name})

    def is_touched_by(self, effect: Effect) -> bool:
        if self.name in effect.binds:
            return True
        return not self.is_immutable and self.name in (effect.names if self.has_iterator else effect.uses)

    def differs_among(self, ranks: Iterable[int]) -> bool:
        return len({self._after[rank] for rank in ranks}) > 1

    def difference(self) -> str:
        shown = {rank: glimpse.shown if glimpse else "not defined" for rank, glimpse in self._after.items()}
        if all(shown.values()) and len(set(shown.values())) > 1:
            return ", ".join(f"{shown[same[0]]} on {label(same)}" for same in alike(shown))
        return "differs between " + " and ".join(map(label, alike(self._after)))


def _is_whole(glimpse: Glimpse) -> bool:
    """Whether equal digests mean equal values. A sharded array is one value to all ranks, and `sync` keeps it."""
    return glimpse.digest is not None and not (glimpse.has_large_arrays or glimpse.has_communicator)
