"""Start engines in a job of Slurm, or of another batch system."""

from __future__ import annotations

import os
import shutil
import subprocess
import time

from allranks.cluster.start import addresses
from allranks.cluster.start.adapter import LauncherAdapter, require_command

_SQUEUE_SECONDS = 2.0  # a site's Slurm controller serves all of its users
_NODES_TO_TRY = 4  # a cloud's nodes have no address until they are started
_SLURM_EXPORT = ("SBATCH_EXPORT", "SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV")


class Batch(LauncherAdapter):
    """Engines in the job of a batch system."""

    leaves_this_host = True

    def _prepare(self) -> None:
        require_command(self.engines.submit_command, "Start the notebook on the cluster's login node.")
        self.engines.batch_file = os.path.join(self.engines.profile_dir, self.engines.batch_file_name)

    def stop(self) -> None:
        if self.engines.job_id:  # the job may have been refused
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
            return slurm_nodes(f"--partition={self.engines.queue}")
        return slurm_nodes()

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


def slurm_nodes(*selection: str) -> list[str]:
    """The addresses by which Slurm knows a few of these nodes, other than this one if there are others."""
    if not shutil.which("sinfo"):
        return []
    command = ["sinfo", "--noheader", "--Node", "--format=%o", *selection]
    answer = subprocess.run(command, capture_output=True, text=True)
    nodes = list(dict.fromkeys(answer.stdout.split()))[:_NODES_TO_TRY]
    return sorted(nodes, key=lambda node: addresses.is_ours(addresses.resolve(node)))
