"""What sampling costs: the rank's CPU time with and without it, and the sampler's own, when a job is young and old."""

import json
import math
import os
import subprocess
import sys
import threading
import time
from unittest import mock

from allranks.agent.sampling import pace
from allranks.agent.sampling.sampler import Sampler
from allranks.agent.stacks import UsersSources
from allranks.trace.records import TABLES
from benchmarks.measuring import duration, interleave, ratio

ROUNDS = 41
OLD_SECONDS = 3
STACKS = {"12 frames": (12, 0), "200 frames": (200, 0), "12 frames, waiting for one of 100 threads": (12, 100)}

# For each line of input it takes 50 steps of a millisecond or so, which allocate enough to keep the collector busy.
RANK = """
import gc, json, sys, time
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Thread, get_ident
from allranks.protocol.checks import Checks
from allranks.rank.probes.tracer import Tracer
from allranks.trace.entries.cells import Begin
from allranks.trace.records import Kind, State

depth, threads = map(int, sys.argv[1:])
tracer, pool = Tracer(), ThreadPoolExecutor(1)
tracer.install()
callbacks = list(gc.callbacks)
for _ in range(threads - 1):
    Thread(target=Event().wait, daemon=True).start()

def work():
    return len([[number, str(number)] for number in range(8000)])

def step(depth):
    if depth:
        return step(depth - 1)
    pool.submit(work).result() if threads else work()
    tracer.recorder.ring.append(Kind.COLLECTIVE, State.DONE, 0, 1, 0, 0, thread=get_ident())

gc.freeze()
tracer.begin(Begin(1, time.time_ns(), "rank"), Checks(guard=False))
print(json.dumps(tracer.recorder.fds), flush=True)
for line in sys.stdin:
    gc.callbacks[:] = callbacks if line == "sampled\\n" else []
    gc.collect()
    began = time.process_time()
    for _ in range(50):
        step(depth - 3)
    print(time.process_time() - began, flush=True)
"""


class PausingSampler(Sampler):
    """One that takes no CPU time at all while it is off."""

    def __init__(self, pid, fds):
        super().__init__(pid, fds, UsersSources(fds[TABLES]))
        self.is_on = threading.Event()

    def sample(self, now, seconds):
        self.is_on.wait()
        return super().sample(now, seconds)


def measure(title, rank):
    names = json.loads(rank.stdout.readline())
    fds = {name: os.open(f"/proc/{rank.pid}/fd/{fd}", os.O_RDONLY) for name, fd in names.items()}
    sampler = PausingSampler(rank.pid, fds)
    feed = sampler.subscribe()
    sampler.start()

    def cpu_of_rank(variant):
        print(variant, file=rank.stdin, flush=True)
        return float(rank.stdout.readline())

    def sampled():
        sampler.is_on.set()
        seconds = cpu_of_rank("sampled")
        sampler.is_on.clear()
        return seconds

    def own_cost(seconds):
        """The CPU time of all but this thread, with that of py-spy."""
        feed.take()
        began, cpu = time.monotonic(), cpu_of_sampler()
        sampler.is_on.set()
        while time.monotonic() - began < seconds:
            cpu_of_rank("sampled")
        sampler.is_on.clear()
        cpu, seconds, count = cpu_of_sampler() - cpu, time.monotonic() - began, len(feed.take())
        return f"{cpu / seconds:.2%} of a core, for {count / seconds:.0f} samples a second at {duration(cpu / count)}"

    with mock.patch.object(pace, "_YOUNG_SECONDS", math.inf):
        rounds = interleave({"plain": lambda: cpu_of_rank("plain"), "sampled": sampled}, ROUNDS)
        print(f"{title}: the rank's CPU time in a young job is {ratio(rounds['sampled'], rounds['plain'])}")
        print(f"    the sampler of a young job: {own_cost(1)}")
    with mock.patch.object(pace, "_YOUNG_SECONDS", 1e-9):
        print(f"    of an old job: {own_cost(OLD_SECONDS)}", flush=True)


def cpu_of_sampler():
    times = os.times()
    return time.process_time() - time.thread_time() + times.children_user + times.children_system


def main():
    for title, (depth, threads) in STACKS.items():
        command = [sys.executable, "-c", RANK, str(depth), str(threads)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as rank:
            measure(title, rank)
