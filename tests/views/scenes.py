"""Made-up cells that the tests and the benchmark of the views share."""

import dataclasses

import msgspec
import numpy as np

from allranks import ranges
from allranks.diagnosis.divergence.readings import ConditionValue
from allranks.diagnosis.divergence.why import Reason
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Side
from allranks.diagnosis.findings import Finding, Verdict, Waiting
from allranks.diagnosis.numbers.outcome import FirstDifference, Point, RunComparison
from allranks.diagnosis.state.stacks import MergedStack
from allranks.trace.cause import Cause
from allranks.trace.cell import Pair
from allranks.trace.entries.base import Frame
from allranks.trace.entries.memory import Gain, MemoryGains
from allranks.trace.entries.process import Stack, Thread
from allranks.trace.entries.timing import Spent, Spot
from allranks.trace.records import Kind, State
from allranks.trace.tables import Group
from tests.delays.simulation import Reduce, Simulation, Work, frame
from tests.made_up import EPOCH, MILLISECOND, Job, memory_samples

HOSTILE = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1><b>\"$a$'\x1b[31m"
SPELLED = HOSTILE.replace("\x1b", "\\x1b")


def extra_norm(steps=3, size=3):
    """After steps of two collectives, rank 1 reduces alone on line 5, while the others go on to line 3."""
    job = Job(size)
    job.tables.sources["train.py"] = "import jax\nstep = jax.jit(f)\nx = step(x)\nx = solve(x)\nprint(norm(x))\n"
    job.compile(job.all, line=2)
    for _ in range(steps):
        job.launch(job.all, line=3).launch(job.all, "all-gather", "f32[6,4]", name="solve", line=4)
    job.compile([1], "norm", "x was f32[4], is f32[5]", line=5)
    job.launch([1], shape="f32[]", name="norm", line=5, state=State.ENTERED)
    return job.launch(set(job.all) - {1}, line=3, state=State.ENTERED).cell(after=60)


