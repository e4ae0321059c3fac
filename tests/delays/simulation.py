"""Run made-up ranks on made-up clocks. A job's true length shows what it gains when a delay is taken out.

A program is a generator, which takes its rank and yields the steps below.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from allranks import ranges
from allranks.trace.cell import EVENT, Cell, RankCell
from allranks.trace.entries.base import Frame
from allranks.trace.entries.cells import Return
from allranks.trace.entries.timing import Spent, Spot
from allranks.trace.records import NOBODY, Flag, Kind, State, digest
from allranks.trace.tables import Group, Operation, Site, Tables
from allranks.trace.timing.profile import SpotSample
from allranks.trace.timing.sums import TimingSums
from tests.made_up import EPOCH

LATENCY = 1e-4
SAMPLE_SECONDS = 0.008
CORES = "0-127"


@dataclass
class Work:
    seconds: float
    line: int = 1
    spent: Spent = Spent.WAITING


@dataclass
class Compile:
    seconds: float
    line: int = 2


@dataclass
class Reduce:
    """A blocking collective. With a root, only that waits."""

    line: int = 20
    members: tuple = ()
    root: int = NOBODY


@dataclass
class Broadcast:
    """Its root waits for nobody."""

    root: int
    line: int = 25


@dataclass
class Send:
    peer: int
    line: int = 21
    is_synchronous: bool = False


@dataclass
class Receive:
    peer: int
    line: int = 22
    polls: bool = False


@dataclass
class Launch:
    """A program that works on the device, and then reduces. The host goes on."""

    seconds: float
    line: int = 23


@dataclass
class Read:
    """Wait for the latest launch."""

    line: int = 24


def frame(line):
    return Frame("train.py", line, f"f{line}", f"    work{line}()")


class Simulation:
    def __init__(self, size, program, seed=0):
        self.size, self.tables, self._random = size, Tables(), random.Random(seed)
        self.now = [0.0] * size
        self._records, self._spans = defaultdict(list), defaultdict(list)  # by rank
        self._times = defaultdict(list)  # by what happened, in order
        self._counts = Counter()
        self._launches = defaultdict(list)  # by rank: the start, the seconds and the line of each
        self._launch_ends = []
        self._run({rank: self._steps(rank, program(rank)) for rank in range(size)})
        self.seconds = max(self.now)

    def _run(self, running):
        while running:
            before = sum(self._counts.values()), len(running)
            for rank, steps in list(running.items()):
                if next(steps, "ended") == "ended":
                    del running[rank]
            assert before != (sum(self._counts.values()), len(running)), "the program hangs"

    def _steps(self, rank, program):
        """Carry out a rank's steps, and yield while one needs another rank."""
        for step in program:
            self._counts["steps"] += 1
            match step:
                case Work():
                    self._spend(rank, self.now[rank] + step.seconds, step.line, step.spent)
                case Compile():
                    self._record(rank, Kind.COMPILE, "step", step.line, self.now[rank], self.now[rank] + step.seconds)
                    self._spend(rank, self.now[rank] + step.seconds, step.line, Spent.COMPILING)
                case Reduce():
                    yield from self._reduce(rank, step)
                case Broadcast():
                    yield from self._broadcast(rank, step)
                case Send() | Receive():
                    yield from self._exchange(rank, step)
                case Launch():
                    self._launches[rank].append((self.now[rank], step.seconds, step.line))
                case Read():
                    yield from self._read(rank, step.line)
        yield from self._read(rank, line=0)
        for (start, _, line), end in zip(self._launches[rank], self._launch_ends):
            self._record(rank, Kind.COLLECTIVE, "step", line, start, end, flags=Flag.LAUNCH)

    def _reduce(self, rank, step):
        members = step.members or range(self.size)
        self._counts[rank, step.members] += 1
        arrivals = self._times[step.members, self._counts[rank, step.members]]
        arrivals.append(self.now[rank])
        end = self.now[rank] + LATENCY
        if step.root in (NOBODY, rank):
            while len(arrivals) < len(members):
                yield
            end = max(arrivals) + LATENCY
        self._record(rank, Kind.COLLECTIVE, "Allreduce", step.line, self.now[rank], end, members, peer=step.root)
        self.now[rank] = end

    def _broadcast(self, rank, step):
        sent = self._times["broadcast", step.root]
        if rank == step.root:
            sent.append(self.now[rank])
        number = self._counts[rank, "broadcast", step.root]
        while len(sent) <= number:
            yield
        self._counts[rank, "broadcast", step.root] += 1
        end = max(self.now[rank], sent[number]) + LATENCY
        self._record(rank, Kind.COLLECTIVE, "Bcast", step.line, self.now[rank], end, peer=step.root)
        self.now[rank] = end

    def _exchange(self, rank, step):
        is_send = isinstance(step, Send)
        own, other = self._times[rank, step.peer, is_send], self._times[step.peer, rank, not is_send]
        start = end = self.now[rank]
        own.append(start)
        if not is_send or step.is_synchronous:
            while len(other) < len(own):
                yield
            end = max(start, other[len(own) - 1])
        if not is_send and step.polls:
            self._spend(rank, end, step.line, Spent.WAITING, is_polling=True)
            start = end
        kind, name = (Kind.SEND, "Send") if is_send else (Kind.RECEIVE, "Recv")
        self.now[rank] = end + LATENCY
        self._record(rank, kind, name, step.line, start, self.now[rank], peer=step.peer)

    def _read(self, rank, line):
        count = len(self._launches[rank])
        while any(len(self._launches[other]) < count for other in range(self.size if count else 0)):
            yield
        for number in range(len(self._launch_ends), count):
            free = max(self._launch_ends, default=0)
            launches = [launches[number] for launches in self._launches.values()]
            self._launch_ends.append(max(max(start, free) + seconds for start, seconds, _ in launches) + LATENCY)
        if count:
            self._spend(rank, max(self.now[rank], self._launch_ends[count - 1]), line, Spent.DEVICE)

    def _spend(self, rank, until, line, spent, is_polling=False):
        self._spans[rank].append((self.now[rank], until, Spot(frame(line), spent), is_polling))
        self.now[rank] = until

    def _record(self, rank, kind, name, line, start, end, members=None, peer=NOBODY, flags=0):
        site, operation = line << 32, digest(name)
        group = digest(members or range(self.size))
        if site not in self.tables.sites or operation not in self.tables.operations or group not in self.tables.groups:
            self.tables.sites[site], self.tables.operations[operation] = Site((frame(line),)), Operation(name)
            self.tables.groups[group] = Group(ranges.spell(members or range(self.size)))
        self._counts[rank, group, kind, peer] += 1
        fields = {"kind": kind, "site": site, "operation": operation, "peer": peer, "flags": flags, "cell": 1}
        fields.update(start=self._clock(rank, start), entered=self._clock(rank, start), end=self._clock(rank, end))
        if kind != Kind.COMPILE:
            fields.update(group=group, seq=self._counts[rank, group, kind, peer])
        self._records[rank].append({**fields, "state": State.DONE, "device": NOBODY})

    def _clock(self, rank, seconds):
        """The hosts' clocks are hours apart."""
        return EPOCH + int((seconds + 3600 * (rank % 5)) * 1e9)

    def events(self, rank):
        rows = sorted(self._records[rank], key=lambda row: row["start"])
        events = np.array([tuple(row.get(name, 0) for name in EVENT.names) for row in rows], EVENT)
        events["serial"] = np.arange(1, len(rows) + 1)
        return events

    def samples(self, rank):
        samples, time, pause = [], 0.0, max(SAMPLE_SECONDS, self.seconds / 5000)
        for start, stop, spot, is_polling in self._spans[rank]:
            while time < stop:
                if time >= start:
                    samples.append(SpotSample(self._clock(rank, time), pause, spot, is_polling))
                time += pause * self._random.uniform(0.5, 1.5)
        return samples

    def timing(self, rank, block=1000, has_cpu_devices=False, cores=CORES):
        """What the rank's agent would store."""
        sums, events = TimingSums(1, rank, self.tables), self.events(rank)
        sums.add_samples(self.samples(rank))
        for (_, seconds, _), end in zip(self._launches[rank], self._launch_ends):
            sums.devices.add_reading(self._clock(rank, end), seconds)
        for first in range(0, len(events), block):
            sums.add(events[first : first + block])
        return sums.timing(has_cpu_devices=has_cpu_devices, cores=cores)

    def cell(self, *, has_sums=True, kept=None, **options):
        """The job's trace. Without sums it is one of an earlier release. Each ring keeps so many records."""
        ranks = {}
        for rank in range(self.size):
            events, now = self.events(rank), self._clock(rank, self.seconds)
            seen = RankCell(rank, events, now, self._clock(rank, 0), f"node-{rank // 2}", returned=Return(1, now))
            seen.ended = True
            if kept:
                seen.events, seen.overwritten = events[-kept:], True
            if has_sums:
                seen.timing = self.timing(rank, **options)
            ranks[rank] = seen
        return Cell(1, "train.py", self.size, ranks, self.tables)
