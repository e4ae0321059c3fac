"""Conjugate gradients in mpi4py under `record`, with a halo exchange and two reductions an iteration."""

from contextlib import closing
from pathlib import Path

from benchmarks.jobs import Plain, Recorded
from benchmarks.measuring import interleave, report, run_job

SOLVER = Path(__file__).with_name("conjugate_gradients.py").read_text()
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # the ranks fill both cores


def main():
    time_iterations()
    time_whole_jobs()


def time_iterations(rounds=41):
    """Many short rounds resolve more than a few long ones. A recorded job's agents run, and count, in its rounds."""
    with (
        closing(Plain(SOLVER, "mpi", ONE_THREAD)) as plain,
        closing(Plain(SOLVER, "mpi", ONE_THREAD)) as control,
        closing(Recorded(SOLVER, "mpi", ONE_THREAD)) as recorded,
    ):
        jobs = {"plain": plain, "control": control, "record": recorded}
        for side, solves, iterations in ((1024, 1, 100), (256, 2, 500), (64, 20, 150)):
            expression = f"seconds_for({solves}, {side}, {iterations}) / {solves * iterations}"
            ways = {name: lambda job=job, expression=expression: job.measure(expression) for name, job in jobs.items()}
            report(f"An iteration on {side} x {side} points", interleave(ways, rounds))


def time_whole_jobs(rounds=21):
    script = f"{SOLVER}\nassert solve(1024, 10_000)[1]"
    ways = {"plain": "plain", "control": "plain", "record": "record"}
    variants = {name: lambda way=way: run_job(script, way, "mpi", env=ONE_THREAD).seconds for name, way in ways.items()}
    report("The whole job on 1024 x 1024 points, from mpiexec's start to its end", interleave(variants, rounds))