def training(size, events):
    """`extra_norm` at any size, with about `events` records a rank, each of its own length and with a wait."""
    cell = extra_norm((events - 1) // 2)
    (group,) = cell.tables.groups
    cell.tables.groups[group] = Group(f"0-{size - 1}")
    random, ranks = np.random.default_rng(0), {}
    for rank in range(size):
        seen = cell.ranks[1 if rank == 1 else 0]
        records = seen.events.copy()
        records["entered"] += random.integers(1, MILLISECOND // 4, len(records)) * (records["kind"] == Kind.COLLECTIVE)
        records["end"] += random.integers(0, MILLISECOND // 4, len(records)) * (records["end"] > 0)
        ranks[rank] = dataclasses.replace(seen, rank=rank, events=records)
    return dataclasses.replace(cell, size=size, ranks=ranks, guard=True)


def under_way(update, size=3):
    """A healthy loop, as successive updates catch it: each time the ranks stand somewhere else."""
    job = Job(size)
    job.tables.sources["train.py"] = "x = step(x)\n" * 100
    job.compile(job.all)
    for _ in range(20 + update):
        job.launch(job.all, line=3)
    ahead = [[], [0], job.all[1:], job.all][update % 4]
    job.launch(ahead, line=3, state=State.HELD)
    frames = tuple(Frame("train.py", line, "load", "queue.get()") for line in range(7, 19))
    job.set(ahead, stack=Stack(EPOCH, (Thread("MainThread", True, frames),)))
    return job.cell(after=1 + update / 100)


SLOW_SOURCE = "".join(f"    work{line}()\n" for line in range(1, 21))


def slow_loader(size, late=(1,), growing=(), steps=50):
    """Each step takes 0.1 s on line 1 and 0.04 s on line 8, but there the `late` ranks take 0.08 s more.

    All ranks have a host each, with a limit of 4 GB. The `growing` ones keep 0.1 GB a second on line 12.
    """

    def program(rank):
        for _ in range(steps):
            yield Work(0.1, 1, Spent.COMPUTING)
            yield Work(0.12 if rank == 1 and late else 0.04, 8)
            yield Reduce()

    # Of the ranks that are simulated, one stands for all late ones and the other for the rest.
    simulation = Simulation(min(size, 2), program)
    cell, seconds = simulation.cell(), simulation.seconds
    cell.tables.sources["train.py"] = SLOW_SOURCE
    (group,) = cell.tables.groups
    cell.tables.groups[group] = Group(ranges.spell(range(size)))
    levels = [memory_samples(lambda _, rank=rank: 5e8 + 2e7 * rank, seconds, limit=4e9) for rank in range(4)]
    leak = memory_samples(lambda time: 5e8 + 1e8 * time, seconds, limit=4e9)
    ranks = {}
    for rank in range(size):
        seen = cell.ranks[int(rank in late)]
        samples = leak if rank in growing else levels[rank % 4]
        samples = [msgspec.structs.replace(each, time=each.time + seen.origin - EPOCH) for each in samples]
        gains = [MemoryGains(seen.now, seen.origin, (Gain(frame(12), 10**9),))]
        ranks[rank] = dataclasses.replace(seen, rank=rank, host=f"node-{rank}", host_memory=samples, memory_gains=gains)
    return dataclasses.replace(cell, size=size, ranks=ranks)


def hostile_delay():
    """`slow_loader` with markup as every file, function, line of code, thread and host."""
    cell = slow_loader(2, growing=[0])
    place = Frame(HOSTILE, 1, HOSTILE, HOSTILE)
    spot = Spot(place, Spent.WAITING, awaited=HOSTILE, awaited_at=place)
    for rank, seen in cell.ranks.items():
        sampled = [msgspec.structs.replace(each, spot=spot) for each in seen.timing.sampled]
        seen.timing = msgspec.structs.replace(seen.timing, sampled=tuple(sampled))
        seen.memory_gains = [MemoryGains(seen.now, seen.origin, (Gain(place, 10**9),))]
        seen.host = f"{HOSTILE}{rank}"
    return cell


def compared(comparison):
    """The cell and the verdict of two runs whose numbers compare so."""
    cell = dataclasses.replace(slow_loader(2, steps=3), name="In[5]")
    cell = dataclasses.replace(cell, pair=Pair(dataclasses.replace(cell, name="In[4]")))
    evidence = Evidence(cell)
    vars(evidence)["comparison"] = comparison
    findings = ()
    if difference := comparison.difference:
        findings = (Finding(**vars(difference.words), cause=Cause.DIFFERS, culprits=(), site=difference.site),)
    return cell, Verdict(evidence, findings, tuple(comparison.notes), loose_end=comparison.loose_end)


def wrong_sum(launches=20, first=9, leaves=2):
    """The launches on line 20 agree, at first to the last bit, until a psum on line 8 doubles each second result."""
    calls = []
    for number in range(1, launches + 1):
        gap = 0.5 if number >= first else 1e-7 * (number > 2)
        calls.append(Point(f"launch {number} of step", frame(20), gap, 1e-5, "f32[4]"))
    inputs = [Point(f"params[{leaf}]", frame(20), 1e-7, 1e-6, "f32[4]") for leaf in range(leaves)]
    results = []
    for leaf in range(leaves):
        results.append(Point(f"result[{leaf}]", frame(20), 0.5 * (leaf % 2), 1e-5, "f32[4]", is_blamed=bool(leaf % 2)))
    operations = [
        Point("dot_general", frame(7), 0, 1e-6, "f32[4]"),
        Point("psum", frame(8), 0.5, 1e-6, "f32[4]", is_blamed=True),
        Point("sub", frame(9), 0.01, 1e-6, "f32[4]"),
    ]
    title = f"launch {first} of step"
    words = Explanation(f"the runs first differ in {title}, in psum", ())
    difference = FirstDifference(words, frame(8), title, inputs=inputs, results=results, operations=operations)
    return RunComparison(("1 device", "4"), difference=difference, calls=calls)


def hostile_comparison():
    """Markup as every name, shape and place."""
    place = Frame(HOSTILE, 1, HOSTILE, HOSTILE)
    points = [Point(HOSTILE, place, 0.5, 1e-6, HOSTILE, is_blamed=True)]
    words = Explanation(HOSTILE, (), (HOSTILE,), HOSTILE)
    difference = FirstDifference(words, place, HOSTILE, inputs=points, results=points, operations=points)
    return RunComparison((HOSTILE, HOSTILE), difference=difference, calls=points)


def hostile():
    """Markup, quotes and a terminal escape wherever a user's text can stand."""
    job = Job(2)
    job.compile(job.all, HOSTILE, HOSTILE).launch(job.all, HOSTILE, HOSTILE, name=HOSTILE, group=HOSTILE)
    cell = dataclasses.replace(job.cell(), name=HOSTILE)
    place = Frame("train.py", 1, HOSTILE, HOSTILE)
    cell.tables.sources["train.py"] = HOSTILE
    sides = tuple(Side((rank,), HOSTILE, HOSTILE, place, (HOSTILE,)) for rank in job.all)
    stacks = (MergedStack((0,), HOSTILE, (place, Frame(HOSTILE, 1))),)
    marks = dict.fromkeys(job.all, EPOCH + 2 * MILLISECOND)
    reason = Reason((0, 1), [ConditionValue(HOSTILE, {0: HOSTILE, 1: "1"})], place)
    facts = {"cause": Cause.ORDER, "culprits": (0,), "site": place, "stacks": stacks, "marks": marks, "reason": reason}
    finding = Finding(HOSTILE, sides, (HOSTILE,), HOSTILE, **facts)
    waiting = Waiting((1,), (0,), HOSTILE, place, 1.0, 1.0)
    return cell, Verdict(Evidence(cell), (finding,), (HOSTILE,), waiting=(waiting,))
