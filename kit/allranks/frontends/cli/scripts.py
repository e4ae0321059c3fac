"""The flags by which `run` and `diff` are told which script to run, and on what."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from allranks.cluster.job import Job


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=int, default=2, help="the number of ranks (default: 2)")
    parser.add_argument("--devices", type=int, metavar="D", help="devices per rank (default: as the script sets, or 1)")
    parser.add_argument(
        "--runtime",
        choices=("jax", "mpi"),
        help="what connects the ranks (default: mpi if the script imports mpi4py or mpi4jax, and else jax)",
    )


def job_and_runtime(script: object, arguments: argparse.Namespace) -> tuple[Job, str]:
    """Find the script, or else the module of -m."""
    from allranks.cluster.script_jobs import choose_runtime, module_job, script_job

    if arguments.module is None:
        job = script_job(str(script), arguments.script_arguments)
    else:
        job = module_job(arguments.module, arguments.script_arguments)
    runtime, job = choose_runtime(job, arguments.runtime)
    return job, runtime
