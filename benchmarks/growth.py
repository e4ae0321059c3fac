"""Whether cost grows faster than the job."""

import itertools
import resource
import socket
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import psutil

from allranks.diagnosis import verdict
from allranks.guard.arbiter import Arbiter
from allranks.guard.protocol import REPLY, REQUEST, Answer, VoteRequest
from allranks.protocol.channel import LOOPBACK, connect
from allranks.rank.probes.hlo.collectives import collectives_in
from benchmarks.diagnosis import diagnose
from benchmarks.measuring import duration, interleave, report, timed
from benchmarks.traces import chain_of_receives, write_ours
from tests.ranks import Pool

MPI_QUARTER = """
import jax, mpi4jax
loop = jax.jit(lambda x: jax.lax.fori_loop(0, 250_000, lambda i, x: mpi4jax.allreduce(x, MPI.MAX, comm=comm), x))
loop(1.0).block_until_ready();
"""


def main():
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"100 ranks x 2,000 events": (100, 2000), "10x ranks": (1000, 2000), "10x events": (100, 20_000)}
        paths = {name: write_ours(Path(scratch, name), *size) for name, size in sizes.items()}
        report(
            "diagnosis",
            interleave({name: lambda p=path: timed(lambda: diagnose(p)) for name, path in paths.items()}, 5),
        )
    chains = {f"{size:,} ranks": chain_of_receives(size) for size in (1024, 4096, 16_384)}
    report("a chain of waiting ranks", interleave({name: follow(cell) for name, cell in chains.items()}, 5))
    report("reading HLO", interleave({"1,000 collectives": parser(1000), "10x": parser(10_000)}, 5))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    report("one decision of the arbiter", interleave({"102 ranks": ballot(102), "1,024 ranks": ballot(1024)}, 21))
    with closing(Pool()) as pool:
        long_notebook(pool.get(2))
        print("MPI collectives")
        many_steps(pool.get(2, "mpi"), MPI_QUARTER, 250_000)
        print("JAX launches, over two devices of one rank")
        many_steps(pool.get(1, devices=2), "for _ in range(100_000): x.sum().block_until_ready()", 100_000)
        ranks = []
        started = timed(lambda: ranks.append(pool.get(16)))
        verdict = ranks[0].run("x.sum()\nif rank != 11: x.max()")
        print(f"16 JAX ranks: up in {duration(started)}; {verdict.summary}")


def follow(cell):
    def run():
        assert verdict.diagnose(cell).findings[0].culprits == (cell.size - 1,)

    return lambda: timed(run)


def parser(count):
    lines = (f"  %r{n} = f32[4]{{0}} all-reduce(%p), channel_id={n}, replica_groups=[2,4]<=[8]\n" for n in range(count))
    text = f"HloModule m, num_partitions=8\n\nENTRY %main (p: f32[4]) -> f32[4] {{\n{''.join(lines)}}}\n"
    assert len(collectives_in(text, 8)) == count
    return lambda: timed(lambda: collectives_in(text, 8))


def ballot(size):
    """One thread plays all the ranks, over real connections."""
    address, positions = (LOOPBACK, Arbiter(LOOPBACK, "key").port), itertools.count(1)
    channels = [connect(address, "key") for _ in range(size)]

    def vote():
        seq = next(positions)
        for rank, channel in enumerate(channels):
            channel.socket.sendall(REQUEST.pack(VoteRequest.LAUNCH, rank, size, 1, seq, 7, seq, 5, 0, 0))
        assert all(c.socket.recv(REPLY.size, socket.MSG_WAITALL) == REPLY.pack(seq, Answer.GO, 0) for c in channels)

    return lambda: timed(vote)


def long_notebook(ranks):
    times = [timed(lambda n=n: ranks.healthy(f"y = x.sum() + {n}")) for n in range(500)]
    early, late = (duration(statistics.median(part)) for part in (times[25:50], times[-25:]))
    print(f"a cell of a long notebook: {early} at cell 50, {late} at cell 500")


def many_steps(ranks, quarter, steps):
    def footprint():
        rank = psutil.Process(ranks.session.ranks.surveys[0].pid)
        disk = sum(path.stat().st_size for path in ranks.session.ranks.hub.scratch.rglob("*"))
        theirs, ours = (process.memory_info().rss >> 20 for process in (rank, psutil.Process()))
        return f"rank {theirs} MiB, notebook {ours} MiB, disk {disk >> 10} KiB"

    for number in range(1, 5):
        ranks.healthy(quarter, guard=False)
        if number in (1, 4):
            print(f"    after {steps * number:,}: {footprint()}", flush=True)
