"""A rank of `allranks run`: a plain Python process, which runs one script and ends as it would under `python`."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from time import time_ns
from typing import Any

import msgspec

from allranks.protocol import engine
from allranks.protocol.channel import CLOSED
from allranks.rank.descriptors import high_descriptors, is_same_file
from allranks.rank.probes.delays import hooks as delay_hooks
from allranks.rank.probes.delays.moments import Delayer
from allranks.rank.probes.execution import execute, is_refusal
from allranks.rank.probes.jax.private import distributed
from allranks.rank.probes.mpi import mpi_library
from allranks.rank.probes.tracer import Tracer
from allranks.rank.run import file_uses
from allranks.rank.run.late_mpi import LateMpi, NeedsMpi, notice_lone_mpi
from allranks.rank.script.backend_start import BackendStart
from allranks.rank.script.children import Children
from allranks.rank.script.ending import ScriptEnding
from allranks.rank.script.program import prepare, raise_as_python_would
from allranks.rank.supervised.hash_seed import RANK_VARIABLE
from allranks.rank.supervised.interrupts import interruptible
from allranks.rank.supervised.late_start import LateStart
from allranks.rank.supervised.link import RequestLink
from allranks.rank.supervised.pipes import Pipes, take_over_standard_streams
from allranks.rank.supervised.rank import SupervisedRank
from allranks.verbose import tolerate


def main() -> None:
    """Connect to the command, become a rank, and run the script that it sends."""
    with high_descriptors():
        link = RequestLink()
        rank = RunRank(link)
        request = link.serve(rank.answer)
    os.environ.pop(RANK_VARIABLE, None)
    if isinstance(request, engine.RunScript):
        rank.run(request)


class RunRank(SupervisedRank):
    """Answers requests before its script, and again after the script's last exit hook."""

    _hides_its_agent = True  # the script may wait for all its children, or kill them

    def __init__(self, link: RequestLink) -> None:
        super().__init__()
        self._link = link
        self._pid = os.getpid()
        self._ending = _SupervisedEnding(self._tracer, self._conclude)
        self._delays: Delayer | None = None
        self._compares = False
        self._refusal: engine.RequestFailed | None = None  # why the script cannot run on these ranks
        self._shut_down_jax: Callable[[], None] | None = None

    # Becoming a rank

    def _place_in_job(self, runtime: str) -> None:
        if runtime == "mpi":
            mpi_library.load_library()  # so that a missing MPI is no error of the script's

    def _adapt(self, request: engine.BecomeRank, pipes: Pipes) -> None:
        self._stderr = sys.stderr, os.fstat(2)
        take_over_standard_streams()
        os.register_at_fork(after_in_child=self._after_fork)

    def _start_runtime(self, request: engine.BecomeRank) -> str:
        self._join = request
        LateStart(self._tracer, request).install()
        if request.runtime == "mpi":
            LateMpi(self._tracer, request, self._refuse).install()
        self._tracer.patches.on_import("jax", self._keep_jax_alive)
        return "not started"

    def _keep_jax_alive(self) -> None:
        """Put off JAX's shutdown. The verdict may need the arrays, and its barrier would wait for stuck ranks."""
        self._shut_down_jax = distributed.take_exit_hook()

    # The script

    def run(self, request: engine.RunScript) -> None:
        """Run the script. This returns, or raises, into Python's own exit."""
        tracer, script = self._tracer, request.script
        if self._join.runtime == "jax" and self._join.size > 1:
            notice_lone_mpi(tracer, self._refuse, may_stop=not script.runtime_was_given)
        BackendStart(tracer).install()
        Children(tracer).install()
        self._ending.install()
        if request.seed is not None:
            self._delays = delay_hooks.install(tracer, request.seed, self._join.runtime)
        tracer.set_deep(request.checks.deep)
        tracer.recorder.source(script.file)
        tracer.begin(msgspec.structs.replace(request.begin, time=time_ns()), request.checks)
        if script.files:
            file_uses.install(script.files)
        error: BaseException | None = KeyboardInterrupt()
        with contextlib.suppress(KeyboardInterrupt), interruptible(), self._breakpoints.enabled():
            if self._delays and self._join.runtime == "jax":
                delay_hooks.start_late(self._delays)
            error = execute(lambda: prepare(script.argv, is_module=script.is_module)())
        if os.getpid() == self._pid:
            self._returned(error, request)
        if error:
            raise_as_python_would(error)

    def _refuse(self, reason: str) -> None:
        """End the script. The reason is kept, since a bare `except` or a thread's end may swallow the exception."""
        if os.getpid() == self._pid:  # a forked worker is no rank
            self._refusal = engine.RequestFailed(reason)
            raise NeedsMpi(reason)

    def _returned(self, error: BaseException | None, request: engine.RunScript) -> None:
        self._compares = _is_success(error) and request.checks.values
        if error:
            self.variables.keep_failure(error)
            # Tracebacks may outlive the exit. Python clears a module that is still alive, which flushes its files.
            self._failed_main = sys.modules["__main__"]
            if self._verdict_replaces_traceback() or _is_our_stop(error):
                sys.excepthook = lambda *_: None
        _silence_our_stops()
        self._ending.script_returned(error)

    def _verdict_replaces_traceback(self) -> bool:
        """Whether the traceback would go only to us. The verdict shows one for all ranks."""
        stream, pipe = self._stderr
        if sys.excepthook is not sys.__excepthook__ or sys.stderr is not stream:
            return False
        return is_same_file(2, pipe)

    def _conclude(self, has_ended: bool) -> None:
        """Send the result, and answer requests until the process may end. This is the last exit hook."""
        result = self._result(compare=self._compares and has_ended)
        if self._delays:
            result = msgspec.structs.replace(result, delays=tuple(self._delays.made))
        with tolerate("send the script's result", *CLOSED):
            self._link.reply(self._refusal or result)
        request = self._link.serve(self.answer)
        self.variables.forget()  # or the script's open files would never be flushed
        if self._tracer.mpi:
            self._tracer.mpi.stop_tracing()
        ends_together = isinstance(request, engine.EndProcess) and request.together
        if not ends_together:
            _skip_last_barriers()
        elif self._shut_down_jax:
            self._shut_down_jax()


