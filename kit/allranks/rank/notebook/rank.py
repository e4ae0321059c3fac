"""An ipyparallel engine as a rank: it runs a notebook's cells, and can be recovered or left running."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Mapping
from types import TracebackType

import msgspec
from IPython import get_ipython

from allranks.arrays import leaves
from allranks.protocol import agent, engine
from allranks.protocol.engine import EngineRequest, Reply
from allranks.rank.descriptors import close_all
from allranks.rank.notebook import cells, ipython
from allranks.rank.notebook.inspector import Inspector
from allranks.rank.notebook.moving import Move
from allranks.rank.notebook.streams import Streams
from allranks.rank.supervised import bootstrap
from allranks.rank.supervised.cell_rank import CellRank
from allranks.rank.supervised.interrupts import interruptible
from allranks.rank.supervised.pipes import Pipes, flush_output
from allranks.rank.supervised.requests import answers
from allranks.trace.entries.base import Frame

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


class NotebookRank(CellRank):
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
        self._detaching = threading.Lock()
        self._detached = False

    def _handlers(self) -> list[object]:
        if self._detached:
            return [self]
        return [*super()._handlers(), self.inspector]

    def _global_variables(self) -> Mapping[str, object]:
        return leaves.user_variables(self._shell)

    # Becoming a rank

    def _adapt(self, request: engine.BecomeRank, pipes: Pipes) -> None:
        self.joined = True
        patches = self._tracer.patches
        Streams(patches, pipes, self._shell, request.display_marker)
        ipython.show_help_and_errors(patches, self._shell)
        ipython.keep_no_old_values(patches, self._shell)
        patches.on_import("jax", bootstrap.hide_the_engine)

    def _obey(self, order: agent.RankOrder) -> None:
        if isinstance(order, agent.Detach):
            self.detach()
        else:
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

    def _run_code(self, request: engine.RunCell) -> BaseException | None:
        if not request.begin.is_script:
            self.inspector.baseline.take(request.source)
        return cells.run(self._shell, request, self._tracer.clear_caches)

    def _keep_failure(self, error: BaseException | None) -> None:
        """Keep the frames in which a cell failed, for the verdict, for looking and for a post-mortem."""
        if error and error.__traceback__:
            self._failure = error.__traceback__
            self.inspector.failing = cells.failing_variables(self._failure)
            self._stopped_at = cells.failing_frames(self._failure)
        if self._tracer.nans and self._tracer.nans.operands:
            self.inspector.failing["nan_inputs"] = self._tracer.nans.operands
        super()._keep_failure(error)

    def _forget_failure(self) -> None:
        self._failure = None
        self._stopped_at = ()
        self.inspector.failing = {}
        super()._forget_failure()

    def _result(self, *, compare: bool) -> engine.CellResult:
        return msgspec.structs.replace(super()._result(compare=compare), stopped_at=self._stopped_at)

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
