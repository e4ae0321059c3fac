"""Digests that are yet to be made and written. Another thread does that, mostly while the devices compute."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from allranks.rank.probes.jax.values.reader import RoleDigests, Shard, are_ready, readings_of, shards_of
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.values import DigestRole, Digests
from allranks.verbose import tolerate

Snapshots = list[tuple[int, object]]  # host copies of small inputs, each with its index


class CheckedLaunch(NamedTuple):
    """The fields that all `Digests` of a launch share."""

    cell: int
    group: int
    position: int
    signature: int
    operation: int
    site: int
    number: int
    function_number: int = 0

    def entry(self, **fields: Any) -> Digests:
        return Digests(**self._asdict(), **fields)


class Backlog:
    """Holds what is yet to be digested. `read_copies` digests the shards that were copied on the devices."""

    def __init__(self, recorder: Recorder, read_copies: Callable[[list[Shard]], RoleDigests]) -> None:
        self._recorder, self._read_copies = recorder, read_copies
        self.snapshots: deque[tuple[CheckedLaunch, Snapshots]] = deque()
        self.copies: deque[tuple[CheckedLaunch, list[Shard]]] = deque()  # on the devices, and perhaps not ready
        self._lock = threading.RLock()

    def write(self, launch: CheckedLaunch, readings: RoleDigests) -> None:
        """Write one line for each role. Ranks that agree then write the same lines, which a reader keeps once."""
        by_role = defaultdict(list)
        for role, digest in readings:
            by_role[role].append(digest)
        for role, digests in by_role.items():
            self._recorder.note(launch.entry(role=role, digests=tuple(digests)))

    def work_off(self, *, wait: bool = False) -> bool:
        """Write what is ready, and return whether that was all. Only `wait` once all launches have finished."""
        with self._lock:
            while self.snapshots:
                launch, snapshots = self.snapshots.popleft()
                with tolerate("digest the inputs of a launch", Exception):
                    shards = []
                    for index, data in snapshots:
                        shards += shards_of(data, index, DigestRole.INPUT)
                    self.write(launch, readings_of(shards))
            while self.copies:
                if not wait and not are_ready(self.copies[0][1]):
                    break
                launch, copies = self.copies.popleft()
                with tolerate("read a copy of an array", RuntimeError, Exception), jax.transfer_guard("allow"):
                    self.write(launch, self._read_copies(copies))
            return not self.copies

    def clear(self) -> None:
        with self._lock:
            self.snapshots.clear()
            self.copies.clear()
