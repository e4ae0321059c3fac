"""An ipyparallel engine as a rank: it runs a notebook's cells, and can be recovered or left running."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import threading
import weakref
from collections.abc import Mapping
from time import time_ns
from types import TracebackType
from typing import TYPE_CHECKING

import msgspec
from IPython import get_ipython

from allranks.arrays import leaves
from allranks.protocol import agent, engine
from allranks.protocol.engine import EngineRequest, Reply
from allranks.rank.descriptors import close_all
from allranks.rank.notebook import cells, ipython
from allranks.rank.notebook.inspector import Inspector
from allranks.rank.notebook.moving import Move
from allranks.rank.notebook.recovery import EngineRecovery
from allranks.rank.notebook.streams import Streams
from allranks.rank.probes import frames
from allranks.rank.supervised import bootstrap
from allranks.rank.supervised.interrupts import interruptible
from allranks.rank.supervised.late_start import LateStart
from allranks.rank.supervised.pipes import Pipes, flush_output
from allranks.rank.supervised.rank import SupervisedRank
from allranks.rank.supervised.requests import answers
from allranks.trace.entries.base import Frame
from allranks.trace.entries.cells import Return

if TYPE_CHECKING:
    from allranks.rank.pytest_session.steps import RankTests

_current: NotebookRank | None = None


def handle(request: EngineRequest[Reply]) -> object:
    """Answer a request, as `SupervisedRank.answer` does. This is what the notebook calls through ipyparallel."""
    global _current
    if _current and isinstance(request, engine.DescribeEngine):  # the first request of a cluster
        if _current.joined:
            text = "These engines are already attached to a notebook. Run `%ranks stop` there first."
            return engine.RequestFailed(text)
        _current.detach()  # an earlier attempt may have got no further than this
        _current = None
    if _current is None:
        _current = NotebookRank()
    reply = _current.answer(request)
    if isinstance(request, engine.Leave):
        gc.collect()  # its handlers held the recorder, and so the trace's files, until it was answered
    return reply


class NotebookRank(SupervisedRank):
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
        self._recovery = EngineRecovery(self._tracer)
        self._detaching = threading.Lock()
        self._detached = False

    def _handlers(self) -> list[object]:
        if self._detached:
            return [self]
        return [self, self.inspector, self._recovery]

    def _global_variables(self) -> Mapping[str, object]:
        return leaves.user_variables(self._shell)

    # Becoming a rank

    def _place_in_job(self, runtime: str) -> tuple[int, int] | None:
        if runtime == "mpi":
            mpi = self._tracer.load_mpi(cancellable=True)
            mpi.hook()
            return mpi.world()
        return bootstrap.place_in_jax_job()

    def _adapt(self, request: engine.BecomeRank, pipes: Pipes) -> None:
        self.joined = True
        patches = self._tracer.patches
        Streams(patches, pipes, self._shell, request.display_marker)
        ipython.show_help_and_errors(patches, self._shell)
        ipython.keep_no_old_values(patches, self._shell)
        patches.on_import("jax", bootstrap.hide_the_engine)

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
        match order:
            case agent.BreakConnections():
                self._recovery.break_connections()
            case agent.Detach():
                self.detach()
            case _:
                super()._obey(order)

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
            del self._tracer, self.inspector, self._recovery, self._breakpoints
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

        return RankTests(self._agent.channel.send, self.variables.watch)

    def _keep_failure(self, error: BaseException | None) -> None:
        """Keep the frames in which a cell failed, for the verdict, for looking and for a post-mortem."""
        if error and error.__traceback__:
            self._failure = error.__traceback__
            self.inspector.failing = cells.failing_variables(self._failure)
            self._stopped_at = cells.failing_frames(self._failure)
        if self._tracer.nans and self._tracer.nans.operands:
            self.inspector.failing["nan_inputs"] = self._tracer.nans.operands
        self.variables.keep_failure(error)

    def _forget_failure(self) -> None:
        self._failure = None
        self._stopped_at = ()
        self.inspector.failing = {}
        self.variables.forget()

    def _after_cell(self, *, compare: bool) -> engine.CellResult:
        return msgspec.structs.replace(self._result(compare=compare), stopped_at=self._stopped_at)

    @answers(engine.RunMagics)
    def run_magics(self, request: engine.RunMagics) -> None:
        ipython.run_line_magics(self._shell, request.lines)

    @answers(engine.SetSurroundings)
    def set_surroundings(self, request: engine.SetSurroundings) -> None:
        os.environ.update(request.variables)
        if request.folder:
            os.chdir(request.folder)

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

    @answers(engine.RebuildBackend)
    def rebuild_backend(self, request: engine.RebuildBackend) -> engine.Moved:
        self._recovery.replace_backend(request.salt)
        self._forget_failure()
        move = Move()
        move.variables(self._shell.user_ns, list(self._global_variables()))
        self._tracer.clear_caches()
        self._replicas.follow(self._global_variables())
        return engine.Moved(move.kept, move.lost)