class _SupervisedEnding(ScriptEnding):
    """Interrupts threads and exit hooks only if the supervisor insists. They may be saving the script's work."""

    def __init__(self, tracer: Tracer, conclude: Callable[[bool], None]) -> None:
        super().__init__(tracer)
        self._conclude = conclude
        self._interrupts = contextlib.ExitStack()

    def script_returned(self, error: BaseException | None) -> None:
        super().script_returned(error)
        self._interrupts.enter_context(interruptible(only_by_insisting=True))

    def _after_exit_hooks(self) -> None:
        if not self._step:  # the script never began
            return
        with contextlib.suppress(KeyboardInterrupt):
            self._interrupts.close()
        with contextlib.suppress(KeyboardInterrupt), interruptible():
            self._reach("")
            self._calls_are_over.set()
            self._ended.wait()
        self._conclude(self._ended.is_set())


def _is_success(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return not error.code
    return error is None


def _is_our_stop(error: BaseException | None) -> bool:
    if error is None:
        return False
    return is_refusal(error) or isinstance(error, KeyboardInterrupt | NeedsMpi)


def _silence_our_stops() -> None:
    """Keep Python from printing a traceback for each thread or exit hook that the supervisor stops."""
    users_hook = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if not _is_our_stop(unraisable.exc_value):
            users_hook(unraisable)

    sys.unraisablehook = hook


def _skip_last_barriers() -> None:
    """Leave out JAX's and MPI's last barriers, to which some rank will never come. Destructors still run."""
    if "jax" in sys.modules:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(distributed.client()))  # its destructor waits for all ranks
    ctypes.pythonapi.Py_AtExit(ctypes.CDLL(None)._exit)  # ahead of mpi4py's MPI_Finalize
