"""The end of a recorded process, whose trace must be on disk before it goes."""

from __future__ import annotations

import sys

from allranks.rank.probes.tracer import Tracer
from allranks.rank.record.link import AgentLink
from allranks.rank.record.startup import Startup
from allranks.rank.script.ending import Ending
from allranks.trace.entries import MPI_FINALIZE


class RecordedEnding(Ending):
    """A scheduler kills the agent as soon as its rank has gone, so the rank waits until the trace is written."""

    def __init__(self, tracer: Tracer, agent: AgentLink, startup: Startup) -> None:
        super().__init__(tracer)
        self._agent, self._startup = agent, startup

    @property
    def _shutdown_seconds(self) -> float | None:
        return self._startup.shutdown_seconds

    def _flush(self) -> None:
        self._agent.flush()

    def _after_exit_hooks(self) -> None:
        self._no_more_calls()
        if self._tracer.mpi:
            self._tracer.mpi.stop_tracing()
        mpi = sys.modules.get("mpi4py.MPI")
        self._reach(MPI_FINALIZE if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else "")
        self._agent.flush()
        self._agent.close()
