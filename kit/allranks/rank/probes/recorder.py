"""The one object through which a rank's probes write its trace."""

from __future__ import annotations

import linecache
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterable
from time import time_ns
from typing import Any

from allranks import ranges
from allranks.guard.voter import Voter
from allranks.protocol import vitals
from allranks.protocol.checks import Checks
from allranks.rank.probes import frames
from allranks.rank.probes.shadowing import standard_library
from allranks.rank.probes.vitals import VitalsWriter
from allranks.trace import records
from allranks.trace.entries.base import Frame
from allranks.trace.entries.cells import Begin, Problem
from allranks.trace.entries.process import Identity
from allranks.trace.entries.status import StatusEntry
from allranks.trace.records import Flag, digest
from allranks.trace.tables import Constants, Group, Operation, Site, Source, TableEntry
from allranks.trace.writing.live import Journal, Ring

_LARGEST_SOURCE = 1 << 20
_MOST_IDS = 200_000


# Takes a collective's members and signature, and says whether it may go ahead.
Permit = Callable[[frozenset[int], int], bool]


def refuse_all(members: frozenset[int], signature: int) -> bool:
    return False


class Recorder:
    """Holds a rank's rings and journals, and the state of the cell that all probes share.

    Records refer to operations, groups and sites by id. Each of those is written to the tables when first used.
    """

    def __init__(self) -> None:
        self.rings = {name: Ring() for name in records.RINGS}
        self.ring = self.rings[records.RINGS[0]]
        self.tables, self.status = Journal(on_loss=self._note_loss), Journal(on_loss=self._note_loss)
        self.vitals = VitalsWriter()
        self.identity: Identity | None = None
        self.cell = 0
        self.thread = threading.get_ident()  # the one that runs cells
        self.tracing: set[int] = set()  # threads in which JAX is tracing a function
        self.voter: Voter | None = None
        self.checks = Checks(guard=False)
        self.guarded = False  # as the checks say, but only while a cell runs
        self.replaying = False  # a launch that gave a NaN
        self.looking = False  # the user is inspecting this rank, which must launch no collective
        self.permit: Permit = refuse_all  # but for these
        self._known: set[int] = set()

    @property
    def fds(self) -> dict[str, int]:
        rings = {name: ring.fd for name, ring in self.rings.items()}
        return {**rings, records.TABLES: self.tables.fd, records.STATUS: self.status.fd, vitals.FILE: self.vitals.fd}

    @property
    def is_halted(self) -> bool:
        """Whether the notebook has told the MPI shim to refuse the rest of the cell's calls."""
        return bool(self.rings["mpi.ring"].memory[records.HALT_AT])

    def note(self, entry: StatusEntry) -> None:
        self.status.add(entry)

    def _note_loss(self) -> None:
        self.ring.memory[records.LOST_AT] = 1

    def detach(self) -> None:
        """Stop writing to the trace. What a forked child does is not the rank's doing."""
        self.tables.muted = self.status.muted = True
        for ring in self.rings.values():
            ring.detach()

    def identify(self, rank: int, size: int, run: str = "") -> None:
        """Write which rank this is, of how many, unless that is known. `run` tells one job from another."""
        if self.identity is None:
            self.identity = Identity(rank, size, time_ns(), socket.gethostname(), os.getpid(), run)
            self.note(self.identity)

    def begin(self, entry: Begin, checks: Checks) -> None:
        self.cell, self.guarded, self.thread = entry.cell, checks.guard, threading.get_ident()
        self.checks = checks
        for ring in self.rings.values():
            ring.memory[records.HALT_AT], ring.memory[records.GUARD_AT] = 0, checks.guard
            struct.pack_into("<I", ring.memory, records.CELL_AT, entry.cell)
        self.note(checks.stored_in(entry))
        self.vitals.follow_this_thread(entry.cell)

    def flags(self) -> int:
        """How a call from the current thread is to be marked."""
        thread = threading.get_ident()
        flags = 0
        if thread != self.thread:
            flags |= Flag.BACKGROUND
        if thread in self.tracing:
            flags |= Flag.TRACING
        return flags

    def problem(self, text: str) -> None:
        """Say, once, what the trace will lack."""
        if self._is_new(digest(text)):
            self.note(Problem(text, gap=True))
            print(f"allranks: {text}", file=sys.stderr)

    def attempt(self, library: str, hook: Callable[[], None]) -> None:
        """Hook a library. If that fails the program still runs, and every verdict says what is not traced."""
        try:
            with standard_library():
                hook()
        except Exception as error:
            version = getattr(sys.modules.get(library.lower()), "__version__", "")
            self.problem(
                f"{library} {version} could not be hooked, so its calls are NOT traced and no verdict covers them: "
                f"{error}"
            )

    def operation(self, operation: Operation) -> int:
        """The id by which records refer to an operation."""
        return self._intern(operation)

    def constants(self, constants: Constants) -> None:
        self._intern(constants)

    def group(self, members: Iterable[int], name: str = "") -> int:
        """The id of a group of ranks. Those with another `name`, such as a barrier's, count their calls apart."""
        return self._intern(Group(ranges.spell(members), name))

    def site_of(self, places: Iterable[tuple[str, int, str] | Frame], **details: Any) -> int:
        """The id for the user's own among `places`: frames or (file, line, function), innermost first."""
        return self.site(Site(self.users_frames(places), **details))

    def site(self, site: Site) -> int:
        return self._store(site, records.site_id(digest(site.frames), digest(site)))

    def users_frames(self, places: Iterable[tuple[str, int, str] | Frame]) -> tuple[Frame, ...]:
        """The frames of a site at these places. Their files are stored."""
        triples = []
        for place in places:
            if isinstance(place, Frame):
                triples.append((place.file, place.line, place.function))
            else:
                triples.append(place)
        own = frames.describe_users(triples)
        for frame in own:
            self.source(frame.file)
        return own

    def source(self, file: str) -> None:
        """Store a file of the user's, so that the trace can be read where the file is not at hand."""
        lines = linecache.getlines(file)
        if not lines or not self._is_new(digest(file, id(lines))):
            return
        if 0 < sum(map(len, lines)) <= _LARGEST_SOURCE:
            self.tables.add(Source(file, "".join(lines)))

    def _intern(self, entry: TableEntry) -> int:
        return self._store(entry, digest(entry))

    def _store(self, entry: TableEntry, key: int) -> int:
        if self._is_new(key):
            self.tables.add(entry, id=key)
        return key

    def _is_new(self, key: int) -> bool:
        if key in self._known:
            return False
        if len(self._known) >= _MOST_IDS:
            self._known.clear()
        self._known.add(key)
        return True
