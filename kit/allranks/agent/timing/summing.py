"""Feed one cell's sums with the rank's records and samples, as they come."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np

from allranks.agent.entries import entries_with_ids
from allranks.agent.sampling.samples import SampleFeed
from allranks.agent.timing.spots import spot_sample
from allranks.trace import records
from allranks.trace.cell import Events
from allranks.trace.changes import JournalTail
from allranks.trace.reading.rings import RingReader, join, select
from allranks.trace.records import State
from allranks.trace.tables import Operation, Site, Tables
from allranks.trace.timing.sums import TimingSums
from allranks.trace.timing.threads import LoopThread

_MOST_OPEN = 1024  # records of one ring that are looked at again


class CallNames:
    """The part of the rank's tables by which its calls are named."""

    def __init__(self, fd: int) -> None:
        self._journal = JournalTail(records.TABLES, fd)
        self.tables = Tables()

    def catch_up(self) -> None:
        """Keep only a name and a line of each new entry, since programs and whole stacks are large."""
        changes = self._journal.changes()
        for key, operation in entries_with_ids(changes, Operation):
            self.tables.operations[key] = Operation(operation.name)
        for key, site in entries_with_ids(changes, Site):
            self.tables.sites[key] = Site(site.frames[:1], jax_function=site.jax_function, callee=site.callee)


class _FinishedRecords:
    """Gives each record of a running rank's ring once, when it is over."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._open: list[int] = []  # serials
        self.count = 0  # of the records that have been read
        self.has_missed_some = False  # in the last reading

    def read(self) -> Events:
        ring = RingReader(lambda offset, length: os.pread(self._fd, length, offset), lambda: os.fstat(self._fd).st_size)
        new = ring.read(self.count + 1, ring.count + 1)
        self.has_missed_some = False
        if len(new):
            self.has_missed_some = int(new["serial"][0]) > self.count + 1
            self.count = int(new["serial"][-1])
        events = new
        if self._open:
            events = join([*(ring.read(run[0], run[-1] + 1) for run in _runs(self._open)), new])
        is_open = events["state"] < State.DONE
        self._open = events["serial"][is_open][-_MOST_OPEN:].tolist()
        if len(events) and is_open[-1] and not is_open[:-1].any():  # which is usual, and needs no copy
            return events[:-1]
        return select(events, ~is_open)


def _runs(serials: list[int]) -> list[list[int]]:
    """Split them where they do not follow each other. Open requests mostly do, and are then read at once."""
    gaps = np.flatnonzero(np.diff(serials) != 1) + 1
    return [run.tolist() for run in np.split(np.array(serials), gaps)]


class CellSumming:
    """`fds` has the descriptors of the rank's files, by name."""

    def __init__(self, cell: int, rank: int, fds: Mapping[str, int], names: CallNames) -> None:
        self._cell, self._rank, self._names = cell, rank, names
        self._thread = LoopThread()
        self._rings = [_FinishedRecords(fds[name]) for name in records.RINGS[:2]]
        self.sums = TimingSums(cell, rank, names.tables)

    def skip_records(self) -> None:
        for ring in self._rings:
            ring.read()

    def add(self, feed: SampleFeed, *, has_jax: bool) -> None:
        """Add what is new. The records are read first, so that their names and samples cannot be missing."""
        new = [ring.read() for ring in self._rings]
        parts = [part for part in new if len(part)]
        self._names.catch_up()
        events = None
        if parts:
            events = parts[0] if len(parts) == 1 else join(parts)
            events = self._thread.pick(select(events, np.asarray(events["cell"] == self._cell)))
            if self._thread.was_mistaken:
                self.sums = TimingSums(self._cell, self._rank, self._names.tables)
        self._add_samples(feed, has_jax)
        if events is not None:
            self.sums.add(events, follows_loss=any(ring.has_missed_some for ring in self._rings))

    def _add_samples(self, feed: SampleFeed, has_jax: bool) -> None:
        samples = [sample for sample in feed.take() if sample.cell == self._cell]
        has_mpi = self._rings[1].count > 0
        self.sums.add_samples(spot_sample(sample, has_jax=has_jax, has_mpi=has_mpi) for sample in samples)
        for sample in samples:
            if sample.device_seconds is not None:
                self.sums.devices.add_reading(sample.time, sample.device_seconds)
