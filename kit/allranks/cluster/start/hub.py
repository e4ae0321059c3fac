"""A process beside the notebook that hosts the coordinator and the arbiter, and owns the ranks and their controller.

The notebook holds the other end of its stdin. However the notebook ends, that link closes, and the hub ends everything.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import shutil
import subprocess
import threading
import traceback
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from allranks.arrays.loading import load_numpy_without_threads
from allranks.cluster.start.hub_handle import last_words
from allranks.cluster.start.options import Options
from allranks.cluster.start.plain_cluster import PlainCluster
from allranks.errors import AllranksError
from allranks.guard.arbiter import Arbiter
from allranks.protocol.channel import CLOSED, Channel, LogForwarder, free_port
from allranks.protocol.hub import Controller, HubFailed, HubReady, HubReply, RanksJoined, StartHub, StartProcesses
from allranks.protocol.message import WireMessage
from allranks.protocol.version import VERSION, require_same
from allranks.rank.supervised.bootstrap import NO_TIMER_SECONDS
from allranks.rank.supervised.coordinator import Coordinator
from allranks.verbose import logger, tolerate

if TYPE_CHECKING:
    from allranks.cluster.start.parallel_cluster import ParallelCluster

_PR_SET_CHILD_SUBREAPER = 36


class Hub:
    """Starts the cluster, answers the notebook once, and then waits for the end."""

    def __init__(self, notebook: Channel) -> None:
        self._notebook = notebook
        self._start = notebook.receive(StartHub)
        self._scratch = Path(self._start.scratch)
        self._cluster: ParallelCluster | PlainCluster | None = None
        self._coordinator: Coordinator | None = None
        self._ranks_joined = threading.Event()
        self._requests_port: Future[int] = Future()
        self._ending = threading.Lock()

    def run(self) -> None:
        try:
            require_same(self._start.version, VERSION, "the hub that it started")
            options = self._notebook.receive(Options)
            threading.Thread(target=self._wait_for_the_notebook, daemon=True).start()
            asyncio.run(self._serve(options))
        except Exception as error:
            self._send(HubFailed(self._explain(error)))
        self._end()

    def _explain(self, error: Exception) -> str:
        from traitlets import TraitError

        match error:
            case TraitError():
                return f"{error} Correct that option in the profile or in --set."
            case AllranksError():
                return str(error)
            case subprocess.CalledProcessError():
                return f"{error.cmd[0]} failed. Check the launcher's options.\n{last_words(self._scratch)}"
            case subprocess.SubprocessError() | OSError():
                return f"{error}\n{last_words(self._scratch)}".strip()
        return f"The ranks could not be started:\n{traceback.format_exc(-3)}"

    async def _serve(self, options: Options) -> None:
        if options.attach is not None:
            self._send(HubReady(Arbiter(self._start.bind, self._start.key).port, controller=None))
        else:
            await self._start_cluster(options)
        await asyncio.Event().wait()

    async def _start_cluster(self, options: Options) -> None:
        if options.runtime == "mpi":
            from allranks.rank.probes.mpi import mpi_library, shim_build

            # Once, and with any error before ranks start. They may have an MPI that this process cannot load.
            with tolerate("build the shim ahead of the ranks", mpi_library.NoLibrary):
                shim_build.build_shim(mpi_library.load_library())
        cluster = self._cluster = self._cluster_for(options)
        port = free_port(cluster.bind, _wanted_port(options))
        has_our_certificate = False
        if options.runtime == "jax":
            load_numpy_without_threads()  # ahead of jaxlib
            address, variables = f"{cluster.bind}:{port}", os.environ | options.env
            self._coordinator = Coordinator(address, options.n, NO_TIMER_SECONDS, self._start.key, variables)
            has_our_certificate = self._coordinator.has_our_certificate
        connection = {}
        if not isinstance(cluster, PlainCluster):
            connection = await cluster.start()
        controller = Controller(
            connection=connection,
            bind=cluster.bind,
            address=cluster.address,
            coordinator=f"{cluster.address}:{port}",
            uses_ssh=cluster.uses_ssh,
            has_our_certificate=has_our_certificate,
        )
        self._send(HubReady(Arbiter(cluster.bind, self._start.key).port, controller))
        if isinstance(cluster, PlainCluster):
            cluster.start(await asyncio.wrap_future(self._requests_port), self._start.key)
        while not self._ranks_joined.is_set():
            output = cluster.failure()
            if output is not None:
                raise AllranksError(f"The ranks ended while they started. They wrote:\n{output.strip()[-2000:]}")
            await asyncio.sleep(0.5)

    def _cluster_for(self, options: Options) -> ParallelCluster | PlainCluster:
        if not options.has_engines:
            return PlainCluster(options, self._scratch)
        from allranks.cluster.start.parallel_cluster import ParallelCluster

        return ParallelCluster(options, self._scratch)

    def _wait_for_the_notebook(self) -> None:
        with contextlib.suppress(*CLOSED):
            while True:
                match self._notebook.receive(WireMessage):
                    case StartProcesses(port):
                        self._requests_port.set_result(port)
                    case RanksJoined():
                        self._ranks_joined.set()
        self._end()

    def _end(self) -> None:
        with self._ending:
            if self._cluster:
                self._cluster.stop()
            while family := psutil.Process().children(recursive=True):
                for process in family:
                    with contextlib.suppress(psutil.Error):  # it has ended by itself
                        process.kill()
                _, alive = psutil.wait_procs(family, timeout=3)
                if alive:
                    break
            shutil.rmtree(self._scratch, ignore_errors=True)
            os._exit(0)

    def _send(self, reply: HubReply) -> None:
        with contextlib.suppress(*CLOSED):  # the notebook has gone
            self._notebook.send(reply)


def _wanted_port(options: Options) -> int:
    """The port that the user has chosen for JAX's coordinator, or else 0."""
    for variables in (options.env, os.environ):
        wanted = variables.get("JAX_COORDINATOR_PORT")
        if not wanted:
            continue
        if not wanted.isdigit() or int(wanted) > 65535:
            raise AllranksError(f"JAX_COORDINATOR_PORT must be a port number, not {wanted!r}.")
        return int(wanted)
    return 0


def main() -> None:
    notebook = Channel.inherited(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # ssh would read the notebook's messages
    logger.handlers = [LogForwarder(notebook, "the hub")]
    with tolerate("adopt the processes that dead ranks leave behind", AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    Hub(notebook).run()


if __name__ == "__main__":
    main()
