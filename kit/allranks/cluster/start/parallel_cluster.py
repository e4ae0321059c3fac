"""Start a controller and engines through ipyparallel's own launchers. Runs in the hub."""

from __future__ import annotations

import inspect
import json
import logging
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ipyparallel

from allranks.cluster.start import addresses
from allranks.cluster.start.launchers import launcher_for
from allranks.cluster.start.options import Options
from allranks.cluster.start.site import configuration
from allranks.cluster.start.ssh import Ssh
from allranks.protocol.channel import LOOPBACK, free_port, require_ipv4
from allranks.verbose import tolerate

_STOP_SECONDS = 5.0

# Fast heartbeats, since an engine counts as started only after one. But none may end a rank that is stopped or busy.
_CONTROLLER = {
    "HeartMonitor.period": 200,
    "HeartMonitor.max_heartmonitor_misses": 10**9,
    "IPController.registration_timeout": 600,
    "IPController.use_threads": True,
    "IPController.db_class": "ipyparallel.controller.dictdb.NoDB",
}
# As an argument, enable_curve would end the signing of messages, and each client would warn that this is insecure.
_ENCRYPTION = """\
import secrets, zmq
c.Session.key = secrets.token_hex(32).encode()
c.IPController.enable_curve = zmq.has("curve")
"""
_ENGINE = {
    "IPEngine.enable_nanny": False,  # the agent does its work
    "IPEngine.timeout": 600,
    "IPEngine.wait_for_url_file": 600,
    "IPEngine.max_heartbeat_misses": 1000,
}


class ParallelCluster:
    """One controller and its engines, and the addresses that they use."""

    def __init__(self, options: Options, scratch: Path) -> None:
        self._options, self._scratch = options, scratch
        self._config = configuration(options)
        # The hub's stderr is quoted in errors, so it is kept for what ssh and sbatch have to say.
        self._log = logging.Logger("ipyparallel", logging.CRITICAL)
        self._launcher = launcher_for(options, self._config, log=self._log, profile_dir=str(scratch))
        self.uses_ssh = isinstance(self._launcher, Ssh)
        self.bind, self.address = self._choose_addresses()

    def _choose_addresses(self) -> tuple[str, str]:
        """The one address on which all servers listen, and the name or address by which the ranks reach it."""
        bind, location = self._controller_option("ip"), self._controller_option("location")
        located = ""
        if location:
            require_ipv4(location)
            located = addresses.resolve(location)
        if not bind and not self._launcher.leaves_this_host:
            bind = LOOPBACK
        elif bind in ("", *addresses.ANY):
            bind = located if addresses.is_ours(located) else self._launcher.address()
        require_ipv4(bind)
        if not location or addresses.is_loopback(located):  # such a name would lead this host's ranks astray
            return bind, bind
        return bind, location

    def _controller_option(self, name: str) -> str:
        return str(self._config.Cluster.get(f"controller_{name}") or "")

    async def start(self) -> dict[str, Any]:
        """Start the controller and the engines. Returns what a client needs to connect."""
        await self._start_controller()
        await self._start_engines()
        return await self._connection("client")

    async def _start_controller(self) -> None:
        free_port(self.bind, int(self._config.IPController.get("regport", 0)))  # the controller would fail obscurely
        (self._scratch / "ipcontroller_config.py").write_text(_ENCRYPTION)
        self._cluster = ipyparallel.Cluster(
            config=self._config,
            log=self._log,
            profile_dir=str(self._scratch),
            cluster_id="",
            cluster_file="",
            controller_launcher_class="local",  # beside the coordinator and the arbiter, whatever a profile says
            controller_ip=self.bind,
            controller_location=self.address,
            controller_args=[*self._arguments(_CONTROLLER), *self._config.Cluster.get("controller_args", [])],
            shutdown_atexit=False,
        )
        await self._cluster.start_controller()

    async def _start_engines(self) -> None:
        engines = self._launcher.engines
        engines.engine_args = [*self._arguments(_ENGINE), *engines.engine_args]
        environment = self._environment()
        if self.bind != LOOPBACK or self._launcher.leaves_this_host:  # other hosts may not see our files
            connection = await self._connection("engine") | {"interface": f"tcp://{self.address}"}
            environment["IPP_CONNECTION_INFO"] = json.dumps(connection)
        engines.environment = environment | engines.environment | self._options.env
        started = self._launcher.start()
        if inspect.isawaitable(started):
            await started

    async def _connection(self, role: str) -> dict[str, Any]:
        return dict((await self._cluster.controller.get_connection_info())[role])

    def failure(self) -> str | None:
        """What the engines wrote, if any of them has ended."""
        if not self._launcher.has_failed():
            return None
        return str(self._launcher.engines.get_output(remove=False))

    def stop(self) -> None:
        def stop_engines() -> None:
            with tolerate("stop the engines", Exception):  # they may have ended, or never started
                self._launcher.stop()

        stopper = threading.Thread(target=stop_engines, daemon=True)  # a host may be unreachable
        stopper.start()
        stopper.join(_STOP_SECONDS)

    def _arguments(self, defaults: Mapping[str, object]) -> list[str]:
        """Our defaults, unless the user's --set or profile says otherwise."""
        classes = {name.partition(".")[0] for name in defaults}
        chosen = dict(defaults)
        for cls in classes:
            for trait, value in self._config[cls].items():
                chosen[f"{cls}.{trait}"] = value
        return [f"--{name}={value}" for name, value in chosen.items()]

    def _environment(self) -> dict[str, str]:
        options = self._options
        ours = options.device_variables
        # A cell under MPI may still set JAX's variables before it imports JAX.
        if options.runtime == "jax" and not options.leaves_jax_to_the_user:
            ours["ALLRANKS_PRELOAD"] = "1"
        return ours | self._launcher.environment(on_loopback=self.bind == LOOPBACK)
