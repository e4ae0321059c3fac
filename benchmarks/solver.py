"""Conjugate gradients in mpi4py under `record`, with a halo exchange and two reductions an iteration."""

import functools
import statistics
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.jobs import Plain, Recorded
from benchmarks.measuring import duration, interleave, interleave_for, report, run_job

SOLVER = Path(__file__).with_name("conjugate_gradients.py").read_text()
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # the ranks fill both cores
KINDS = {"plain": Plain, "plain again, as a control": Plain, "record": Recorded}
ROUND_SECONDS = 0.4
# A job that was suspended first uses up the time that the kit has allowed itself meanwhile. That is not timed.
SETTLING_SECONDS = 0.1
YOUNG_SECONDS = 1.2  # by then the agents have loaded all that they need
JOB_SECONDS = 10


def main():
    iteration = compare_iterations(side=1024, starts=4, rounds=14)
    compare_iterations(side=256, starts=1, rounds=9)
    compare_jobs(side=1024, iterations=round(JOB_SECONDS / iteration), seconds=100)


def compare_iterations(side, starts, rounds):
    """Let running jobs take turns, and return the seconds of a plain iteration.

    They are started several times, since a process keeps its luck with the layout of its memory.
    """
    samples = defaultdict(list)
    for _ in range(starts):
        with ExitStack() as stack:
            jobs = {name: stack.enter_context(closing(kind(SOLVER, "mpi", ONE_THREAD))) for name, kind in KINDS.items()}
            iteration = jobs["plain"].measure(f"min(time_iterations({side}, 50) for _ in range(3))")
            young, settling, timed = (
                f"time_iterations({side}, {max(1, round(seconds / iteration))})"
                for seconds in (YOUNG_SECONDS, SETTLING_SECONDS, ROUND_SECONDS)
            )
            jobs["record"].measure(young)
            ways = {name: functools.partial(job.measure, f"({settling}, {timed})[1]") for name, job in jobs.items()}
            for name, seconds in interleave(ways, rounds).items():
                samples[name] += seconds
    report(f"an iteration on {side} x {side} points, {starts * rounds} rounds of {duration(ROUND_SECONDS)}", samples)
    return statistics.median(samples["plain"])


def compare_jobs(side, iterations, seconds):
    """Time fresh jobs, from the start of mpiexec to its end."""

    def time_job(way):
        return run_job(f"{SOLVER}\ntime_iterations({side}, {iterations})", way, "mpi", env=ONE_THREAD).seconds

    ways = {way: functools.partial(time_job, way) for way in ("plain", "record")}
    samples = interleave_for(seconds, ways)
    report(f"a job of {iterations:,} iterations on {side} x {side} points, {len(samples['plain'])} rounds", samples)
