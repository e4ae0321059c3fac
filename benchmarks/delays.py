"""What the sums for delays cost an agent, and their judgement a report."""

import random
import time

import msgspec
import numpy as np

from allranks.diagnosis.delays.judgement import judge_timings
from allranks.trace.cell import EVENT
from allranks.trace.records import NOBODY, Kind, State
from allranks.trace.tables import Tables
from allranks.trace.timing.stored import pack_timing, unpack_timing
from allranks.trace.timing.sums import TimingSums
from benchmarks.measuring import duration
from tests.delays.simulation import Reduce, Simulation, Work
from tests.made_up import EPOCH

BLOCKS = 30


def calls(count, after):
    """Records of five collectives in a loop, which take some microseconds each."""
    events = np.zeros(count, EVENT)
    times = after + np.random.default_rng(after).integers(1500, 2500, 2 * count).cumsum()
    events["start"] = events["entered"] = times[0::2]
    events["end"], events["site"] = times[1::2], (np.arange(count) % 5 + 1) << 32
    events["kind"], events["state"], events["peer"] = Kind.COLLECTIVE, State.DONE, NOBODY
    return events


def time_sums(count):
    sums, now, spent = TimingSums(1, 0, Tables()), EPOCH, 0.0
    for _ in range(BLOCKS):
        events = calls(count, now)
        now = int(events["end"][-1])
        began = time.thread_time()
        sums.add(events)
        spent += time.thread_time() - began
    print(f"Adding {count:,} records: {duration(spent / BLOCKS)}, or {spent / BLOCKS / count * 1e9:,.0f} ns for each")


def time_judgement(size):
    def program(rank):
        for _ in range(100):
            for line in range(1, 21):
                yield Work(0.005 + 0.02 * (rank == 1 and line == 8), line)
            yield Reduce(30)

    job, chance = Simulation(2, program), random.Random(0)
    healthy = job.timing(0)
    files = [pack_timing(msgspec.structs.replace(healthy, own=chance.gauss(healthy.own, 0.02))) for _ in range(size)]
    files[size // 2] = pack_timing(job.timing(1))
    began = time.thread_time()
    [holdup] = judge_timings(dict(enumerate(map(unpack_timing, files))), {}).holdups
    assert list(holdup.ranks) == [size // 2]
    print(
        f"Decoding and judging {size:,} ranks' sums of {len(files[0]):,} bytes: {duration(time.thread_time() - began)}"
    )


def main():
    for count in (10, 20_000):
        time_sums(count)
    for size in (1024, 16_384):
        time_judgement(size)
