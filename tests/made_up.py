"""Build the trace of a cell by hand, for the rules and the views."""

import numpy as np

from allranks import ranges
from allranks.trace.cell import EVENT, Cell, RankCell
from allranks.trace.entries.base import Frame
from allranks.trace.entries.cells import Error, Return
from allranks.trace.entries.memory import HostMemory, LimitOf, MemoryLimit
from allranks.trace.entries.process import Death
from allranks.trace.records import NOBODY, Flag, Kind, State, digest, extend
from allranks.trace.tables import Collective, Group, Operation, Site, Tables
from allranks.trace.writing.memory_series import MemorySeries

MILLISECOND = 10**6
EPOCH = 1_700_000_000 * 10**9


def memory_samples(
    level, seconds, *, calls_per_second=10, limit=16e9, of=LimitOf.GROUP, others=lambda time: 0, kind=HostMemory
):
    """What the trace keeps of a rank that uses `level(time)` bytes, under a limit of which `others(time)` take some."""
    series, samples = MemorySeries(kind, EPOCH), []
    for time in np.linspace(0, seconds, min(int(seconds * 50), 10_000) + 1).tolist():
        now, used = EPOCH + int(time * 1e9), int(level(time))
        if series.see(now, used):
            counted = None if of == LimitOf.JOB else used + int(others(time))
            limits = (MemoryLimit(of, int(limit), counted),)
            samples.append(series.sample(now, used, int(time * calls_per_second), limits))
    return samples


class Job:
    """Each method adds one record to each of the given ranks, and returns the job."""

    def __init__(self, size, **options):
        self.size, self.options = size, options
        self.all = range(size)
        self.tables = Tables()
        self.rows = {rank: [] for rank in self.all}
        self.fields = {rank: {} for rank in self.all}
        self.positions = {}

    def launch(self, ranks, kind="all-reduce", shape="f32[4]", *, name="step", program=0, flags=0, **record):
        collectives = (Collective(kind, shape, "sum"),)
        operation = Operation(name, collectives, program=digest(kind, shape, program), arguments=(f"x: {shape}",))
        signature = digest(operation.program, record.get("label"))
        return self.add(ranks, Kind.COLLECTIVE, operation, signature=signature, flags=flags | Flag.LAUNCH, **record)

    def mpi(self, ranks, name="Allreduce", count=4, *, dtype="f32", reduction="SUM", peer=NOBODY, **record):
        operation = Operation(name, dtype=dtype, reduction=reduction)
        fields = {"signature": digest(name, count, reduction, peer), "element": digest(dtype) % 2**32 if dtype else 0}
        return self.add(ranks, Kind.COLLECTIVE, operation, count=count, peer=peer, **fields, **record)

    def barrier(self, ranks, name, **record):
        return self.add(ranks, Kind.BARRIER, Operation(f"barrier {name!r}"), group=name, **record)

    def send(self, rank, peer, tag=0, count=4, **record):
        operation = Operation("Send", dtype="f32")
        return self.add([rank], Kind.SEND, operation, peer=peer, tag=tag, count=count, element=1, **record)

    def receive(self, rank, peer, tag=0, count=4, **record):
        operation = Operation("Recv", dtype="f32")
        return self.add([rank], Kind.RECEIVE, operation, peer=peer, tag=tag, count=count, element=1, **record)

    def compile(self, ranks, name="step", reason="", **record):
        return self.add(ranks, Kind.COMPILE, Operation(name, reason=reason, user=True), **record)

    def add(self, ranks, kind, operation, *, line=1, operands=(), label="", members=None, group="", **record):
        frame = Frame("train.py", line, "<module>", f"x = f{line}(x)")
        site = self._intern(self.tables.sites, Site((frame,), tuple(operands), label))
        lane = self._intern(self.tables.groups, Group(ranges.spell(members or self.all), group))
        record = {"state": State.DONE, "peer": NOBODY, "device": NOBODY, "signature": 0, "cell": 1, **record}
        record.update(kind=kind, site=site, group=lane, operation=self._intern(self.tables.operations, operation))
        for rank in ranks:
            key = rank, lane, kind, record["peer"] if kind in (Kind.SEND, Kind.RECEIVE) else 0
            seq, chain = self.positions.get(key, (0, 0))
            self.positions[key] = seq + 1, extend(chain, record["signature"])
            serial = len(self.rows[rank]) + 1
            start = EPOCH + serial * MILLISECOND
            times = {"start": start, "entered": 0 if record["state"] == State.HELD else start}
            times["end"] = start + MILLISECOND // 2 if record["state"] >= State.DONE else 0
            self.rows[rank].append({"serial": serial, "seq": seq + 1, "chain": chain, **times, **record})
        return self

    def end(self, ranks=None):
        return self.set(self.all if ranks is None else ranks, returned=Return(1, EPOCH), ended=True)

    def raises(self, ranks, kind="ValueError", message="bad record", line=9):
        error = Error(kind, message, (Frame("train.py", line, "parse", "parse(record)"),), f"{kind}: {message}")
        return self.set(ranks, returned=Return(1, EPOCH, error), ended=True)

    def dies(self, ranks, how="killed by SIGKILL", after=0):
        return self.set(ranks, death=Death(EPOCH + int(after * 1e9), how))

    def set(self, ranks, **fields):
        for rank in ranks:
            self.fields[rank].update(fields)
        return self

    def cell(self, after=0.0):
        """The trace as it stands `after` seconds past the last record."""
        now = EPOCH + (max(map(len, self.rows.values())) + 1) * MILLISECOND + int(after * 1e9)
        seen = {}
        for rank, rows in self.rows.items():
            events = np.array([tuple(row.get(name, 0) for name in EVENT.names) for row in rows], EVENT)
            seen[rank] = RankCell(rank, events, now, origin=EPOCH, host="host", **self.fields[rank])
        return Cell(1, "train.py", self.size, seen, self.tables, **self.options)

    @staticmethod
    def _intern(table, entry):
        table[digest(entry)] = entry
        return digest(entry)
