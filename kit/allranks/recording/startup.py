"""Record how a process joins its job, and learn from the job's runtime which rank of which run it is.

Rank 0 names the run and tells the others, so two jobs can never share a name.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import socket
import sys
from collections.abc import Callable, Iterator
from time import time_ns
from typing import Any

from msgspec.structs import replace

from allranks.log import tolerate
from allranks.probes import frames
from allranks.probes.jax.private import distributed
from allranks.probes.tracer import Tracer
from allranks.recording.launcher import new_run_name
from allranks.trace.entries import JAX_INIT, MPI_INIT, Join, Launcher

_RUN_KEY = "allranks/run"
_RUN_KEY_MILLISECONDS = 10_000


class Startup:
    """Hooks `jax.distributed.initialize` and `MPI_Init`. Calls `on_join` before either."""

    def __init__(self, tracer: Tracer, launcher: Launcher | None, launch: str, on_join: Callable[[], None]) -> None:
        self._tracer, self._recorder = tracer, tracer.recorder
        self._launcher, self._launch, self._on_join = launcher, launch, on_join
        self._pid = os.getpid()
        self._join = Join(0, "")
        self.shutdown_seconds: float | None = None

    def install(self) -> None:
        patches = self._tracer.patches
        patches.on_import("jax", lambda: self._recorder.attempt("JAX", self._hook_jax))
        patches.on_import("mpi4py.MPI", self._after_importing_mpi, before=self._before_importing_mpi)

    def _enter(self, call: str, **arguments: Any) -> None:
        self._on_join()
        self._join = Join(time_ns(), call, frames.current(), socket.gethostname(), self._launcher)
        self._update(**arguments)

    def _update(self, **fields: Any) -> None:
        self._join = replace(self._join, **fields)
        self._recorder.note(self._join)

    @contextlib.contextmanager
    def _calling(self, call: str, **arguments: Any) -> Iterator[None]:
        self._enter(call, **arguments)
        try:
            yield
        except BaseException:
            self._update(state="failed")
            raise

    def _new_run(self) -> str:
        return f"{new_run_name()}-{self._launch}"

    # JAX

    def _hook_jax(self) -> None:
        def initialize(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(original).bind(*args, **kwargs)
            given.apply_defaults()
            self.shutdown_seconds = _number(given.arguments.get("shutdown_timeout_seconds"))
            with self._calling(
                JAX_INIT,
                coordinator=str(given.arguments["coordinator_address"] or ""),
                rank=_number(given.arguments["process_id"]),
                size=_number(given.arguments["num_processes"]),
                limit=_number(given.arguments["initialization_timeout"]),
            ):
                original(*args, **kwargs)
            self._identify_through_jax()
            self._update(state="done")

        def connecting(coordinator: str, rank: int, size: int) -> None:
            self._update(coordinator=coordinator, rank=rank, size=size)

        original = self._tracer.patches.wrap(distributed.distributed_state_class(), "initialize", initialize)
        distributed.before_connecting(self._tracer.patches, connecting)

    def _identify_through_jax(self) -> None:
        """The size is rank 0's too, since that is the one which the coordinator goes by."""
        client = distributed.client()
        rank, size = distributed.process() or (0, 1)
        with tolerate("agree on the name of the run", RuntimeError):
            if rank == 0:
                client.key_value_set(_RUN_KEY, f"{self._new_run()} {size}")
            run, run_size = client.blocking_key_value_get(_RUN_KEY, _RUN_KEY_MILLISECONDS).split()
            self._recorder.identify(rank, int(run_size), run)

    # MPI

    def _before_importing_mpi(self) -> None:
        """The import calls MPI_Init, unless the program has asked to do that itself."""
        if os.getpid() == self._pid:
            self._recorder.attempt("mpi4py", self._load_shim)
        self._enter(MPI_INIT)

    def _load_shim(self) -> None:
        self._tracer.load_mpi(cancellable=False)

    def _after_importing_mpi(self) -> None:
        mpi = sys.modules["mpi4py.MPI"]
        if self._tracer.mpi:
            self._recorder.attempt("mpi4py", self._tracer.mpi.hook)
        if mpi.Is_initialized():
            self._identify_through_mpi()
        else:
            self._update(state="done")
        for name in ("Init", "Init_thread"):
            self._hook_init(mpi, name)

    def _hook_init(self, mpi: object, name: str) -> None:
        def init(*args: object, **kwargs: object) -> object:
            with self._calling(MPI_INIT):
                result = original(*args, **kwargs)
            self._identify_through_mpi()
            return result

        original = self._tracer.patches.wrap(mpi, name, init)

    def _identify_through_mpi(self) -> None:
        mpi, probe = sys.modules["mpi4py.MPI"], self._tracer.mpi
        world = mpi.COMM_WORLD
        if world.size > 1:
            name = bytearray(self._new_run().encode())
            all_trace = bytearray([bool(probe and probe.is_tracing)])
            # Every rank must take part, even one whose shim failed to load.
            with probe.unseen() if probe else contextlib.nullcontext():
                world.Bcast(name)
                world.Allreduce(mpi.IN_PLACE, all_trace, mpi.MIN)
            self._recorder.identify(world.rank, world.size, name.decode())
            if probe and not all_trace[0]:  # a rank without the shim would seem to skip every call
                probe.stop_tracing()
        self._update(rank=world.rank, size=world.size, state="done")


def _number(argument: object) -> int | None:
    """JAX itself says what is wrong with anything else."""
    return int(argument) if isinstance(argument, int) else None
