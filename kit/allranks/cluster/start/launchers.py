"""What each kind of ipyparallel launcher needs in order to start ranks, notice their failure and end them."""

from __future__ import annotations

import ipaddress
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from ipyparallel.cluster import launcher as ipp
from traitlets import import_item

from allranks.cluster.start import addresses
from allranks.cluster.start.options import Options
from allranks.errors import AllranksError
from allranks.protocol.channel import require_ipv4
from allranks.rank.supervised import coordinator, gpus
from allranks.rank.supervised.hash_seed import RANK_VARIABLE, SEED_VARIABLE

_SQUEUE_SECONDS = 2.0  # a site's Slurm controller serves all of its users
_NODES_TO_TRY = 4  # a cloud's nodes have no address until they are started
_SSH_AT_ONCE = 8  # by default, sshd turns logins away when ten are under way
_OVER_SSH = ("JAX_PLATFORMS", "XLA_FLAGS", "LIBTPU_INIT_ARGS", *coordinator.VARIABLES)
_SLURM_EXPORT = ("SBATCH_EXPORT", "SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV")
_GPU_TRANSPORTS = {"nvidiactl": "cuda", "kfd": "rocm"}  # UCX's names, by the file of their driver
_WITHOUT_IPV4 = (
    "If the hosts can reach this one over IPv4, give that address with --set Cluster.controller_location=ADDRESS. "
    "Otherwise use `allranks record`, which needs no network."
)


class LauncherAdapter:
    """Drives `engines`, a launcher of ipyparallel. This base suits any whose engines are children of the hub."""

    leaves_this_host = False

    def __init__(self, engines: Any, options: Options) -> None:
        self.engines, self._options, self._n = engines, options, options.n
        self._chosen = engines._find_my_config(engines.config)
        self._default(engine_cmd=[self._chosen.get("remote_python", sys.executable), "-P", "-m", "allranks.engine"])
        self._default(delay=0)
        self._prepare()

    def _default(self, **traits: object) -> None:
        for name, value in traits.items():
            if self.engines.has_trait(name) and name not in self._chosen:
                setattr(self.engines, name, value)

    def _prepare(self) -> None:
        pass

    def address(self) -> str:
        """The address at which the engines' hosts reach this one."""
        if _has_only_ipv6():
            name = socket.gethostname()
            raise AllranksError(f"{name} has only IPv6, and allranks connects its ranks over IPv4. {_WITHOUT_IPV4}")
        return addresses.facing(self._hosts(), "Choose one with --set Cluster.controller_ip=ADDRESS.")

    def _hosts(self) -> list[str]:
        """Some of the hosts on which the engines may run, as far as that is known."""
        return []

    def environment(self, *, on_loopback: bool) -> dict[str, str]:
        return {}

    def start(self) -> object:
        """Start the engines. A launcher of a third party may return an awaitable."""
        return self.engines.start(self._n)

    def has_failed(self) -> bool:
        """Whether any engine has ended."""
        engines = self.engines
        if hasattr(engines, "launchers"):  # one per engine that still runs
            return len(engines.launchers) < self._n
        return bool(engines.state == "after")

    def stop(self) -> None:
        """End what the hub cannot kill as its own children."""


class Local(LauncherAdapter):
    """Engines on this host. Those whose hash seeds follow from a seed must know their ranks as they start."""

    def _prepare(self) -> None:
        class NumberedEngine(ipp.LocalEngineLauncher):  # type: ignore[misc]
            environment: dict[str, str]

            def start(self) -> object:
                self.environment = self.environment | {RANK_VARIABLE: self.identifier}
                return super().start()

        if SEED_VARIABLE in self._options.env:
            self.engines.launcher_class = NumberedEngine


