"""What the ranks of a notebook, of tests and of `allranks run` all do: join a cluster, and answer its requests."""

from __future__ import annotations

import functools
import os
import socket
import sys
from typing import TYPE_CHECKING, Any

import msgspec

from allranks.errors import AllranksError
from allranks.guard.voter import Voter
from allranks.protocol import agent, engine
from allranks.protocol.channel import LOOPBACK, LogForwarder, free_port, route_to
from allranks.protocol.credentials import Recipient
from allranks.protocol.engine import EngineRequest
from allranks.protocol.rank import StartRelay
from allranks.rank.descriptors import close_all
from allranks.rank.probes.jax.private import backends, versions
from allranks.rank.rank import Rank
from allranks.rank.supervised import bootstrap, gpus, interrupts
from allranks.rank.supervised.debugger import Breakpoints
from allranks.rank.supervised.hash_seed import launcher_rank
from allranks.rank.supervised.pipes import Pipes, flush_output
from allranks.rank.supervised.requests import answers, method_for
from allranks.trace import privacy
from allranks.trace.writing.live import anonymous_file
from allranks.verbose import be_verbose, logger

if TYPE_CHECKING:
    import numpy as np

    from allranks.arrays.replicas import ReplicaTracker


class SupervisedRank(Rank):
    """A rank with the guard and a debugger. It answers the requests of `protocol.engine`."""

    _hides_its_agent = False

    def __init__(self) -> None:
        super().__init__()
        self._recipient = Recipient()
        self._breakpoints = Breakpoints(self._tracer)
        self._has_lost_agent = False

    def answer(self, request: EngineRequest[Any]) -> object:
        """Return the reply to a request, or a `RequestFailed`."""
        try:
            method = method_for(request, self._handlers())
            return method(request)
        except AllranksError as error:
            return engine.RequestFailed(str(error))
        except Exception as error:
            logger.debug("could not answer %s", type(request).__name__, exc_info=True)
            return engine.RequestFailed(f"{type(error).__name__}: {error}")

    def _handlers(self) -> list[object]:
        """Return the objects whose methods answer requests."""
        return [self]

    # What each kind of rank does in its own way

    def _place_in_job(self, runtime: str) -> tuple[int, int] | None:
        """Return the rank and size, if JAX or MPI sets them before the rank joins."""
        raise NotImplementedError

    def _adapt(self, request: engine.BecomeRank, pipes: Pipes) -> None:
        """Prepare the process for the user's code, before its agent starts."""
        raise NotImplementedError

    def _start_runtime(self, request: engine.BecomeRank) -> str:
        """Start JAX and MPI, now or when the user's code comes to them. Returns a description of the devices."""
        raise NotImplementedError

    # Becoming a rank

    @answers(engine.DescribeEngine)
    def describe_engine(self, request: engine.DescribeEngine) -> engine.EngineInfo:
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
    def become_rank(self, request: engine.BecomeRank) -> str:
        tracer, patches = self._tracer, self._tracer.patches
        request = msgspec.structs.replace(request, key=self._recipient.unseal(request.key))
        if request.verbose:  # ssh and attached engines do not inherit the notebook's environment
            be_verbose()
        privacy.use_key(request.key)
        tracer.recorder.identify(request.rank, request.size)
        self._start_relay(request)
        if request.owned:
            if os.path.isdir(request.folder):
                os.chdir(request.folder)
            if request.notebook[0] == LOOPBACK:
                bootstrap.keep_nccl_on_loopback()
        patches.on_import("jax", lambda: bootstrap.bind_gloo(patches, request.notebook[0]))
        devices = self._start_runtime(request)
        tracer.recorder.voter = Voter(request.arbiter, request.key, request.rank, request.board)
        tracer.install()
        self._follow_returns()
        if tracer.launches and request.runtime == "jax":
            tracer.launches.connected_anew(request.size)
        return devices

    def _start_relay(self, request: engine.BecomeRank) -> None:
        """Lead this process's output and log to an agent, which sends them to the cluster with the trace."""
        patches = self._tracer.patches
        launchers_stderr = os.dup(2)
        pipes = Pipes(patches)
        self._adapt(request, pipes)
        start = StartRelay(
            rank=request.rank,
            notebook=request.notebook,
            key=request.key,
            owned=request.owned,
            remote_profile_to_delete=_profile_folder(request.remote_profile_to_delete),
            stdout=pipes.readers["stdout"],
            stderr=pipes.readers["stderr"],
            launchers_stderr=launchers_stderr,
        )
        self._agents_errors = errors = anonymous_file()
        patches.on_undo(lambda: os.close(errors))
        fds = [launchers_stderr, *pipes.readers.values()]
        self._start_agent("allranks.agent.to_cluster", start, fds, stderr=errors, detached=self._hides_its_agent)
        close_all(fds)
        channel = self._agent.channel
        patches.on_undo(self._agent.stop_dumping_stacks)
        self._breakpoints.install(channel.send)
        patches.set(logger, "handlers", [LogForwarder(channel, f"rank {request.rank}")])
        self._start_taking_orders()

    @answers(engine.CheckAgent)
    def check_agent(self, request: engine.CheckAgent) -> None:
        if not self._has_lost_agent:
            return
        written = os.pread(self._agents_errors, 1 << 20, 0).decode(errors="replace").strip()[-2000:]
        problem = f"The agent that watches rank {request.rank} ended while it started."
        if not written:
            raise AllranksError(f"{problem} It wrote nothing, so it was probably killed, as for lack of memory.")
        raise AllranksError(f"{problem} It wrote:\n{written}")

    def _after_last_order(self) -> None:
        self._has_lost_agent = True
        self._agent.reap()

    def _obey(self, order: agent.RankOrder) -> None:
        match order:
            case agent.CompileAlone() if self._tracer.rendezvous:
                self._tracer.rendezvous.release(order.serial)
            case agent.DebuggerOrder():
                self._breakpoints.receive(order)
            case agent.Insist():
                interrupts.insist(self._tracer.recorder.thread)
            case _:
                super()._obey(order)

    # The user's variables

    @functools.cached_property
    def _replicas(self) -> ReplicaTracker:
        from allranks.arrays.replicas import ReplicaTracker

        return ReplicaTracker(self._tracer.own_values)

    def _result(self, *, compare: bool) -> engine.CellResult:
        """Tell the trace what the user's code has done to the replicated arrays. Only with `compare` are they read."""
        flush_output()
        _, size = bootstrap.place_in_jax_job() or (0, 1)
        if size == 1:
            return engine.CellResult(locations_matter=False)
        recorder = self._tracer.recorder
        for entry in self._replicas.entries(recorder.cell, self._global_variables(), read=compare):
            recorder.note(entry)
        locations_matter = False
        if backends.backend_is_up():
            locations_matter = versions.pairs_by_source_location(sys.modules["jax"].default_backend())
        return engine.CellResult(locations_matter)

    @answers(engine.GetShard)
    def shard(self, request: engine.GetShard) -> np.ndarray | None:
        from allranks.arrays.replicas import read_shard

        return read_shard(self._global_variables(), request.path, request.bounds)

    @answers(engine.GetRefusedInput)
    def refused_input(self, request: engine.GetRefusedInput) -> np.ndarray | None:
        values = self._tracer.values
        if values is None:
            return None
        return values.refused_input(request.position, request.index, request.shard)


def _profile_folder(name: str) -> str:
    """Return the path of the engine's profile folder if it has this name, and so is ours. Otherwise empty."""
    profile = os.environ.get("IPP_PROFILE_DIR", "")
    if name and os.path.basename(profile) == name:
        return os.path.abspath(profile)
    return ""
