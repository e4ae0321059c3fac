"""What a notebook's engine and a rank of tests both do: run one cell after another, and outlive those that fail."""

from __future__ import annotations

import contextlib
import signal
from time import time_ns

import msgspec

from allranks.protocol import agent, engine
from allranks.rank.probes import frames
from allranks.rank.supervised import bootstrap
from allranks.rank.supervised.interrupts import interruptible
from allranks.rank.supervised.late_start import LateStart
from allranks.rank.supervised.rank import SupervisedRank
from allranks.rank.supervised.recovery import EngineRecovery
from allranks.rank.supervised.requests import answers
from allranks.trace.entries.cells import Return


class CellRank(SupervisedRank):
    """A subclass says what the code of a cell is."""

    def __init__(self) -> None:
        super().__init__()
        self._recovery = EngineRecovery(self._tracer)

    def _handlers(self) -> list[object]:
        return [self, self._recovery]

    def _place_in_job(self, runtime: str) -> tuple[int, int] | None:
        if runtime == "mpi":
            mpi = self._tracer.load_mpi(cancellable=True)
            mpi.hook()
            return mpi.world()
        return bootstrap.place_in_jax_job()

    def _start_runtime(self, request: engine.BecomeRank) -> str:
        if request.owned:
            bootstrap.unlink_shared_memory()
        if request.late_start:
            LateStart(self._tracer, request).install()
        else:
            bootstrap.relax_timers()
        if request.runtime == "mpi":
            return "MPI"
        if request.late_start:
            return "not started"
        bootstrap.initialize(self._tracer.patches, request)
        return self._recovery.start_backend()

    def _obey(self, order: agent.RankOrder) -> None:
        if isinstance(order, agent.BreakConnections):
            self._recovery.break_connections()
        else:
            super()._obey(order)

    @answers(engine.RunCell)
    def run_cell(self, request: engine.RunCell) -> engine.CellResult:
        tracer, name = self._tracer, request.begin.name
        self._forget_failure()
        if request.clear_caches:
            tracer.clear_caches()
        tracer.set_deep(request.checks.deep)
        frames.register_source(name, request.source)
        tracer.recorder.source(name)
        ending: Return | None = None
        with contextlib.suppress(KeyboardInterrupt), interruptible():
            tracer.begin(msgspec.structs.replace(request.begin, time=time_ns()), request.checks)
            with self._breakpoints.enabled():
                error = self._run_code(request)
            self._keep_failure(error)
            ending = tracer.returned(error)
            tracer.end()
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            return self._result(compare=error is None and request.checks.values)
        if ending is None:
            tracer.interrupted()
        return self._result(compare=False)

    def _run_code(self, request: engine.RunCell) -> BaseException | None:
        """Run the cell's code. Returns the error with which that ended, if any."""
        raise NotImplementedError

    def _keep_failure(self, error: BaseException | None) -> None:
        """Keep the frames in which a cell failed, for the verdict."""
        self.variables.keep_failure(error)

    def _forget_failure(self) -> None:
        self.variables.forget()
