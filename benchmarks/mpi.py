"""What the kit adds to small MPI calls: those of mpi4py, and an allreduce of mpi4jax in a jitted loop."""

import ast
import functools
import statistics
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.jobs import Plain, Recorded, Traced
from benchmarks.measuring import duration, interleave, median_with_interval, ratio, report, run_job

ROUNDS = 9
MPI4PY = Path(__file__).with_name("mpi_calls.py").read_text()
MPI4JAX = """
import time, jax, mpi4jax
from mpi4py import MPI

comm = MPI.COMM_WORLD
loop = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda i, x: mpi4jax.allreduce(x, MPI.MAX, comm=comm), x))

def mean_time(count):
    loop(1.0, 100).block_until_ready()
    began = time.perf_counter()
    loop(1.0, count).block_until_ready()
    return (time.perf_counter() - began) / count

mean_time(1)
"""


def main():
    time_mpi4py()
    time_large_messages()
    time_first_messages()
    time_mpi4jax()


def time_mpi4py(rounds=ROUNDS):
    """A cell stands for `allranks run` too, whose ranks have the same guard and agents."""
    with ExitStack() as jobs:
        plain, control, recorded, cell = (
            jobs.enter_context(closing(kind(MPI4PY, "mpi"))) for kind in (Plain, Plain, Recorded, Traced)
        )
        ways = {
            "plain": lambda: plain.measure("time_all()"),
            "control": lambda: control.measure("time_all()"),
            "record": lambda: recorded.measure("time_all()"),
            "cell with the guard": lambda: cell.measure("time_all()", guard=True),
        }
        samples = interleave(ways, rounds)
        ways = {
            "plain": lambda: plain.measure("per_call(reduce)"),
            "without --nans": lambda: cell.measure("per_call(reduce)", guard=True),
            "with --nans": lambda: cell.measure("per_call(reduce)", guard=True, nans=True),
        }
        with_nans = interleave(ways, rounds)
    print(f"Time added to one call of mpi4py, 12 frames deep, and the ratio to plain processes, in {rounds} rounds")
    for name in samples["plain"][0]:
        print_row(name, _column(samples, name))
    report("Allreduce in a cell with the guard", with_nans)


def print_row(name, samples):
    plain = samples.pop("plain")
    print(f"{name}: plain {duration(statistics.median(plain))}")
    for way, values in samples.items():
        added, _, _ = median_with_interval([value - base for value, base in zip(values, plain)])
        print(f"    {way}: {added * 1e6:+.2f} us, {ratio(values, plain)}")


def time_large_messages(rounds=ROUNDS):
    """A suspended job saves up time for copying variables, which the first of two passes uses up."""
    with closing(Plain(MPI4PY, "mpi")) as plain, closing(Recorded(MPI4PY, "mpi")) as recorded:
        for size in (64_000, 16_000_000):
            twice = f"[time_large_exchanges({size}) for _ in range(2)][1]"
            ways = {
                "plain": functools.partial(plain.measure, twice),
                "record": functools.partial(recorded.measure, twice),
            }
            report(f"Irecv, Isend and Waitall of {size:,} bytes", interleave(ways, rounds))


def time_first_messages(rounds=ROUNDS):
    """Each round has fresh jobs, so that all which happens only at the first calls counts."""

    def time_exchanges(way):
        script = f"{MPI4PY}\nseconds = time_first_exchanges(1_000_000)\nif comm.rank == 0: print(seconds)"
        return ast.literal_eval(run_job(script, way, "mpi").output)

    samples = interleave({way: functools.partial(time_exchanges, way) for way in ("plain", "record")}, rounds)
    for when in samples["plain"][0]:
        report(f"Irecv, Isend and Waitall of 1,000,000 bytes, {when}", _column(samples, when))


def _column(samples, name):
    return {way: [each[name] for each in results] for way, results in samples.items()}


def time_mpi4jax(rounds=ROUNDS):
    """Its own log is the peer. It needs no tool such as mpiP or Score-P to be built."""
    with (
        closing(Plain(MPI4JAX, "mpi")) as plain,
        closing(Recorded(MPI4JAX, "mpi")) as recorded,
        closing(Traced(MPI4JAX, "mpi")) as cell,
        closing(Plain(MPI4JAX, "mpi", {"MPI4JAX_DEBUG": "1"})) as logging,
    ):
        ways = {
            "plain": lambda: plain.measure("mean_time(20_000)"),
            "record": lambda: recorded.measure("mean_time(20_000)"),
            "cell without the guard": lambda: cell.measure("mean_time(20_000)", guard=False),
            "cell with the guard": lambda: cell.measure("mean_time(20_000)", guard=True),
            "MPI4JAX_DEBUG": lambda: logging.measure("mean_time(2000)"),
        }
        report("mpi4jax's allreduce in a jitted loop", interleave(ways, rounds))
