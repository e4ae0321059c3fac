"""Whether cost grows faster than the job, at sizes that only made-up ranks and programs can have."""

import itertools
import resource
import socket

from allranks.diagnosis import verdict
from allranks.guard.arbiter import Arbiter
from allranks.guard.protocol import REPLY, REQUEST, Answer, VoteRequest
from allranks.protocol.channel import LOOPBACK, connect
from allranks.rank.probes.hlo.collectives import collectives_in
from allranks.trace.records import State
from benchmarks.measuring import interleave, report, timed
from benchmarks.traces import chain_of_receives
from tests.made_up import Job


def main():
    chains = {f"{size:,} ranks": chain_of_receives(size) for size in (1024, 4096, 16_384)}
    report("a chain of waiting ranks", interleave({name: follow(cell) for name, cell in chains.items()}, 5))
    report("diagnosing open requests", interleave({"400, each with its tag": judge(400), "10x": judge(4000)}, 3))
    report("reading HLO", interleave({"1,000 collectives": parser(1000), "10x": parser(10_000)}, 5))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    report("one decision of the arbiter", interleave({"102 ranks": ballot(102), "1,024 ranks": ballot(1024)}, 21))


def follow(cell):
    def run():
        assert verdict.diagnose(cell).findings[0].culprits == (cell.size - 1,)

    return lambda: timed(run)


def judge(count):
    job = Job(2)
    for rank, tag in itertools.product(range(2), range(count)):
        job.receive(rank, 1 - rank, count + tag, state=State.ENTERED).send(rank, 1 - rank, tag, state=State.ENTERED)
    cell = job.cell(after=5)
    return lambda: timed(lambda: verdict.diagnose(cell))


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
