"""Conjugate gradients in mpi4py under `record`, with a halo exchange and two reductions an iteration.

Each round has fresh jobs. One that was suspended between rounds would save up the time that the kit allows itself.
"""

import functools
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import interleave, report, run_job

SOLVER = Path(__file__).with_name("conjugate_gradients.py").read_text()
WAYS = {"plain": "plain", "control": "plain", "record": "record"}


class Times(NamedTuple):
    job: float  # from mpiexec's start to its end
    iteration: float


def main():
    compare(side=1024, solves=1, rounds=21)
    compare(side=256, solves=20, rounds=5)
    compare(side=64, solves=400, rounds=5)


def compare(side, solves, rounds):
    samples = interleave({name: functools.partial(run, way, side, solves) for name, way in WAYS.items()}, rounds)
    for field in Times._fields:
        seconds = {name: [getattr(times, field) for times in results] for name, results in samples.items()}
        report(f"{side} x {side} points, one {field}", seconds)


def run(way, side, solves):
    script = f"{SOLVER}\nmain({side}, {solves})"
    usage = run_job(script, way, "mpi", env={"OPENBLAS_NUM_THREADS": "1"})  # the ranks fill both cores
    [iteration] = [line.split()[-1] for line in usage.output.splitlines() if line.startswith("seconds per iteration")]
    return Times(usage.seconds, float(iteration))
