"""What ranks under mpiexec need, whether they are engines or plain processes."""

from __future__ import annotations

import contextlib
import os
import shutil
import sysconfig

import psutil

from allranks.cluster.start.batch import slurm_nodes
from allranks.rank.supervised import gpus

WHERE_TO_GET_IT = "Load your cluster's MPI module, or on a laptop: pip install mpich."

_GPU_TRANSPORTS = {"nvidiactl": "cuda", "kfd": "rocm"}  # UCX's names, by the file of their driver


def command() -> list[str]:
    beside_python = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
    return [beside_python or "mpiexec"]


def leaves_this_host() -> bool:
    return int(os.environ.get("SLURM_NNODES", 1)) > 1


def hosts() -> list[str]:
    """Return some of the hosts on which the ranks may run, as far as that is known."""
    if nodes := os.environ.get("SLURM_JOB_NODELIST"):
        return slurm_nodes(f"--nodes={nodes}")
    return []


def environment(size: int, *, on_loopback: bool) -> dict[str, str]:
    """Return the variables to add for so many ranks."""
    if not on_loopback:
        return {}
    # MPI's own sockets stay on loopback, and ranks that outnumber the cores yield instead of spinning.
    ours = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "OMPI_MCA_btl": "^tcp"} | _local_ucx()
    ours |= {"HYDRA_IFACE": "lo", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
    ours |= {"OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_hwloc_base_binding_policy": "none"}
    if size > _cores():
        ours |= {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
    return {name: value for name, value in ours.items() if name not in os.environ}


def stop(process: psutil.Process) -> None:
    """End mpiexec such that it removes its files."""
    with contextlib.suppress(psutil.NoSuchProcess):  # it ends by itself when a rank aborts
        process.terminate()
        process.wait(3)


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
