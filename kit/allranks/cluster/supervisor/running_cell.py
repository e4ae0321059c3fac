"""The ranks that run one cell, as the steps of its supervision see them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from allranks.cluster.links.ranks import Ranks
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.timing.timeouts import StopReason
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.protocol.agent import CutCell, Order, Sync
from allranks.protocol.engine import CellResult
from allranks.trace.entries.base import Entry
from allranks.trace.entries.cells import Cut

_TICK_SECONDS = 0.03
# Each tick disturbs a loop of small collectives on a full host. So ticks grow while there is nothing to look into.
_TICK_SHARE = 1 / 30
_LONGEST_TICK_SECONDS = 0.15


class RunningCell:
    """`futures` has the reply that each of its ranks owes."""

    def __init__(self, ranks: Ranks, number: int, futures: dict[int, Future[CellResult]]) -> None:
        self.ranks = ranks
        self.agents = ranks.agents
        self.number = number
        self.futures = futures
        self.interrupted = False  # set by a signal handler, or by another thread
        self.was_quit = False  # it was interrupted by `quit` at the prompt
        self._wake = self.agents.set_at_stall = threading.Event()
        for future in futures.values():
            future.add_done_callback(lambda _: self._wake.set())

    @property
    def unfinished(self) -> set[int]:
        """The live ranks that have not replied."""
        return self.ranks.still_owing(self.futures)

    @property
    def running(self) -> set[int]:
        """The unfinished ranks that are neither frozen nor unreachable."""
        return self.unfinished - self.agents.silent

    @property
    def has_lost_a_rank(self) -> bool:
        return not self.agents.dead.isdisjoint(self.futures)

    def replies(self) -> dict[int, CellResult]:
        """Those that have come. Raises if a rank could not run the cell."""
        return {rank: future.result() for rank, future in self.futures.items() if future.done()}

    def order_all(self, order: Order) -> None:
        self.agents.order(self.futures, order)

    def note(self, entry: Entry) -> None:
        """Add an entry about the whole cell to the trace."""
        self.agents.note(min(self.futures), entry)

    def graph_now(self) -> WaitGraph:
        """The wait-for graph, with what the ranks did after the cut."""
        return Evidence(self.agents.cell(self.number, past_cut=True)).graph

    def cut(self, reason: StopReason) -> None:
        """Mark this as the moment of the verdict, in each rank's trace."""
        if reason is StopReason.QUIET:  # to the diagnosis, a timeout means that some wait is to blame
            reason = StopReason.INTERRUPT
        self.order_all(CutCell(self.number, reason.value))
        with self.agents.changed:
            for rank, seen in self.agents.run.ranks.items():  # those whose agent is gone
                if rank in self.futures and not seen.of_cell(Cut, self.number):
                    self.agents.note(rank, Cut(self.number, seen.clock + 10**9, reason.value))

    def nap(self, calm_seconds: float = 0) -> None:
        """Sleep for a tick, or until a rank replies or stalls. `calm_seconds` have passed since the last stall."""
        tick = min(max(calm_seconds * _TICK_SHARE, _TICK_SECONDS), _LONGEST_TICK_SECONDS)
        self._wake.wait(tick)
        self._wake.clear()

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        """Test the condition on fresh records at each tick, until it holds or the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            self.order_all(Sync())
            if condition() or time.monotonic() > deadline:
                return
            self.nap()
