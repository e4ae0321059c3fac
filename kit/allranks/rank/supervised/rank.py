"""What every supervised rank does, whether it is a notebook's engine or the process of a script."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import socket
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from allranks.agent import keeper
from allranks.agent.spawn import AgentProcess
from allranks.errors import AllranksError
from allranks.guard.voter import Voter
from allranks.protocol import agent, engine
from allranks.protocol.channel import CLOSED, LOOPBACK, LogForwarder, free_port, route_to
from allranks.protocol.credentials import Recipient
from allranks.protocol.engine import EngineRequest
from allranks.protocol.rank import OrderDone, StartRelay
from allranks.rank.probes.jax.private import backends, distributed, versions
from allranks.rank.probes.shadowing import standard_library
from allranks.rank.probes.tracer import Tracer
from allranks.rank.supervised import bootstrap, gpus, interrupts
from allranks.rank.supervised.debugger import Breakpoints
from allranks.rank.supervised.hash_seed import launcher_rank
from allranks.rank.supervised.pipes import Pipes, flush_output
from allranks.rank.supervised.requests import answers, method_for
from allranks.trace import privacy
from allranks.trace.entries import Variables
from allranks.verbose import be_verbose, logger, tolerate

if TYPE_CHECKING:
    import numpy as np

    from allranks.arrays.replicas import ReplicaTracker
    from allranks.rank.variables.reader import Readings


class Rank:
    """Answers the requests of `allranks.protocol`, and the orders that come through the rank's agent.

    It imports neither NumPy nor JAX ahead of the user's code, which must be free to configure them.
    """

    _hides_its_agent = False

    def __init__(self) -> None:
        self._recipient = Recipient()
        self._tracer = Tracer()
        self._breakpoints = Breakpoints(self._tracer)

    def answer(self, request: EngineRequest[Any]) -> object:
        """Returns the reply, or a `RequestFailed`."""
        try:
            return self._dispatch(request)
        except AllranksError as error:
            return engine.RequestFailed(str(error))
        except Exception as error:
            logger.debug("could not answer %s", type(request).__name__, exc_info=True)
            return engine.RequestFailed(f"{type(error).__name__}: {error}")

    def _dispatch(self, request: EngineRequest[Any]) -> object:
        return method_for(request)(self, request)

    # What each kind of rank does in its own way

    def _place_in_job(self, runtime: str) -> tuple[int, int] | None:
        """The rank and size, if JAX or MPI sets them before the rank joins."""
        raise NotImplementedError

    def _adapt(self, request: engine.BecomeRank, pipes: Pipes) -> None:
        """Prepare the process for the user's code, before its agent starts."""
        raise NotImplementedError

    def _start_runtime(self, request: engine.BecomeRank) -> str:
        """Start JAX and MPI, now or when the user's code comes to them. Returns a description of the devices."""
        raise NotImplementedError

    def _variables(self) -> Mapping[str, object]:
        """The user's global variables."""
        raise NotImplementedError

    # Becoming a rank

    @answers(engine.DescribeEngine)
    def survey(self, request: engine.DescribeEngine) -> engine.EngineInfo:
        address = route_to(request.notebook_host)
        return engine.EngineInfo(
            host=socket.gethostname(),
            pid=os.getpid(),
            fixed=self._place_in_job(request.runtime),
            launcher_rank=launcher_rank(),
            gpus=gpus.visible(),
            address=address,
            free_port=free_port(address),
            public_key=self._recipient.public_key,
        )

    @answers(engine.BecomeRank)
    def join(self, request: engine.BecomeRank) -> str:
        tracer, patches = self._tracer, self._tracer.patches
        request = msgspec.structs.replace(request, key=self._recipient.unseal(request.key))
        if request.verbose:  # ssh and attached engines do not inherit the notebook's environment
            be_verbose()
        privacy.use_key(request.key)
        tracer.recorder.identify(request.rank, request.size)
        self._start_agent(request)
        if request.owned:
            if os.path.isdir(request.folder):
                os.chdir(request.folder)
            if request.notebook[0] == LOOPBACK:
                bootstrap.keep_nccl_on_loopback()
        patches.on_import("jax", lambda: bootstrap.bind_gloo(patches, request.notebook[0]))
        devices = self._start_runtime(request)
        tracer.recorder.voter = Voter(request.arbiter, request.key, request.rank)
        tracer.install()
        tracer.sites.on_user_function = lambda code: self.readings.watch(code)
        if tracer.launches and request.runtime == "jax":
            tracer.launches.connected_anew(request.size)
        return devices

    def _start_agent(self, request: engine.BecomeRank) -> None:
        recorder, patches = self._tracer.recorder, self._tracer.patches
        launchers_stderr = os.dup(2)
        pipes = Pipes(patches)
        self._adapt(request, pipes)
        keepers_socket = None
        passed = list(pipes.readers.values())
        if keeper.VARIABLE in os.environ:
            keepers_socket = int(os.environ.pop(keeper.VARIABLE))
            passed.append(keepers_socket)
        process = AgentProcess(
            "allranks.agent.to_cluster", recorder.fds, passed, launchers_stderr, detached=self._hides_its_agent
        )
        start = StartRelay(
            rank=request.rank,
            notebook=request.notebook,
            key=request.key,
            owned=request.owned,
            remote_profile_to_delete=_profile_folder(request.remote_profile_to_delete),
            stdout=pipes.readers["stdout"],
            stderr=pipes.readers["stderr"],
            keeper=keepers_socket,
        )
        process.channel.send(start)
        close_all([launchers_stderr, *passed])
        recorder.tables.holder = recorder.status.holder = process.pid
        patches.on_undo(process.stop_dumping_stacks)
        self._tell_agent = process.channel.send
        self._breakpoints.install(self._tell_agent)
        patches.set(logger, "handlers", [LogForwarder(process.channel, f"rank {request.rank}")])
        _thread.start_new_thread(self._read_orders, (process,))  # a program may join every thread that it can see

    def _read_orders(self, process: AgentProcess) -> None:
        """Runs in a thread of its own, since the main one may be stuck."""
        with contextlib.suppress(*CLOSED):
            while True:
                order = process.channel.receive(agent.RankOrder)
                with tolerate(f"carry out {type(order).__name__}", Exception):
                    self._obey(order)
                # If the agent has gone, its last order may still be waiting to be read.
                with contextlib.suppress(*CLOSED):
                    process.channel.send(OrderDone(order.id))
        with contextlib.suppress(OSError):  # the program has closed our descriptors
            process.wait()

    def _obey(self, order: agent.RankOrder) -> None:
        match order:
            case agent.ReadVariables():
                recorder = self._tracer.recorder
                readings = self.readings.read(order.questions, recorder.thread, self._variables())
                recorder.note(Variables(order.cell, tuple(readings)))
            case agent.CompileAlone() if self._tracer.rendezvous:
                self._tracer.rendezvous.release(order.serial)
            case agent.DebuggerOrder():
                self._breakpoints.receive(order)
            case agent.Insist():
                interrupts.insist(self._tracer.recorder.thread)

    # The user's variables

    @functools.cached_property
    def readings(self) -> Readings:
        with standard_library():
            from allranks.rank.variables.reader import Readings

        readings = Readings()
        readings.install(self._tracer.patches)
        return readings

    @functools.cached_property
    def _replicas(self) -> ReplicaTracker:
        from allranks.arrays.replicas import ReplicaTracker

        return ReplicaTracker(self._tracer.own_values)

    def _result(self, *, compare: bool) -> engine.CellResult:
        """Tell the trace what the user's code has done to the replicated arrays. Only with `compare` are they read."""
        flush_output()
        process = distributed.process() if "jax" in sys.modules else None
        if process is None or process[1] == 1:
            return engine.CellResult(locations_matter=False)
        recorder = self._tracer.recorder
        for entry in self._replicas.entries(recorder.cell, self._variables(), read=compare):
            recorder.note(entry)
        locations_matter = False
        if backends.backend_is_up():
            locations_matter = versions.pairs_by_source_location(sys.modules["jax"].default_backend())
        return engine.CellResult(locations_matter)

    @answers(engine.GetShard)
    def shard(self, request: engine.GetShard) -> np.ndarray | None:
        from allranks.arrays.replicas import read_shard

        return read_shard(self._variables(), request.path, request.bounds)

    @answers(engine.GetRefusedInput)
    def refused_input(self, request: engine.GetRefusedInput) -> np.ndarray | None:
        values = self._tracer.values
        return values.refused_input(request.position, request.index, request.shard) if values else None


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def _profile_folder(name: str) -> str:
    """The path of the engine's profile folder if it has this name, and so is ours. Otherwise empty."""
    profile = os.environ.get("IPP_PROFILE_DIR", "")
    if name and os.path.basename(profile) == name:
        return os.path.abspath(profile)
    return ""
