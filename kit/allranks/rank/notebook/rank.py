"""An ipyparallel engine as a rank: it runs a notebook's cells, and can be recovered or left running."""

from __future__ import annotations

import contextlib
import functools
import gc
import signal
import sys
import threading
import weakref
from collections.abc import Mapping
from time import time_ns
from types import TracebackType
from typing import TYPE_CHECKING, Any

import msgspec
from IPython import get_ipython

from allranks.arrays import leaves
from allranks.protocol import agent, engine
from allranks.protocol.engine import EngineRequest, Reply
from allranks.rank.notebook import cells, ipython, recovery
from allranks.rank.notebook.inspector import Inspector
from allranks.rank.notebook.streams import Streams
from allranks.rank.probes import frames
from allranks.rank.probes.jax.private import backends, distributed, locations, versions
from allranks.rank.supervised import bootstrap
from allranks.rank.supervised.interrupts import interruptible
from allranks.rank.supervised.late_start import LateStart
from allranks.rank.supervised.pipes import Pipes, flush_output
from allranks.rank.supervised.rank import Rank, close_all
from allranks.rank.supervised.requests import answers, method_for
from allranks.trace.entries import Frame, Return

if TYPE_CHECKING:
    from allranks.rank.pytest_session.steps import RankTests

_current: NotebookRank | None = None


def handle(request: EngineRequest[Reply]) -> object:
    """What the notebook calls through ipyparallel. Returns the reply, or a `RequestFailed`."""
    global _current
    is_survey = isinstance(request, engine.DescribeEngine)
    if is_survey and _current and _current.joined:
        return engine.RequestFailed("These engines are already attached to a notebook. Run `%ranks stop` there first.")
    if is_survey and _current:
        _current.detach()  # an earlier attempt may have got no further than this
    if is_survey or _current is None:
        _current = NotebookRank()
    return _current.answer(request)


