"""See a script's ranks through the rest of Python's exit, in which destructors run and open files are flushed."""

from __future__ import annotations

import math
import time

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.supervisor.supervisor import Supervisor
from allranks.protocol.agent import Sync, TakeStacks
from allranks.protocol.engine import EndProcess
from allranks.trace.entries import TEARDOWN, Death, Exit

_BRIEF_SECONDS = 3.0  # after a finding or a death, a destructor may wait for a rank that never comes
_LEAST_SECONDS = 10.0  # a healthy teardown may outlast a short timeout, on a busy host


class Teardown:
    def __init__(self, ranks: Ranks, supervisor: Supervisor) -> None:
        self._ranks, self._agents, self._supervisor = ranks, ranks.agents, supervisor
        self._leaving = set(ranks.free)
        self._is_whole = len(self._leaving) == ranks.size

    def hurry(self) -> None:
        """After a finding or an Interrupt, whose verdict stands whatever happens now."""
        self._begin(together=False)
        self._wait_briefly()

    def watch(self, timeout: float | None) -> bool:
        """Returns whether some rank died in it or did not end. The trace then says so."""
        with self._agents.changed:
            began = {rank: self._agents.run.ranks[rank].clock for rank in self._leaving}
        self._begin(together=self._is_whole)
        deadline = time.monotonic() + max(timeout or math.inf, _LEAST_SECONDS)
        while self._remaining() and time.monotonic() < deadline:
            if self._failed() or self._supervisor.interrupted:
                break
            time.sleep(0.01)
        if self._failed():
            self._wait_briefly()
        elif self._remaining():
            self._agents.order(self._remaining(), TakeStacks())
            if self._remaining():
                self._supervisor.cut("interrupt" if self._supervisor.interrupted else "timeout")
        self._agents.order(self._leaving, Sync())
        troubled = self._failed() or self._remaining()
        for rank in troubled:
            self._agents.note(rank, Exit(began[rank], TEARDOWN))
        return bool(troubled)

    def _begin(self, *, together: bool) -> None:
        for rank in self._leaving:
            self._ranks.call_rank(rank, EndProcess(together))

    def _wait_briefly(self) -> None:
        deadline = time.monotonic() + _BRIEF_SECONDS
        while self._remaining() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._agents.order(self._leaving, Sync())

    def _remaining(self) -> set[int]:
        return self._leaving - self._agents.dead

    def _failed(self) -> set[int]:
        if not self._is_whole:  # ranks that skip the last barriers end with any status
            return set()
        with self._agents.changed:
            deaths = {rank: self._agents.run.ranks[rank].all(Death) for rank in self._leaving}
            return {rank for rank, each in deaths.items() if each and each[0].is_fault}
