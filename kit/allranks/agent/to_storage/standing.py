"""Where a rank stands, by its own trace alone. This loads no NumPy, so it is quick enough for the moment of a death."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from allranks.runtimes.messages import classify
from allranks.trace import records
from allranks.trace.entries.base import Frame, at_line, innermost_of_user
from allranks.trace.entries.cells import Return
from allranks.trace.entries.process import Death, Exit, Identity, Message, Stack
from allranks.trace.entries.startup import Join
from allranks.trace.entries.status import StatusEntry
from allranks.trace.last_state.abridging import MOST_RECORDS, entries_of
from allranks.trace.last_state.calls import Fields, is_open, latest_records
from allranks.trace.records import Flag, Kind
from allranks.trace.tables import TableEntry, Tables

T = TypeVar("T")

_MAKE_GROUPS = ("Split", "Split_type", "Create", "Sub")


class Standing:
    """Reads a rank's files, which are given by name."""

    def __init__(self, files: Mapping[str, bytes], is_stopped: bool) -> None:
        self._is_stopped = is_stopped
        self._now = int(files[records.CLOCK])
        self._status = [msgspec.convert(entry, StatusEntry) for entry in entries_of(files[records.STATUS])]
        self._tables = Tables()
        for entry in entries_of(files[records.TABLES]):
            self._tables.add(msgspec.convert(entry, TableEntry, str_keys=True), entry.get("id", 0))
        calls = latest_records(files, MOST_RECORDS)
        self._calls = [call for call in calls if call["kind"] in records.WAITING_KINDS]
        self._open = [call for call in self._calls if is_open(call)]

    def in_words(self) -> str:
        """The rest of a sentence that begins with the rank, such as `on node-b waits in Barrier at job.py:8`."""
        hosts = [entry.host for entry in self._status if isinstance(entry, Identity | Join)]
        if hosts and hosts[-1]:
            return f"on {hosts[-1]} {self._doing()}"
        return self._doing()

    def _doing(self) -> str:
        returned, death = self._first(Return), self._first(Death)
        if returned and (error := returned.error):
            raised = f"raised {error.type}{at_line(innermost_of_user(error.frames))}"
            if classify(error.message, raised_as=error.type).is_echo:
                return f"lost a peer, and {raised}"
            return raised
        if death:
            return self._death_in_words(death)
        if self._is_stopped:
            return f"is frozen {self._place()}"
        if self._open:
            return f"has waited for {(self._now - self._open[0]['start']) / 1e9:.0f} s {self._place()}"
        return f"stands still {self._place()}"

    def _death_in_words(self, death: Death) -> str:
        words = "died"
        if death.how:
            words += f" ({death.how})"
        elif death.out_of_memory:
            words += " (out of memory)"
        messages = [entry.text for entry in self._status if isinstance(entry, Message)]
        if death.how and any(classify(text).is_echo for text in messages):  # else they may be a peer's, in one log
            words = f"lost a peer, and {words}"
        if line := innermost_of_user(death.frames):
            return words + at_line(line)
        return f"{words} {self._place()}"

    def _place(self) -> str:
        if self._open:
            return f"in {self._describe(self._open[0])}"
        join, step = self._last(Join), self._last(Exit)
        if join and join.state != "done":
            return f"in {join.call}{at_line(innermost_of_user(join.frames))}"
        if step and step.is_last_barrier:
            return f"in {step.step}"
        if line := self._line():
            return f"in host code at {line}"
        if self._calls:
            return f"in host code, after {self._describe(self._calls[-1])}"
        return "in host code"

    def _describe(self, call: Fields) -> str:
        operation = self._tables.operation(call["operation"])
        name = operation.name
        if operation.collectives:
            name = operation.collectives[0].kind
        if call["kind"] == Kind.COLLECTIVE and not call["flags"] & Flag.BACKGROUND:
            name = f"collective {call['seq']:,}, {name}"
        return name + at_line(self._tables.site(call["site"]).frame)

    def _line(self) -> Frame | None:
        """The user's line in the latest stack, unless the rank has made a call since."""
        stack = self._last(Stack)
        if stack is None or any(call["start"] > stack.time for call in self._calls[-1:]):
            return None
        for thread in stack.threads:
            if thread.main:
                return innermost_of_user(thread.frames)
        return None

    def holds_up_all(self, size: int) -> bool:
        """Whether no rank of a job of this size can get far while this one waits.

        That is so at start-up, and within a loop of collectives in a job that has no smaller groups. Elsewhere the rank
        may be idle by design, while others work with each other.
        """
        join = self._last(Join)
        if join and join.state == "entered":
            return True
        if self._has_smaller_groups(size):
            return False
        collectives = [call for call in self._calls if call["kind"] == Kind.COLLECTIVE]
        passed = {call["site"] for call in collectives if not is_open(call)}
        return any(is_open(call) and call["site"] in passed for call in collectives)

    def _has_smaller_groups(self, size: int) -> bool:
        """Whether this rank is in a group of only some ranks, or has helped to make one."""
        if any(operation.name in _MAKE_GROUPS for operation in self._tables.operations.values()):
            return True
        return any(1 < len(group.members) < size for group in self._tables.groups.values())

    @property
    def was_killed_idle(self) -> bool:
        """Whether it was killed outside any call, or aborted there as JAX does once process 0 has gone."""
        returned, death = self._first(Return), self._first(Death)
        if death is None or self._open or (returned and returned.error):
            return False
        return death.is_abort or not (death.how or death.out_of_memory)

    def _first(self, kind: type[T]) -> T | None:
        return next((entry for entry in self._status if isinstance(entry, kind)), None)

    def _last(self, kind: type[T]) -> T | None:
        return next((entry for entry in reversed(self._status) if isinstance(entry, kind)), None)
