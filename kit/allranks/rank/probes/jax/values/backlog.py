"""Digests that are yet to be made and written. Another thread does that, mostly while the devices compute."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from itertools import islice
from typing import Any

import jax
from msgspec.structs import replace

from allranks.rank.probes.jax.completions import readiness
from allranks.rank.probes.jax.values.reader import RoleDigests, Shard, are_ready, readings_of, shards_of
from allranks.rank.probes.jax.values.tiny_inputs import Snapshots, fetch
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.values import DigestRole, Digests
from allranks.verbose import tolerate


class Backlog:
    """Holds what is yet to be digested, each after its launch: an entry that only lacks the digests."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.snapshots: deque[tuple[Digests, Snapshots]] = deque()
        self.copies: deque[tuple[Digests, list[Shard]]] = deque()  # on the devices, and perhaps not ready
        self.tiny_copies: deque[tuple[Digests, dict[int, Any]]] = deque()  # likewise, by index
        self._lock = threading.RLock()

    def write(self, launch: Digests, readings: RoleDigests) -> None:
        """Write one line for each role. Ranks that agree then write the same lines, which a reader keeps once."""
        by_role = defaultdict(list)
        for role, digest in readings:
            by_role[role].append(digest)
        entries = [replace(launch, role=role, digests=tuple(digests)) for role, digests in by_role.items()]
        self._recorder.status.add_in_bulk(entries)

    def work_off(self, *, wait: bool = False) -> bool:
        """Write what is ready, and return whether that was all. Only `wait` once all launches have finished."""
        with self._lock:
            self._fetch_tiny_copies(wait=wait)
            if self.snapshots:
                with tolerate("digest the inputs of launches", Exception):
                    self._write_snapshots()
            while self.copies:
                if not wait and not are_ready(self.copies[0][1]):
                    break
                launch, copies = self.copies.popleft()
                with tolerate("read a copy of an array", RuntimeError, Exception), jax.transfer_guard("allow"):
                    self.write(launch, readings_of(copies))
            return not (self.copies or self.tiny_copies)

    def _fetch_tiny_copies(self, *, wait: bool) -> None:
        """Turn those that are ready into snapshots. Any that come meanwhile are left for the next time."""
        for _ in range(len(self.tiny_copies)):
            launch, copies = self.tiny_copies[0]
            if not wait and False in map(readiness, copies.values()):
                return
            self.tiny_copies.popleft()
            with tolerate("fetch the copies of tiny inputs", RuntimeError, Exception):
                self.snapshots.append((launch, fetch(copies)))

    def _write_snapshots(self) -> None:
        """Digest those of all launches together, which costs far less for each."""
        taken = [self.snapshots.popleft() for _ in range(len(self.snapshots))]
        shards = []
        for _, snapshots in taken:
            for index, data in snapshots:
                shards += shards_of(data, index, DigestRole.INPUT)  # one, since it is on the host
        digests = (digest for _, digest in readings_of(shards))
        entries = []
        for launch, snapshots in taken:
            if snapshots:
                entries.append(replace(launch, digests=tuple(islice(digests, len(snapshots)))))
        self._recorder.status.add_in_bulk(entries)

    def clear(self) -> None:
        with self._lock:
            self.snapshots.clear()
            self.copies.clear()
            self.tiny_copies.clear()
