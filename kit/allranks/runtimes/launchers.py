"""The environment variables in which launchers tell a process its rank, and which launch it belongs to."""

from __future__ import annotations

from typing import NamedTuple


class RankVariables(NamedTuple):
    launcher: str  # as a verdict calls it
    rank: str
    size: str


OPEN_MPI = RankVariables("Open MPI's launcher", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
PMI = RankVariables("a PMI launcher, such as MPICH's mpiexec,", "PMI_RANK", "PMI_SIZE")
SRUN = RankVariables("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
PMIX = RankVariables("a PMIx launcher", "PMIX_RANK", "")
PALS = RankVariables("PALS", "PALS_RANKID", "")
TPU_POD = RankVariables("a TPU pod", "TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES")  # its size is the length of that list

SLURM_JOB = "SLURM_JOB_ID"
SLURM_STEP = "SLURM_STEP_ID"
SLURM_LAUNCH = (SLURM_STEP, SLURM_JOB, "SLURM_RESTART_COUNT")

# For each launcher, the variables that name a launch. It always sets the first. The innermost launcher comes first.
LAUNCH_IDS = (
    ("I_MPI_HYDRA_UUID", "HYDRA_BSTRAP_PGID"),  # Intel MPI
    ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
    ("PALS_APID",),
    ("FLUX_JOB_ID",),
    SLURM_LAUNCH,
)

# Other launchers run inside Slurm jobs and pass on Slurm's variables, so those come last.
LAUNCHERS = (OPEN_MPI, PMI, PMIX, PALS, SRUN)

# People's own scripts set these, or a platform does for each host. They tell ranks apart, but are no proof of how
# many were started.
CONVENTIONS = (
    RankVariables("a script", "JAX_PROCESS_ID", "JAX_NUM_PROCESSES"),
    RankVariables("a script", "RANK", "WORLD_SIZE"),
    TPU_POD,
    RankVariables("an indexed job of Kubernetes", "JOB_COMPLETION_INDEX", ""),
)