class NotebookRank(Rank):
    """The state of an engine from the notebook's first request until it detaches."""

    def __init__(self) -> None:
        super().__init__()
        self.joined = False
        self._shell = get_ipython()
        # Not at detaching: a cell or thread may still be writing then, and the numbers could go to the user's files.
        recorder = self._tracer.recorder
        weakref.finalize(recorder, close_all, recorder.fds.values()).atexit = False
        self.inspector = Inspector(self._shell, self._tracer)
        self._failure: TracebackType | None = None  # of the last cell
        self._stopped_at: tuple[Frame, ...] = ()
        self._gloo_ports: set[int] = set()
        self._detaching = threading.Lock()
        self._detached = False

    def _dispatch(self, request: EngineRequest[Any]) -> object:
        method = method_for(request)
        return method(self.inspector if method in vars(Inspector).values() else self, request)

    def _variables(self) -> Mapping[str, object]:
        return leaves.user_variables(self._shell)

    # Becoming a rank

    def _place_in_job(self, runtime: str) -> tuple[int, int] | None:
        if runtime == "mpi":
            mpi = self._tracer.load_mpi(cancellable=True)
            mpi.hook()
            return mpi.world()
        return distributed.process() if "jax" in sys.modules else None

    def _adapt(self, request: engine.BecomeRank, pipes: Pipes) -> None:
        self.joined = True
        patches = self._tracer.patches
        Streams(patches, pipes, self._shell, request.display_marker)
        ipython.show_help_and_errors(patches, self._shell)
        patches.on_import("jax", bootstrap.hide_the_engine)

    def _start_runtime(self, request: engine.BecomeRank) -> str:
        if request.owned:
            bootstrap.unlink_shared_memory()
        if request.late_start:
            LateStart(self._tracer, request).install()
            return "MPI" if request.runtime == "mpi" else "not started"
        bootstrap.relax_timers()
        if request.runtime == "mpi":
            return "MPI"
        bootstrap.initialize(self._tracer.patches, request)
        return self._start_backend()

    def _obey(self, order: agent.RankOrder) -> None:
        match order:
            case agent.BreakConnections():
                recovery.break_connections(self._gloo_ports)
            case agent.Detach():
                self.detach()
            case _:
                super()._obey(order)

    def _start_backend(self) -> str:
        before = recovery.listening_ports()
        devices = bootstrap.start_backend()
        self._gloo_ports = recovery.listening_ports() - before
        self._tracer.recorder.cell, self._tracer.recorder.guarded = 0, False  # what follows belongs to no cell
        bootstrap.make_first_contact()
        return devices

    @answers(engine.Leave)
    def leave(self, request: engine.Leave) -> None:
        self.detach()

    def detach(self) -> None:
        """Unhook the engine, and leave it running. The notebook and the agent may both ask for this."""
        with self._detaching:
            if self._detached:
                return
            self._detached, self.joined = True, False
            self._tracer.remove()
            if self._tracer.recorder.voter:
                self._tracer.recorder.voter.close()
            # Without these references the trace's files are closed, as soon as no thread uses them any more.
            del self._tracer, self.inspector, self._breakpoints
            vars(self).pop("_replicas", None)
            self._failure = None
            gc.collect()

    # Cells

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
            if not request.begin.is_script:
                self.inspector.baseline.take(request.source)
            with self._breakpoints.enabled():
                error = self._run_code(request)
            self._keep_failure(error)
            ending = tracer.returned(error)
            tracer.end()
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            return self._after_cell(compare=error is None and request.checks.values)
        if ending is None:
            tracer.interrupted()
        return self._after_cell(compare=False)

    def _run_code(self, request: engine.RunCell) -> BaseException | None:
        """Run the cell's source, or take its step of a test run. Returns the error with which that ended, if any."""
        step, after_reload = request.pytest_step, self._tracer.clear_caches
        if step is None:
            return cells.run(self._shell, request, after_reload)
        return cells.call(self._shell, lambda: self._tests.take(step, request.begin.cell), "", after_reload)

    @functools.cached_property
    def _tests(self) -> RankTests:
        from allranks.rank.pytest_session.steps import RankTests

        return RankTests(self._tell_agent, self.readings.watch)

    def _keep_failure(self, error: BaseException | None) -> None:
        self._failure = error.__traceback__ if error else None
        self.inspector.failing, self._stopped_at = cells.failing_variables(error), cells.failing_frames(error)
        if self._tracer.nans and self._tracer.nans.operands:
            self.inspector.failing["nan_inputs"] = self._tracer.nans.operands
        self.readings.cell_failed(error)

    def _forget_failure(self) -> None:
        self._failure, self._stopped_at, self.inspector.failing = None, (), {}
        self.readings.forget()

    def _after_cell(self, *, compare: bool) -> engine.CellResult:
        return msgspec.structs.replace(self._result(compare=compare), stopped_at=self._stopped_at)

    @answers(engine.RunMagics)
    def run_magics(self, request: engine.RunMagics) -> None:
        ipython.run_line_magics(self._shell, request.lines)

    @answers(engine.HasFailed)
    def has_failed(self, request: engine.HasFailed) -> bool:
        return bool(self._stopped_at) and self._tracer.recorder.cell == request.cell

    @answers(engine.PostMortem)
    def post_mortem(self, request: engine.PostMortem) -> None:
        assert self._failure
        with contextlib.suppress(KeyboardInterrupt), interruptible():
            self._breakpoints.post_mortem(self._failure)
        flush_output()

    # Recovery

    @answers(engine.ForgetRendezvous)
    def forget_rendezvous(self, request: engine.ForgetRendezvous) -> None:
        distributed.forget_rendezvous()

    @answers(engine.RebuildBackend)
    def rebuild_backend(self, request: engine.RebuildBackend) -> engine.Moved:
        launches, recorder = self._tracer.launches, self._tracer.recorder
        assert launches and recorder.identity
        launches.completions.abandon()
        launches.connected_anew(recorder.identity.size)
        if self._tracer.nans:
            self._tracer.nans.forget_backend()
        backends.drop_backends()
        if versions.pairs_by_source_location("cpu"):
            locations.salt_fingerprints(self._tracer.patches, request.salt)
        self._start_backend()
        self._forget_failure()
        move = recovery.Move()
        move.variables(self._shell.user_ns, list(leaves.user_variables(self._shell)))
        self._tracer.clear_caches()
        self._replicas.follow(leaves.user_variables(self._shell))
        return engine.Moved(move.kept, move.lost)

    @answers(engine.ListCommunicators)
    def list_communicators(self, request: engine.ListCommunicators) -> list[int]:
        return self._tracer.mpi.communicators() if self._tracer.mpi else []

    @answers(engine.RenewCommunicators)
    def renew_communicators(self, request: engine.RenewCommunicators) -> None:
        if self._tracer.mpi:
            self._tracer.mpi.renew(request.groups, request.voting)

    @answers(engine.ReplayCollective)
    def replay_collective(self, call: engine.ReplayCollective) -> None:
        if self._tracer.mpi:
            self._tracer.mpi.replay(call.group, call.name, call.count, call.root, call.dtype, call.reduction)
