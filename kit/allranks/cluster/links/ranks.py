"""The live ranks of a cluster, and the three ways to reach them: engines, agents and the arbiter."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

from allranks.cluster.links.agents import Agents
from allranks.cluster.links.attach import find_controller
from allranks.cluster.links.engines import Engines
from allranks.cluster.links.gpus import share_out
from allranks.cluster.links.processes import Processes
from allranks.cluster.output.router import OutputRouter
from allranks.cluster.start.hub_handle import start_hub
from allranks.cluster.start.options import Options
from allranks.english import label, subject
from allranks.errors import AllranksError
from allranks.guard.board import new_board
from allranks.guard.voter import Voter
from allranks.protocol.channel import LOOPBACK
from allranks.protocol.credentials import seal
from allranks.protocol.engine import BecomeRank, CheckAgent, DescribeEngine, EngineInfo, EngineRequest, Leave, Reply
from allranks.protocol.hub import Controller
from allranks.protocol.version import VERSION, require_same
from allranks.verbose import logger

Progress = Callable[[str], None]

_AGENTS_SECONDS = 60
_POLL_SECONDS = 0.005
_CHECK_SECONDS = 0.5  # between two questions whether the missing agents are still there


class Ranks:
    """Starts or attaches to engines, makes them ranks, and sends them requests. `Session` runs cells on them."""

    def __init__(self, options: Options, progress: Progress) -> None:
        self.options = options
        self.marker = f"\x1e{secrets.token_hex(8)}"  # begins a display in a rank's stdout
        self.running: dict[int, Future[Any]] = {}  # each rank's latest cell, or other request that may take long
        self._cleanup = contextlib.ExitStack()
        self.output = OutputRouter()
        self._cleanup.callback(self.output.close)
        try:
            self._start(progress)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._cleanup.close()

    # Starting

    def _start(self, progress: Progress) -> None:
        progress("starting the controller")
        controller, arbiter_port = self._start_hub()
        self._connect_engines(controller, progress)
        self.agents = Agents(self.size, controller.bind, self.hub.key, self.output.add)
        self._cleanup.callback(self.agents.close)
        progress("connecting the ranks")
        self._check_versions()
        self._number(self.call(DescribeEngine(self.options.runtime, controller.address)))
        board = self._make_board(controller)
        self._join(controller, arbiter_port, board)
        if self.options.attach is not None:  # also if an agent fails, which then cannot unhook its engine
            self._cleanup.callback(self._leave)
        self._wait_for_agents(controller)
        self.arbiter = Voter((controller.bind, arbiter_port), self.hub.key, board=board)
        self._cleanup.callback(self.arbiter.close)
        self.hub.ranks_joined()

    def _start_hub(self) -> tuple[Controller, int]:
        """Returns the controller, and the arbiter's port."""
        attached, bind = None, ""
        if self.options.attach is not None:
            attached = find_controller(self.options.attach)
            bind = attached.bind
        self.hub = start_hub(self.options, bind)
        self._cleanup.callback(self.hub.stop)
        if self.options.has_engines:
            import ipyparallel  # noqa: F401 (slow, so it loads while the hub starts)

        ready = self.hub.wait_until_ready()
        controller = attached or ready.controller
        assert controller
        return controller, ready.arbiter_port

    def _connect_engines(self, controller: Controller, progress: Progress) -> None:
        self._engines: Engines | Processes
        if self.options.has_engines:
            self._engines = Engines(controller.connection)
        else:
            self._engines = Processes(controller.bind, self.hub.key)
            self.hub.start_processes(self._engines.server.port)
        self._cleanup.callback(self._engines.close)
        expected = self.options.n if self.options.attach is None else 0
        while len(self._engines.ids) < expected:
            progress(f"{len(self._engines.ids)} of {self.options.n} engines are up")
            self.hub.check()
            time.sleep(_POLL_SECONDS)
        self._ids = dict(enumerate(self._engines.ids))
        if not self._ids:
            raise AllranksError("That cluster has no engines. Start them, and wait until they have registered.")
        self.size = len(self._ids)

    def _check_versions(self) -> None:
        versions = self.gather({engine: self._engines.ask_version(engine) for engine in self._ids.values()})
        for engine, version in versions.items():
            require_same(VERSION, version, f"engine {engine}")

    def _number(self, surveys: dict[int, EngineInfo]) -> None:
        """Number the engines. A rank is what JAX or MPI says it is, never an engine's id."""
        fixed = [survey.fixed or () for survey in surveys.values()]
        of_one_job = [(rank, self.size) for rank in range(self.size)]
        if any(fixed) and sorted(fixed) != of_one_job:
            raise AllranksError(
                f"The {self.size} engines are not the ranks of one job: they report (rank, size) {fixed[:8]}. "
                "With MPI, check that mpiexec and mpi4py belong to the same MPI, and that srun has the right --mpi."
            )

        def sort_key(index: int) -> tuple[Any, ...]:
            survey = surveys[index]
            return survey.fixed or (), survey.launcher_rank, survey.host, survey.pid

        ids, self._ids = self._ids, {}
        self.surveys: dict[int, EngineInfo] = {}
        for rank, index in enumerate(sorted(surveys, key=sort_key)):
            self._ids[rank] = ids[index]
            self.surveys[rank] = surveys[index]

    def _make_board(self, controller: Controller) -> str:
        """Create the guard's board and return its path, or nothing unless we started the ranks on this host."""
        if self.options.attach is not None or controller.uses_ssh or controller.address != LOOPBACK:
            return ""
        return self._cleanup.enter_context(new_board(self.size))

    def _join(self, controller: Controller, arbiter_port: int, board: str) -> None:
        options, first = self.options, self.surveys[0]
        views = [(survey.host, survey.gpus) for survey in self.surveys.values()]
        shares = share_out(views, options.devices or 1)
        futures = {}
        for rank, gpus in enumerate(shares):
            request = BecomeRank(
                rank=rank,
                size=self.size,
                runtime=options.runtime,
                devices=options.devices,
                late_start=options.late_start,
                gpus=gpus,
                owned=options.attach is None,
                key=seal(self.hub.key, self.surveys[rank].public_key),
                notebook=(controller.address, self.agents.server.port),
                arbiter=(controller.address, arbiter_port),
                board=board,
                # Attached engines outlive us, so there rank 0 runs the coordinator, as in plain JAX.
                coordinator=controller.coordinator or f"{first.address}:{first.free_port}",
                has_our_certificate=controller.has_our_certificate,
                display_marker=self.marker,
                folder=os.getcwd(),
                remote_profile_to_delete=self.hub.scratch.name if controller.uses_ssh else "",
                verbose=not logger.disabled,
            )
            futures[rank] = self.call_rank(rank, request)
        self.devices = self.gather(futures)

    def _wait_for_agents(self, controller: Controller) -> None:
        server = self.agents.server
        began = checked_at = time.monotonic()
        while missing := set(self.everyone) - self.agents.connected:
            time.sleep(_POLL_SECONDS)
            is_out_of_files = server.error is not None and server.error.errno == errno.EMFILE
            if time.monotonic() - began > _AGENTS_SECONDS:
                if is_out_of_files:
                    raise AllranksError("This process cannot open one more file per rank. Raise `ulimit -n`.")
                raise AllranksError(f"The ranks cannot reach {controller.address}:{server.port}. Check the firewall.")
            if time.monotonic() - checked_at > _CHECK_SECONDS and not is_out_of_files:
                self.gather({rank: self.call_rank(rank, CheckAgent(rank)) for rank in sorted(missing)}, _AGENTS_SECONDS)
                checked_at = time.monotonic()

    def _leave(self) -> None:
        wait([self.call_rank(rank, Leave()) for rank in self.free], timeout=5)

    # Calling

    @property
    def everyone(self) -> range:
        return range(self.size)

    def still_owing(self, futures: Mapping[int, Future[Any]]) -> set[int]:
        """The live ranks whose reply has not come."""
        unanswered = {rank for rank, future in futures.items() if not future.done()}
        return unanswered - self.agents.dead

    @property
    def free(self) -> list[int]:
        """The ranks that can answer now."""
        unable = self.still_owing(self.running) | self.agents.dead | self.agents.silent
        return [rank for rank in self.everyone if rank not in unable]

    def call_rank(self, rank: int, request: EngineRequest[Reply]) -> Future[Reply]:
        return self._engines.call_engine(self._ids[rank], request)

    def begin(self, request: EngineRequest[Reply], ranks: Iterable[int]) -> dict[int, Future[Reply]]:
        """Send a request that may take long. Until they reply, these ranks are not `free`."""
        while not self.agents.debugger_events.empty():  # left over from a cell that was stopped
            self.agents.debugger_events.get()
        futures = {rank: self.call_rank(rank, request) for rank in ranks}
        self.running |= futures
        return futures

    def call(
        self, request: EngineRequest[Reply], ranks: Iterable[int] | None = None, *, seconds: float = math.inf
    ) -> dict[int, Reply]:
        """Send one request to these ranks, or to all, and wait for the replies."""
        if ranks is None:
            ranks = self.everyone
        return self.gather({rank: self.call_rank(rank, request) for rank in ranks}, seconds)

    def gather(self, futures: Mapping[int, Future[Reply]], seconds: float = math.inf) -> dict[int, Reply]:
        """Wait for these replies. This fails as soon as one rank does, since the others may be waiting for it."""
        deadline = time.monotonic() + seconds
        while True:
            wait(futures.values(), timeout=0.2, return_when=FIRST_EXCEPTION)
            results = {rank: future.result() for rank, future in futures.items() if future.done()}
            late = futures.keys() - results.keys()
            if not late:
                return results
            self.hub.check()
            gone = late & (self.agents.dead | self.agents.silent)
            if gone:
                problem = f"{subject(gone, 'has', 'have')} died or stopped. Run `%ranks restart`."
                raise AllranksError(f"{problem}\n{self.output.recent_stderr()}".strip())
            if time.monotonic() > deadline:
                raise AllranksError(f"There was no answer from {label(late)}. Run `%ranks restart`.")