class Mpi(LauncherAdapter):
    """Engines under mpiexec."""

    def _prepare(self) -> None:
        self.leaves_this_host = int(os.environ.get("SLURM_NNODES", 1)) > 1
        beside_python = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
        self._default(mpi_cmd=[beside_python or "mpiexec"])
        _require(self.engines.mpi_cmd, "Load your cluster's MPI module, or on a laptop: pip install mpich.")

    def _hosts(self) -> list[str]:
        if nodes := os.environ.get("SLURM_JOB_NODELIST"):
            return _slurm_nodes(f"--nodes={nodes}")
        return []

    def environment(self, *, on_loopback: bool) -> dict[str, str]:
        if not on_loopback:
            return {}
        # MPI's own sockets stay on loopback, and ranks that outnumber the cores yield instead of spinning.
        ours = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "OMPI_MCA_btl": "^tcp"} | _local_ucx()
        ours |= {"HYDRA_IFACE": "lo", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
        ours |= {"OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_hwloc_base_binding_policy": "none"}
        if self._n > _cores():
            ours |= {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
        return {name: value for name, value in ours.items() if name not in os.environ}

    def stop(self) -> None:
        self.engines.process.terminate()  # so that mpiexec removes its files
        self.engines.process.wait(3)


class Batch(LauncherAdapter):
    """Engines in the job of a batch system."""

    leaves_this_host = True

    def _prepare(self) -> None:
        _require(self.engines.submit_command, "Start the notebook on the cluster's login node.")
        self.engines.batch_file = os.path.join(self.engines.profile_dir, self.engines.batch_file_name)

    def stop(self) -> None:
        self.engines.stop()


class Slurm(Batch):
    _asked_at = 0.0

    def _prepare(self) -> None:
        super()._prepare()
        # ipyparallel's own template ignores `options`, which is the place for --gpus-per-task and the like.
        extra = "#SBATCH {options}\n" if self.engines.options else ""
        self.engines.default_template = (
            f"#!/bin/sh\n#SBATCH --job-name=allranks\n{extra}srun --export=ALL {{program_and_args}}\n"
        )
        self._export_variables()

    def _hosts(self) -> list[str]:
        if self.engines.queue:
            return _slurm_nodes(f"--partition={self.engines.queue}")
        return _slurm_nodes()

    def _export_variables(self) -> None:
        """Pass all variables on, unless the user's own --export says otherwise. One tells engines where to connect."""
        engines = self.engines
        for name in _SLURM_EXPORT:  # a site's defaults, or those of the notebook's own job, which beat any template
            os.environ.pop(name, None)
        if not (engines.batch_template or engines.batch_template_file or "--export" in engines.options):
            engines.submit_command = [*engines.submit_command, "--export=ALL"]

    def has_failed(self) -> bool:
        if time.monotonic() - self._asked_at < _SQUEUE_SECONDS or not shutil.which("squeue"):
            return False
        self._asked_at = time.monotonic()
        answer = subprocess.run(["squeue", "--noheader", "--job", self.engines.job_id], capture_output=True)
        # A controller that is too busy to answer says nothing about the job.
        if answer.returncode:
            return b"Invalid job id" in answer.stderr
        return not answer.stdout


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
        _require(engines.ssh_cmd, "Install an ssh client.")
        self._folder = f".cache/allranks/{Path(engines.profile_dir).name}"
        self._default(remote_python=sys.executable, remote_profile_dir=self._folder)
        self._logins: dict[Any, Future[None]] = {}

    def _hosts(self) -> list[str]:
        hosts = []
        for login in self.engines.engines:  # such as user@host:port
            host = login.rpartition("@")[2].partition(":")[0]
            require_ipv4(host, _WITHOUT_IPV4)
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


def _slurm_nodes(*selection: str) -> list[str]:
    """The addresses by which Slurm knows a few of these nodes, other than this one if there are others."""
    if not shutil.which("sinfo"):
        return []
    command = ["sinfo", "--noheader", "--Node", "--format=%o", *selection]
    answer = subprocess.run(command, capture_output=True, text=True)
    nodes = list(dict.fromkeys(answer.stdout.split()))[:_NODES_TO_TRY]
    return sorted(nodes, key=lambda node: addresses.is_ours(addresses.resolve(node)))


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _local_ucx() -> dict[str, str]:
    """The variables that keep UCX on this host, unless the user has chosen its transports.

    Without a transport for GPUs, UCX takes their memory for the host's, and a GPU-aware MPI crashes.
    """
    if "UCX_TLS" in os.environ:
        return {}
    for_gpus = [name for file, name in _GPU_TRANSPORTS.items() if (gpus.DEVICES / file).exists()]
    variables = {"UCX_TLS": ",".join(["self", "sm", *for_gpus])}
    if for_gpus:  # this UCX may have been built without them
        variables["UCX_WARN_INVALID_CONFIG"] = "n"
    return variables


def _has_only_ipv6() -> bool:
    """Judge by the host's interfaces, since its own name often stands for loopback."""
    versions = set()
    for entries in psutil.net_if_addrs().values():
        for entry in entries:
            if entry.family not in (socket.AF_INET, socket.AF_INET6):
                continue
            address = ipaddress.ip_address(entry.address)
            if not (address.is_loopback or address.is_link_local):
                versions.add(address.version)
    return versions == {6}


def _ssh(engine: Any) -> list[str]:
    return [*engine.ssh_cmd, *engine.ssh_args, engine.location]


def _run_remotely(engine: Any, command: str) -> str:
    return subprocess.run([*_ssh(engine), command], capture_output=True, text=True, errors="replace").stdout


def _require(command: list[str], remedy: str) -> None:
    if not shutil.which(command[0]):
        raise AllranksError(f"{command[0]} is not on PATH. {remedy}")


_ADAPTERS: dict[type, type[LauncherAdapter]] = {
    ipp.SSHEngineSetLauncher: Ssh,
    ipp.MPILauncher: Mpi,
    ipp.SlurmLauncher: Slurm,
    ipp.BatchSystemLauncher: Batch,
    ipp.LocalEngineSetLauncher: Local,
}


def launcher_for(options: Options, config: Any, **traits: object) -> LauncherAdapter:
    """Make the launcher that the options or else ipyparallel's `config` ask for, with these traits."""
    cls = _launcher_class(_chosen_launcher(options, config))
    engines = cls(config=config, engine_set_id="0", **traits)
    for theirs, adapter in _ADAPTERS.items():
        if issubclass(cls, theirs):
            return adapter(engines, options)
    return LauncherAdapter(engines, options)


def _chosen_launcher(options: Options, config: Any) -> Any:
    if options.launcher:
        return options.launcher
    if configured := config.Cluster.get("engine_launcher_class"):
        return configured
    return "mpi" if options.runtime == "mpi" else "local"


def _launcher_class(kind: Any) -> Any:
    """`kind` is a class, its full name, or ipyparallel's short one."""
    if not isinstance(kind, str):
        return kind
    try:
        if "." in kind:
            return import_item(kind)
        return ipp.find_launcher_class(kind, "engine")
    except (KeyError, ImportError):
        raise AllranksError(f"ipyparallel has no launcher {kind!r}. Correct Cluster.engine_launcher_class.") from None
