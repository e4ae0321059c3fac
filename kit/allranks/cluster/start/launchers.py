"""Choose the launcher for a cluster. Those for this host and for mpiexec are here too."""

from __future__ import annotations

import contextlib
import os
import shutil
import sysconfig
from typing import Any

import psutil
from ipyparallel.cluster import launcher as ipp
from traitlets import import_item

from allranks.cluster.start.adapter import LauncherAdapter, require_command
from allranks.cluster.start.batch import Batch, Slurm, slurm_nodes
from allranks.cluster.start.options import Options
from allranks.cluster.start.ssh import Ssh
from allranks.errors import AllranksError
from allranks.rank.supervised import gpus
from allranks.rank.supervised.hash_seed import RANK_VARIABLE, SEED_VARIABLE

_GPU_TRANSPORTS = {"nvidiactl": "cuda", "kfd": "rocm"}  # UCX's names, by the file of their driver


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
        require_command(self.engines.mpi_cmd, "Load your cluster's MPI module, or on a laptop: pip install mpich.")

    def _hosts(self) -> list[str]:
        if nodes := os.environ.get("SLURM_JOB_NODELIST"):
            return slurm_nodes(f"--nodes={nodes}")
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
        with contextlib.suppress(psutil.NoSuchProcess):  # it ends by itself when a rank aborts
            self.engines.process.terminate()  # so that mpiexec removes its files
            self.engines.process.wait(3)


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
