"""Choose ipyparallel's launcher for a cluster's engines."""

from __future__ import annotations

from typing import Any

from ipyparallel.cluster import launcher as ipp
from traitlets import import_item

from allranks.cluster.start import mpiexec
from allranks.cluster.start.adapter import LauncherAdapter, require_command
from allranks.cluster.start.batch import Batch, Slurm
from allranks.cluster.start.options import Options
from allranks.cluster.start.ssh import Ssh
from allranks.errors import AllranksError


class Mpi(LauncherAdapter):
    """Engines under mpiexec."""

    def _prepare(self) -> None:
        self.leaves_this_host = mpiexec.leaves_this_host()
        self._default(mpi_cmd=mpiexec.command())
        require_command(self.engines.mpi_cmd, mpiexec.WHERE_TO_GET_IT)

    def _hosts(self) -> list[str]:
        return mpiexec.hosts()

    def environment(self, *, on_loopback: bool) -> dict[str, str]:
        return mpiexec.environment(self._n, on_loopback=on_loopback)

    def stop(self) -> None:
        mpiexec.stop(self.engines.process)


_ADAPTERS: dict[type, type[LauncherAdapter]] = {
    ipp.SSHEngineSetLauncher: Ssh,
    ipp.MPILauncher: Mpi,
    ipp.SlurmLauncher: Slurm,
    ipp.BatchSystemLauncher: Batch,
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
