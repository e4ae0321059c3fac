"""Record how a process joins its job, and learn from the job's runtime which rank of which run it is.

Some ranks may not be recorded, so nothing here needs another rank's answer. With JAX, the run's name lies in the job's
key-value store. With MPI, the agents find each other through `placement`.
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

from allranks.rank.probes import frames
from allranks.rank.probes.jax.private import distributed
from allranks.rank.probes.tracer import Tracer
from allranks.rank.record.launcher import launcher_of, new_run_name
from allranks.rank.record.start_point import may_have_communicated, start_point
from allranks.rank.script.mpi_libraries import MpiLibraries
from allranks.trace.entries.cells import Problem
from allranks.trace.entries.startup import JAX_INIT, MPI_INIT, UNKNOWN_POINT, Join, Launcher
from allranks.verbose import tolerate

_RUN_KEY = "allranks/run"
_RUN_KEY_MILLISECONDS = 10_000
_RANK_0_MILLISECONDS = 2_000
_UNSEEN = {
    JAX_INIT: "The recording began after JAX had compiled programs. What the ranks did before that is not checked.",
    MPI_INIT: "The recording began after MPI had started. Earlier calls and their communicators are not checked.",
}


class Startup:
    """Hooks `jax.distributed.initialize` and `MPI_Init`.

    Args:
        tracer: This process's.
        launcher: What the launcher's variables say, if there is one.
        launch: The id that processes share if they were started together.
        before_joining: Called as either call begins.
        on_peers: Called once the process knows that it is one of several ranks.
    """

    def __init__(
        self,
        tracer: Tracer,
        launcher: Launcher | None,
        launch: str,
        *,
        before_joining: Callable[[], None],
        on_peers: Callable[[], None],
    ) -> None:
        self._tracer, self._recorder = tracer, tracer.recorder
        self._launcher, self._launch = launcher, launch
        self._before_joining, self._on_peers = before_joining, on_peers
        self._pid = os.getpid()
        self._joins: dict[str, Join] = {}  # by call, since JAX may start MPI inside its own
        self._libraries = MpiLibraries(tracer, self._on_library_start, cancellable=False)
        self.shutdown_seconds: float | None = None

    def catch_up(self) -> None:
        """Learn of a JAX job that the process has joined already. The probes need its rank as they are installed."""
        if "jax" in sys.modules:
            self._recorder.attempt("JAX", self._catch_up_with_jax)

    def install(self) -> None:
        patches = self._tracer.patches
        if "mpi4py.MPI" in sys.modules:
            self._catch_up_with_mpi()
        self._libraries.install()
        patches.on_import("jax", lambda: self._recorder.attempt("JAX", self._hook_jax))
        patches.on_import(
            "mpi4py.MPI",
            self._after_importing_mpi,
            before=self._before_importing_mpi,
            failed=lambda: self._update(MPI_INIT, state="failed"),  # a program may go on without MPI
        )

    def _enter(self, call: str, **arguments: Any) -> None:
        self._before_joining()
        self._joins[call] = Join(time_ns(), call, frames.current(), socket.gethostname())
        self._update(call, **arguments)

    def _enter_late(self, call: str, **arguments: Any) -> None:
        """Note a call that the process had made before it was recorded."""
        point = UNKNOWN_POINT
        with tolerate("find where the recording begins", Exception):
            point = start_point()
        lacks_calls = may_have_communicated()
        self._enter(call, start_point=point, may_lack_calls=lacks_calls, **arguments)
        if lacks_calls:
            self._recorder.note(Problem(_UNSEEN[call]))

    def _update(self, call: str, **fields: Any) -> None:
        if call in self._joins:  # MPI may have started before the recording did
            join = replace(self._joins[call], **fields)
            join = self._joins[call] = replace(join, launcher=launcher_of(join, self._launcher))
            self._recorder.note(join)

    @contextlib.contextmanager
    def _calling(self, call: str, **arguments: Any) -> Iterator[None]:
        self._enter(call, **arguments)
        try:
            yield
        except BaseException:
            self._update(call, state="failed")
            raise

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
            self._update(JAX_INIT, state="done")

        def connecting(coordinator: str, rank: int, size: int) -> None:
            self._update(JAX_INIT, coordinator=coordinator, rank=rank, size=size)

        original = self._tracer.patches.wrap(distributed.distributed_state_class(), "initialize", initialize)
        distributed.before_connecting(self._tracer.patches, connecting)

    def _catch_up_with_jax(self) -> None:
        if process := distributed.process():
            rank, size = process
            self._enter_late(JAX_INIT, coordinator=distributed.coordinator(), rank=rank, size=size, state="done")
            self._identify_through_jax(awaits_rank_0=False)  # which may begin to record much later

    def _identify_through_jax(self, *, awaits_rank_0: bool = True) -> None:
        """Read the run's name and size from the key-value store, or else put them there.

        Rank 0 goes first, since its size is the one which the coordinator goes by. But it may not be recorded.
        """
        rank, size = distributed.process() or (0, 1)
        told = None
        if rank != 0 and awaits_rank_0:
            told = _read_run(_RANK_0_MILLISECONDS)
        if told is None:
            with tolerate("name the run", RuntimeError):  # another rank has done so meanwhile
                distributed.client().key_value_set(_RUN_KEY, f"{new_run_name()}-{self._launch} {size}")
            told = _read_run(_RUN_KEY_MILLISECONDS)
        if told:
            run, run_size = told.split()
            self._recorder.identify(rank, int(run_size), run)
        if size > 1:
            self._on_peers()

    # MPI

    def _before_importing_mpi(self) -> None:
        """Load the shim. The import then calls MPI_Init, unless the program has asked to do that itself."""
        if os.getpid() == self._pid:
            self._recorder.attempt("mpi4py", self._libraries.load_for_mpi4py)
        self._enter(MPI_INIT)

    def _catch_up_with_mpi(self) -> None:
        import psutil

        if sys.modules["mpi4py.MPI"].Is_initialized():
            # A run that is older than this time is taken for another job's. But peers may have begun ours long ago.
            self._enter_late(MPI_INIT, time=int(psutil.Process().create_time() * 1e9))
        self._recorder.attempt("mpi4py", self._libraries.take_in_mpi4py)

    def _on_library_start(self, rank: int, size: int) -> None:
        if size:
            self._identify_through_mpi(rank, size)
        elif MPI_INIT not in self._joins or self._joins[MPI_INIT].state != "entered":
            self._enter(MPI_INIT)

    def _after_importing_mpi(self) -> None:
        mpi = sys.modules["mpi4py.MPI"]
        if self._tracer.mpi:
            self._recorder.attempt("mpi4py", self._tracer.mpi.hook)
        if mpi.Is_initialized() and not mpi.Is_finalized():
            self._identify_through_mpi(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size)
        else:
            self._update(MPI_INIT, state="done")
        for name in ("Init", "Init_thread"):
            self._hook_init(mpi, name)

    def _hook_init(self, mpi: Any, name: str) -> None:
        def init(*args: object, **kwargs: object) -> object:
            with self._calling(MPI_INIT):
                result = original(*args, **kwargs)
            self._identify_through_mpi(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size)
            return result

        original = self._tracer.patches.wrap(mpi, name, init)

    def _identify_through_mpi(self, rank: int, size: int) -> None:
        """Note the rank, but name no run. A message could reach a rank that is not recorded, as its program's data."""
        probe = self._tracer.mpi
        if size > 1:
            self._recorder.identify(rank, size)
            self._on_peers()
        is_traced = probe is not None and probe.is_tracing
        self._update(MPI_INIT, rank=rank, size=size, state="done", untraced=not is_traced)


def _read_run(milliseconds: int) -> str | None:
    with tolerate("read the name of the run", RuntimeError):
        return str(distributed.client().blocking_key_value_get(_RUN_KEY, milliseconds))
    return None


def _number(argument: object) -> int | None:
    """Return an argument if it is an integer. JAX itself says what is wrong with anything else."""
    if isinstance(argument, int):
        return int(argument)
    return None
