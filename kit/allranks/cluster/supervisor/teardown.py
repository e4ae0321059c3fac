"""See a script's ranks through the rest of Python's exit, in which destructors run and open files are flushed."""

from __future__ import annotations

import time
from collections.abc import Callable

from allranks.cluster.supervisor.running_cell import RunningCell
from allranks.diagnosis.timing.grace import teardown_limit
from allranks.diagnosis.timing.timeouts import StopReason
from allranks.protocol.agent import Sync, TakeStacks
from allranks.protocol.engine import EndProcess
from allranks.trace.entries.process import TEARDOWN, Death, Exit

_BRIEF_SECONDS = 3.0  # after a finding or a death, a destructor may wait for a rank that never comes
_POLL_SECONDS = 0.01


class Teardown:
    """Tells the free ranks to end their processes, and waits for that."""

    def __init__(self, cell: RunningCell) -> None:
        self._cell = cell
        self._agents = cell.agents
        self._leaving = set(cell.ranks.free)
        self._is_whole = len(self._leaving) == cell.ranks.size

    def hurry(self) -> None:
        """Wait only briefly. This is for after a finding or an Interrupt, whose verdict stands whatever happens now."""
        self._begin(together=False)
        self._wait(_BRIEF_SECONDS)
        self._agents.order(self._leaving, Sync())

    def watch(self, timeout: float | None) -> bool:
        """Returns whether some rank died in it or did not end. The trace then says so."""
        with self._agents.changed:
            began = {rank: self._agents.run.ranks[rank].clock for rank in self._leaving}
        self._begin(together=self._is_whole)
        self._wait(teardown_limit(timeout), unless=lambda: bool(self._failed()) or self._cell.interrupted)
        if self._failed():
            self._wait(_BRIEF_SECONDS)
        elif self._remaining():
            self._give_up()
        self._agents.order(self._leaving, Sync())

        troubled = self._failed() or self._remaining()
        for rank in troubled:
            self._agents.note(rank, Exit(began[rank], TEARDOWN))
        return bool(troubled)

    def _begin(self, *, together: bool) -> None:
        for rank in self._leaving:
            self._cell.ranks.call_rank(rank, EndProcess(together))

    def _wait(self, seconds: float, unless: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while self._remaining() and time.monotonic() < deadline:
            if unless():
                return
            time.sleep(_POLL_SECONDS)
            self._agents.order(self._remaining() - self._agents.silent, Sync())  # their own looks are rarer

    def _give_up(self) -> None:
        self._agents.order(self._remaining(), TakeStacks())
        if not self._remaining():  # they have ended meanwhile
            return
        if self._cell.interrupted:
            self._cell.cut(StopReason.INTERRUPT)
        else:
            self._cell.cut(StopReason.TIMEOUT)

    def _remaining(self) -> set[int]:
        return self._leaving - self._agents.dead

    def _failed(self) -> set[int]:
        """The ranks that have ended badly."""
        failed: set[int] = set()
        if not self._is_whole:  # ranks that skip the last barriers end with any status
            return failed
        with self._agents.changed:
            for rank in self._leaving:
                deaths = self._agents.run.ranks[rank].all(Death)
                if deaths and deaths[0].is_fault:
                    failed.add(rank)
        return failed
