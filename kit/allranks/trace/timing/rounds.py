"""Cut a rank's time into rounds: a gap in which it has no call open, and then the wait until a call ends.

A launch counts as open until its device is done. So host work that the device's own work hides is in no gap.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from allranks.runtimes import calls
from allranks.trace.cell import Events
from allranks.trace.entries.timing import TimedCall
from allranks.trace.masks import has_flag, is_completed_wait
from allranks.trace.reading.rings import select
from allranks.trace.records import Flag, Kind
from allranks.trace.tables import Operation, Tables, called_name

MOST_CALLS = 512  # that are told apart; all further ones share the number 0

_KINDS = 16


@dataclass(frozen=True)
class Rounds:
    """Columns of equal length. Times are nanoseconds, and each round begins where the one before it ended."""

    began: np.ndarray
    arrived: np.ndarray  # the end of the gap
    ended: np.ndarray
    previous: np.ndarray  # the number of the call before the gap
    call: np.ndarray
    flags: np.ndarray  # of the call's record
    is_root: np.ndarray
    called: np.ndarray  # a launch may have been queued long before its round

    def __len__(self) -> int:
        return len(self.ended)

    def __getitem__(self, which: np.ndarray) -> Rounds:
        return Rounds(*(getattr(self, field.name)[which] for field in dataclasses.fields(self)))

    def __add__(self, later: Rounds) -> Rounds:
        columns = []
        for field in dataclasses.fields(self):
            columns.append(np.concatenate([getattr(self, field.name), getattr(later, field.name)]))
        return Rounds(*columns)

    @property
    def gaps(self) -> np.ndarray:
        """In seconds, as are `waits`."""
        return np.asarray((self.arrived - self.began) / 1e9)

    @property
    def waits(self) -> np.ndarray:
        return np.asarray((self.ended - self.arrived) / 1e9)

    def rows_at(self, times: np.ndarray) -> np.ndarray:
        """The round that each of the times lies in, or -1."""
        if not len(self):
            return np.full(len(times), -1)
        rows = np.minimum(np.searchsorted(self.ended, times), len(self) - 1)
        return np.where((self.began[rows] < times) & (times <= self.ended[rows]), rows, -1)


class RoundCutter:
    """Takes one rank's records in blocks, each record once it is done, and numbers the calls that it meets."""

    def __init__(self, rank: int, tables: Tables) -> None:
        self._rank, self._tables = rank, tables
        self.calls = [TimedCall(0, "a call")]  # by number
        self.groups = [0]
        self._keys = np.zeros(1, np.int64)  # sorted
        self._numbers = np.zeros(1, np.int16)  # of those
        self._latest_call = 0
        self.latest_end = 0

    def cut(self, events: Events) -> Rounds | None:
        events = select(events, are_finished_waits(events))
        if not len(events):
            return None
        ends = np.ascontiguousarray(events["end"])
        if (ends[1:] < ends[:-1]).any():
            order = np.argsort(ends, kind="stable")
            events, ends = select(events, order), ends[order]
        flags, kinds = np.ascontiguousarray(events["flags"]), np.ascontiguousarray(events["kind"])
        starts = self._starts_of_waits(events, kinds, flags, ends)

        latest_end = self.latest_end or int(starts.min())
        ends = np.maximum(ends, latest_end)
        began = np.concatenate([[latest_end], ends[:-1]])
        first_open = np.minimum.accumulate(starts[::-1])[::-1]  # of this call, or of one that ends later
        numbers = self._number(events)
        rounds = Rounds(
            began=began,
            arrived=np.minimum(np.maximum(first_open, began), ends),
            ended=ends,
            previous=np.concatenate([np.array([self._latest_call], np.int16), numbers[:-1]]),
            call=numbers,
            flags=flags,
            is_root=(kinds == Kind.COLLECTIVE) & (events["peer"] == self._rank),
            called=starts,
        )
        self.latest_end, self._latest_call = int(ends[-1]), int(numbers[-1])
        return rounds

    def skip(self) -> None:
        """Say that some records were missed, so that the time until the next is no gap."""
        self.latest_end = 0

    def _starts_of_waits(self, events: Events, kinds: np.ndarray, flags: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """A request is waited for only from its `Wait` on, which sets `entered`. So does the guard, after a wait."""
        starts, entered = np.ascontiguousarray(events["start"]), np.ascontiguousarray(events["entered"])
        is_later = entered > starts
        if is_later.any():
            is_request = (kinds == Kind.SEND) | (kinds == Kind.RECEIVE)
            for key, operation in self._tables.operations.items():
                if _is_request(operation):
                    is_request |= events["operation"] == key
            starts = np.where(is_later & is_request, entered, starts)
        return np.where(flags & Flag.TESTED > 0, ends, starts)

    def _number(self, events: Events) -> np.ndarray:
        keys = call_keys(events)
        places = np.searchsorted(self._keys, keys, side="right") - 1
        is_new = self._keys[places] != keys
        if is_new.any() and len(self.calls) < MOST_CALLS:
            new_keys, firsts = np.unique(keys[is_new], return_index=True)
            rows = np.flatnonzero(is_new)[firsts]
            for key, row in list(zip(new_keys.tolist(), rows))[: MOST_CALLS - len(self.calls)]:
                self._add_call(key, events[row])
            known = np.array([call.key for call in self.calls])
            self._numbers = np.argsort(known).astype(np.int16)
            self._keys = known[self._numbers]
            return self._number(events)
        return np.where(is_new, np.int16(0), self._numbers[places])

    def _add_call(self, key: int, event: np.void) -> None:
        site = self._tables.site(int(event["site"]))
        operation = self._tables.operation(int(event["operation"]))
        name = operation.name
        if event["flags"] & Flag.LAUNCH:
            name = called_name(operation, site)
        self.calls.append(TimedCall(key, name, site.frame))
        self.groups.append(int(event["group"]))


def are_finished_waits(events: Events) -> np.ndarray:
    return np.asarray(is_completed_wait(events) & ~has_flag(events, Flag.ADDED))


def call_keys(events: Events) -> np.ndarray:
    """Number each record by its stack and its kind."""
    return np.asarray((events["site"] >> np.uint64(32)).astype(np.int64) * _KINDS + events["kind"])


def _is_request(operation: Operation) -> bool:
    if operation.collectives:
        return False
    call = calls.find(operation.name)
    if call is None:
        return False
    return call.form is calls.Form.NONBLOCKING or operation.name.startswith("persistent ")
