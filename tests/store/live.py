"""A rank without a process: real rings and journals, and what an agent makes of them."""

import random
import time
from types import SimpleNamespace

from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.trace_copy import open_copy
from allranks.protocol.rank import StartRecording
from allranks.trace import records
from allranks.trace.changes import Tail
from allranks.trace.entries.cells import Begin
from allranks.trace.entries.process import Identity
from allranks.trace.records import Kind, State
from allranks.trace.writing.live import Journal, Ring


class LiveFiles:
    def __init__(self, capacity=records.CAPACITY):
        self.rings = {name: Ring(capacity) for name in records.RINGS}
        self.status, self.tables = Journal(), Journal()
        self.fds = {name: ring.fd for name, ring in self.rings.items()}
        self.fds |= {records.STATUS: self.status.fd, records.TABLES: self.tables.fd}
        self.tail = Tail(self.fds)
        self.dice = random.Random(0)

    def call(self, times, state=State.DONE):
        ring = self.rings[records.RINGS[0]]
        for _ in range(times):
            chain = self.dice.getrandbits(64)
            serial = ring.append(Kind.COLLECTIVE, State.ENTERED, 0, 1, 1, 1, seq=ring.count + 1, chain=chain)
            ring.advance(serial, state)


class CopiedRank(LiveFiles):
    """The only rank of a job, whose trace is copied to `out`."""

    def __init__(self, out):
        super().__init__()
        self.milestones = Milestones()
        self.watch = SimpleNamespace(fds=self.fds, tail=self.tail, status=self.status)
        self.watch.dead = self.watch.stopped = self.watch.got_sigterm = False
        options = StartRecording(out, 300, False, "alone", "launch", None, None, None)
        self.copy = open_copy(options, self.watch, self.milestones)
        self.status.add(Begin(1, time.time_ns(), "train.py", recorded=True))
        self.status.add(Identity(0, 1, time.time_ns(), run=f"job-{id(self)}"))

    def flush(self, last=False):
        changes = self.tail.changes()
        self.milestones.read(changes)
        self.copy.write(changes, last=last)
