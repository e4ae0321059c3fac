"""Start engines on other hosts by ssh."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ipyparallel.cluster import launcher as ipp

from allranks.cluster.start.adapter import WITHOUT_IPV4, LauncherAdapter, require_command
from allranks.errors import AllranksError
from allranks.protocol.channel import require_ipv4
from allranks.rank.supervised import coordinator

_SSH_AT_ONCE = 8  # by default, sshd turns logins away when ten are under way
_OVER_SSH = ("JAX_PLATFORMS", "XLA_FLAGS", "LIBTPU_INIT_ARGS", *coordinator.VARIABLES)


class Ssh(LauncherAdapter):
    """Engines on other hosts, with one login per engine."""

    leaves_this_host = True

    def _prepare(self) -> None:
        engines = self.engines
        places = 0
        for count in engines.engines.values():
            if isinstance(count, dict):
                count = count.get("n", 1)
            places += count
        if places < self._n:
            raise AllranksError(
                f"The hosts have room for {places} of {self._n} ranks. Name them with "
                """--set "SSHEngineSetLauncher.engines={'host1': 2, 'host2': 2}"."""
            )
        require_command(engines.ssh_cmd, "Install an ssh client.")
        self._folder = f".cache/allranks/{Path(engines.profile_dir).name}"
        self._default(remote_python=sys.executable, remote_profile_dir=self._folder)
        self._logins: dict[Any, Future[None]] = {}

    def _hosts(self) -> list[str]:
        hosts = []
        for login in self.engines.engines:  # such as user@host:port
            host = login.rpartition("@")[2].partition(":")[0]
            require_ipv4(host, WITHOUT_IPV4)
            hosts.append(host)
        return hosts

    def environment(self, *, on_loopback: bool) -> dict[str, str]:
        """The variables that the ranks need from here, since ssh passes on none by itself."""
        return {name: os.environ[name] for name in _OVER_SSH if name in os.environ}

    def start(self) -> None:
        logins, pool = self._logins, ThreadPoolExecutor(_SSH_AT_ONCE)

        class Engine(ipp.SSHEngineLauncher):  # type: ignore[misc]
            ssh_args: list[str]
            to_send: list[tuple[str, str]]

            def start(self, **place: object) -> None:
                """Start in the pool. Each engine takes several logins, so they start side by side."""
                self.loop = self.parent.loop
                self.ssh_args = list(self.ssh_args)  # the host's port gets appended
                self.to_send = []  # the connection is in the environment
                logins[self] = pool.submit(super().start, **place)

            def get_output(self, remove: bool = False) -> str:
                """Read the end of the log by ssh, since scp has options of its own."""
                return _run_remotely(self, f"tail -n 100 {shlex.quote(self.remote_output_file)}")

        self.engines.launcher_class = Engine
        super().start()
        for engine, login in logins.items():
            if login.exception():
                raise subprocess.SubprocessError(
                    f"No engine could be started on {engine.location}. Check that this works without a password: "
                    f"{shlex.join([*_ssh(engine), engine.remote_python, '-m', 'allranks', '--help'])}"
                )

    def stop(self) -> None:
        def end(engine: Any) -> None:
            command = f"rm -rf {self._folder}"
            if engine.running:
                command = f"kill -KILL {engine.pid}; {command}"
            _run_remotely(engine, command)

        for login in self._logins.values():
            login.cancel()
        # Side by side, so that a host that has gone does not hold up the others.
        threads = [threading.Thread(target=end, args=(engine,), daemon=True) for engine in self._logins]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def _ssh(engine: Any) -> list[str]:
    return [*engine.ssh_cmd, *engine.ssh_args, engine.location]


def _run_remotely(engine: Any, command: str) -> str:
    return subprocess.run([*_ssh(engine), command], capture_output=True, text=True, errors="replace").stdout
