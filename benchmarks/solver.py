"""Conjugate gradients in mpi4py under `record`, with a halo exchange and two reductions an iteration."""

import functools
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.jobs import WITHOUT_SAVINGS, Plain, Recorded
from benchmarks.measuring import duration, interleave, report, timed

SOLVER = Path(__file__).with_name("conjugate_gradients.py").read_text() + WITHOUT_SAVINGS
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # the ranks fill both cores
KINDS = {"plain": Plain, "plain again, as a control": Plain, "record": Recorded}
TURN_SECONDS = 1.0  # a suspended agent finds all its timers due, and the longest run for a second


class WithNumbers(Recorded):
    starter = (*Recorded.starter, "--numbers")


def main():
    compare(side=1024, starts=3, turns=10)
    compare(side=256, starts=1, turns=5)
    compare_numbers(turns=7)


def compare(side, starts, turns):
    """Let fresh jobs take turns from their first iteration to their last, so that changes of speed fall on all.

    They are started several times, since a process keeps its luck with the layout of its memory.
    """
    iterations, start_and_exit, whole = defaultdict(list), defaultdict(list), defaultdict(list)
    count = _iterations_in_a_turn(side)
    for _ in range(starts):
        with ExitStack() as stack:
            jobs, fixed = {}, {}
            for name, kind in KINDS.items():
                began = time.perf_counter()
                jobs[name] = stack.enter_context(closing(kind(SOLVER, "mpi", ONE_THREAD)))
                fixed[name] = time.perf_counter() - began
            turn = f"next_turn(time_iterations, {side}, {count})"
            ways = {name: functools.partial(job.measure, turn) for name, job in jobs.items()}
            for name, seconds in interleave(ways, turns).items():
                fixed[name] += timed(jobs[name].finish)
                iterations[name] += seconds
                start_and_exit[name].append(fixed[name])
                whole[name].append(fixed[name] + count * sum(seconds))
    report(f"an iteration on {side} x {side} points, {starts * turns} turns of {duration(TURN_SECONDS)}", iterations)
    report("start and exit", start_and_exit)
    report(f"the whole job of {turns * count:,} iterations, {starts} rounds", whole)


def compare_numbers(turns):
    """What `record --numbers` costs, which sketches both reductions of an iteration."""
    with ExitStack() as stack:
        jobs = {}
        for name, kind in {"plain": Plain, "record": Recorded, "record --numbers": WithNumbers}.items():
            jobs[name] = stack.enter_context(closing(kind(SOLVER, "mpi", ONE_THREAD)))
        for side, count in ((1024, 100), (256, 1000)):
            turn = f"time_iterations({side}, {count})"
            ways = {name: functools.partial(job.measure, turn) for name, job in jobs.items()}
            report(f"an iteration on {side} x {side} points, {turns} turns of {count:,}", interleave(ways, turns))


def _iterations_in_a_turn(side):
    with closing(Plain(SOLVER, "mpi", ONE_THREAD)) as job:
        return round(TURN_SECONDS / job.measure(f"min(time_iterations({side}, 100) for _ in range(4))"))
