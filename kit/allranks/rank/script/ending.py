"""Record a process's way out: its threads, exit hooks and last barriers, and the calls that end it on the spot."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import logging
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from time import time_ns
from typing import Any

from allranks.rank.probes import frames
from allranks.rank.probes.execution import outcome
from allranks.rank.probes.jax.private import distributed
from allranks.rank.probes.tracer import Tracer
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.cells import End, Return
from allranks.trace.entries.process import HOOKS, JAX_SHUTDOWN, MPI_FINALIZE, THREADS, Death, Exit, Stop

_LAUNCHES_SECONDS = 0.5
# Our own imports register these ahead of our last hook, but their work is the program's, such as joining its children.
_STANDARD_HOOKS = (
    logging.shutdown,
    weakref.finalize._exitfunc,  # type: ignore[attr-defined]
    multiprocessing.util._exit_function,  # type: ignore[attr-defined]
)


class _AfterAllHooks:
    """An exit hook that acts only when Python lets go of it, which is after the hooks that are older."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        self._action()


class ScriptEnding:
    """Writes to the trace how far the process has come.

    Python ends in this order: the script, its threads, exit hooks (JAX's barrier among them), MPI_Finalize.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._recorder = tracer, tracer.recorder
        self._pid = os.getpid()
        self._step = ""
        self._calls_are_over = threading.Event()
        self._ended = threading.Event()
        self._awaits_end = False

    def install(self, *, program_runs: bool = False) -> None:
        """Follow the exit from now on. If the `program_runs` already, it may have exit hooks of its own."""
        patches = self._tracer.patches
        if program_runs:
            atexit.register(_AfterAllHooks(self._last_exit_hook))
        else:
            atexit.register(self._last_exit_hook)  # the first to be registered is the last to run
            for hook in _STANDARD_HOOKS:
                atexit.unregister(hook)
                atexit.register(hook)
        patches.on_import("jax", lambda: self._recorder.attempt("JAX", self._hook_jax))
        patches.on_import("mpi4py.MPI", lambda: self._recorder.attempt("mpi4py", self._hook_mpi))
        self._tracer.on_mpi_end = self._on_mpi_end
        self._announce(os, "_exit", self._before_os_exit)
        for name in ("execv", "execve"):  # all of os.exec* call these
            self._announce(os, name, self._before_exec)

    def script_returned(self, error: BaseException | None) -> None:
        """Note that the script's own code is over, with the error that it raised, if any."""
        if not self._is_rank():
            return
        self._tracer.returned(error)
        self._reach(THREADS)
        atexit.register(self._reach, HOOKS)
        self.await_end()

    def await_end(self) -> None:
        """Start the thread that will end the cell, unless it runs. Python 3.12 may start none once it shuts down."""
        if self._awaits_end:
            return
        # Plain Python would not wait for a launch that hangs, and an exit hook may join every thread that it can see.
        with contextlib.suppress(RuntimeError):  # the process may have no more threads
            _thread.start_new_thread(self._end_when_idle, ())
            self._awaits_end = True

    def _is_rank(self) -> bool:
        return os.getpid() == self._pid

    def _reach(self, step: str) -> None:
        self._step = step
        self._recorder.note(Exit(time_ns(), step))

    def _end_when_idle(self) -> None:
        self._calls_are_over.wait()
        self._tracer.end()
        self._ended.set()

    def _no_more_calls(self) -> None:
        """End the cell if the script has returned, and give its last launches a moment."""
        if not self._step or not self._is_rank():
            return
        if not self._calls_are_over.is_set():
            self._calls_are_over.set()
            self._ended.wait(_LAUNCHES_SECONDS)

    def _last_exit_hook(self) -> None:
        if self._is_rank():
            self._after_exit_hooks()

    # What `run` and `record` do differently

    def _after_exit_hooks(self) -> None:
        raise NotImplementedError

    def _flush(self) -> None:
        """The process is about to end on the spot."""

    def _before_jax_shutdown(self) -> None:
        """The process is about to enter JAX's last barrier, after which it cannot reach its peers."""

    def _before_mpi_finalize(self) -> None:
        """The process is about to wait for its peers where it can take no orders."""

    @property
    def _shutdown_seconds(self) -> float | None:
        """The time limit of JAX's last barrier."""
        return None

    # The last barriers

    @contextlib.contextmanager
    def _inside(self, step: str, limit: float | None = None) -> Iterator[None]:
        self._enter(step, limit)
        yield
        self._reach(self._step)

    def _enter(self, step: str, limit: float | None = None) -> None:
        if step == MPI_FINALIZE:
            self._before_mpi_finalize()
        self._recorder.note(Exit(time_ns(), step, frames.current(), limit))
        self._no_more_calls()

    def _on_mpi_end(self, is_inside: int) -> None:
        if is_inside:
            self._enter(MPI_FINALIZE)
        else:
            self._reach(self._step)

    def _hook_jax(self) -> None:
        def shutdown(state: Any) -> None:
            if not state.client:  # there is no barrier
                original(state)
                return
            with self._inside(JAX_SHUTDOWN, self._shutdown_seconds):
                self._before_jax_shutdown()
                original(state)

        original = self._tracer.patches.wrap(distributed.distributed_state_class(), "shutdown", shutdown)

    def _hook_mpi(self) -> None:
        from allranks.rank.probes.mpi import mpi_private

        def finalize() -> None:
            with self._inside(MPI_FINALIZE):
                original()

        def announced(abort: Callable[..., object]) -> Callable[..., object]:
            def call(comm: object, errorcode: int = 0) -> object:
                self._before_abort(errorcode)
                return abort(comm, errorcode)

            return call

        mpi, patches = sys.modules["mpi4py.MPI"], self._tracer.patches
        original = patches.wrap(mpi, "Finalize", finalize)
        mpi_private.replace_method(patches, mpi.Comm, "Abort", announced)
        if self._tracer.mpi:  # exit hooks that are older than the import make MPI calls too
            atexit.unregister(self._tracer.mpi.stop_tracing)

    # Calls that do not return

    def _announce(self, owner: object, name: str, before: Callable[..., None]) -> None:
        def call(*args: Any, **kwargs: Any) -> object:
            if self._is_rank():
                before(*args, **kwargs)
            return original(*args, **kwargs)

        original = self._tracer.patches.wrap(owner, name, call)

    def _before_os_exit(self, status: int) -> None:
        if status == 0:
            self._recorder.note(Return(1, time_ns(), exit_at=innermost_of_user(frames.current())))
            self._recorder.note(End(1, time_ns()))
            self._flush()
        else:
            self._before_death(f"exited with status {status}")

    def _before_abort(self, code: int) -> None:
        if self._is_rank():
            self._before_death(f"called MPI_Abort with code {code}")

    def _before_death(self, how: str) -> None:
        """Note that the program ends itself. If it is handling an exception, it does so because of that."""
        if error := sys.exception():
            self._recorder.note(outcome(1, error))
        self._recorder.note(Death(time_ns(), how, frames.current(), by_call=True))
        self._flush()

    def _before_exec(self, path: Any, *_: object, **__: object) -> None:
        if isinstance(path, int):
            return
        if not (os.path.isfile(path) and os.access(path, os.X_OK)):  # os.execvp tries each folder of PATH
            return
        self._recorder.note(Stop(time_ns(), f"the process replaced itself with {os.fsdecode(path)}"))
        self._flush()
