"""Run the user's script in this process, unchanged, under the probes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import runpy
import secrets
import sys
import threading
import time
import types
from collections.abc import Callable
from pathlib import Path

from allranks.agent.spawn import AgentProcess
from allranks.channel import CLOSED
from allranks.errors import AllranksError
from allranks.log import tolerate
from allranks.probes import frames
from allranks.probes.execution import execute, outcome, users_part
from allranks.probes.jax import jax_private
from allranks.probes.tracer import Tracer
from allranks.protocol.rank import Flush, Flushed, StartRecording
from allranks.trace.entries import Begin

_RUN_KEY = "allranks/run"
_FLUSH_SECONDS = 10


def record(argv: list[str], *, is_module: bool, out: Path, timeout: float, abort: bool, deep: bool) -> int:
    program = _module(argv) if is_module else _script(argv)
    tracer = Tracer()
    agent = AgentProcess("allranks.recording.agent", tracer.recorder.fds)
    agent.channel.send(StartRecording(str(out.absolute()), timeout, abort, _new_run()))
    tracer.install()
    _identify_through_jax(tracer)
    _identify_through_mpi(tracer)
    tracer.set_deep(deep)
    pid = os.getpid()

    def flush() -> None:
        """A scheduler kills the agent as soon as its rank has gone."""
        with contextlib.closing(agent.channel), tolerate("have the agent write the trace", *CLOSED):
            if os.getpid() == pid:  # and not a fork of the rank
                agent.channel.send(Flush())
                if agent.channel.has_data(_FLUSH_SECONDS):
                    agent.channel.receive(Flushed)

    atexit.register(flush)
    tracer.begin(Begin(1, time.time_ns(), os.path.basename(argv[0]), timeout=timeout))
    error = execute(program)
    tracer.returned(outcome(1, error))
    if os.getpid() == pid:
        _end_when_idle(tracer)
    if isinstance(error, SystemExit | KeyboardInterrupt):
        raise error
    if error:
        error = error.with_traceback(users_part(error.__traceback__))
        sys.excepthook(type(error), error, error.__traceback__)
    return 1 if error else 0


def _end_when_idle(tracer: Tracer) -> None:
    """Plain Python would not wait for a launch that hangs, so the waiting is left to a daemon thread."""

    def end() -> None:
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.main_thread():
                thread.join()
        tracer.end()

    finisher = threading.Thread(target=end, name="allranks end", daemon=True)
    finisher.start()
    atexit.register(finisher.join, 0.5)


def _script(argv: list[str]) -> Callable[[], object]:
    path = os.path.abspath(argv[0])
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise AllranksError(
            f"Cannot read {argv[0]}: {error.strerror}. Give a Python script, or -m and a module."
        ) from None
    sys.argv, sys.path[0] = argv, os.path.dirname(os.path.realpath(path))
    main = types.ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=importlib.machinery.SourceFileLoader("__main__", path))

    def run() -> None:
        sys.modules["__main__"] = main
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))

    return run


def _module(argv: list[str]) -> Callable[[], object]:
    sys.argv, sys.path[0] = list(argv), os.getcwd()
    package = importlib.util.find_spec(argv[0].partition(".")[0]) if argv[0][:1].isidentifier() else None
    if package is None:
        raise AllranksError(f"There is no module named {argv[0]}. Check the name, and the current folder.")
    for place in package.submodule_search_locations or []:
        frames.claim(place + os.sep)
    if package.origin:
        frames.claim(package.origin)
    return lambda: runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


def _new_run() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


# Rank 0 names the run and tells the others through the job's own runtime, so two jobs can never share a name.


def _identify_through_jax(tracer: Tracer) -> None:
    def identify() -> None:
        recorder, client = tracer.recorder, jax_private.client()
        rank, size = jax_private.process() or (0, 1)
        with tolerate("agree on the name of the run", RuntimeError):
            if rank == 0:
                client.key_value_set(_RUN_KEY, _new_run())
            recorder.identify(rank, size, client.blocking_key_value_get(_RUN_KEY, 10_000))

    def hook() -> None:
        jax_private.after_initialize(tracer.patches, identify)

    tracer.patches.on_import("jax", lambda: tracer.recorder.attempt("JAX", hook))


def _identify_through_mpi(tracer: Tracer) -> None:
    def load() -> None:
        tracer.load_mpi(cancellable=False)

    def identify() -> None:
        world = sys.modules["mpi4py.MPI"].COMM_WORLD
        if world.size > 1:
            name = bytearray(_new_run().encode())
            # Every rank must take part, even one whose shim failed to load.
            with tracer.mpi.unseen() if tracer.mpi else contextlib.nullcontext():
                world.Bcast(name)
            tracer.recorder.identify(world.rank, world.size, name.decode())

    def hook() -> None:
        mpi = sys.modules["mpi4py.MPI"]
        if tracer.mpi:
            tracer.recorder.attempt("mpi4py", tracer.mpi.hook)
        if mpi.Is_initialized():
            identify()
        for name in ("Init", "Init_thread"):
            setattr(mpi, name, _followed_by(getattr(mpi, name), identify))

    tracer.patches.on_import("mpi4py.MPI", hook, before=lambda: tracer.recorder.attempt("mpi4py", load))


def _followed_by(function: Callable[..., object], action: Callable[[], None]) -> Callable[..., object]:
    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        action()
        return result

    return call
