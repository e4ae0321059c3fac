"""Digest the data that each host gives a program as its own part, so that the diagnosis sees if all give the same.

That is all that `pmap` maps over, and the arrays that were built from a host's data. Only first launches are read.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from msgspec.structs import replace

from allranks.arrays.blocks import blocks, boxes
from allranks.arrays.digests import CHECKED_BYTES, fingerprint
from allranks.arrays.leaves import is_jax_array, is_sharded, plain_array
from allranks.arrays.owners import ranks_of
from allranks.arrays.spelling import shape_of
from allranks.protocol.engine import Index
from allranks.rank.probes import frames, jax_frames
from allranks.rank.probes.jax.arguments import Leaf, leaves_in_progress
from allranks.rank.probes.jax.completions import Completions
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.functions import function_of
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.values.reader import Shard, are_ready, bytes_of, copy_on_devices, shards_of, size_of
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.values import Digest, DigestRole, Digests
from allranks.trace.privacy import public_path
from allranks.trace.records import digest
from allranks.trace.tables import Operation
from allranks.verbose import tolerate

_MOST_BYTES = 64 << 20  # of one launch
_MOST_INPUTS = 64


class _Input(NamedTuple):
    """What this rank holds of an input."""

    shards: list[Shard]
    whole: tuple[int, ...]  # the shape of the global array
    known: Digest  # all that does not depend on the data

    def digest(self) -> Digest:
        parts = [shard.data for shard in self.shards]
        hashes = [fingerprint(part) for part in parts]
        is_uniform = self.known.is_uniform or (len(set(hashes)) == 1 and self._is_uniform(parts))
        return replace(self.known, value=fingerprint(np.array(hashes)), is_uniform=is_uniform)

    def _is_uniform(self, parts: list[Any]) -> bool:
        """Whether equal parts do not vary along the axes that are split. A single row must be constant to show that."""
        part = parts[0]
        axes = [axis for axis, size in enumerate(part.shape) if 1 < size < self.whole[axis]]
        if axes:
            return _is_constant_along(part, axes)
        if len(parts) > 1:
            return True
        return not self.known.is_key and _is_constant_along(part, range(part.ndim))  # a key of seed 0 is all zeros


def _is_constant_along(part: Any, axes: Sequence[int]) -> bool:
    """Each block must be constant, and equal to the others that lie beside it along these axes."""
    first = [slice(None)] * part.ndim
    for axis in axes:
        first[axis] = slice(1)
    hashes: dict[Index, str] = {}  # by the bounds on the other axes
    for box, block in zip(boxes(part.shape), blocks(part)):
        edge = block[tuple(first)]
        if fingerprint(np.broadcast_to(edge, block.shape)) != fingerprint(block):
            return False
        place = tuple(bounds for axis, bounds in enumerate(box) if axis not in axes)
        value = fingerprint(edge)
        if hashes.setdefault(place, value) != value:
            return False
    return True


class HostShards:
    """Writes the digests at once or, for inputs that are still being computed, from copies in another thread."""

    def __init__(self, recorder: Recorder, completions: Completions, host_data: Container[object]) -> None:
        self._recorder, self._wake, self._host_data = recorder, completions.wake, host_data
        self._seen: set[int] = set()  # by `Executable.key`, in this cell
        self._budget = CHECKED_BYTES
        self._pending: deque[tuple[Digests, list[_Input]]] = deque()
        self._lock = threading.Lock()
        completions.add_chore(self.work_off)

    @property
    def has_read(self) -> bool:
        return self._budget < CHECKED_BYTES

    def begin_cell(self) -> None:
        self._budget = CHECKED_BYTES
        self._seen.clear()
        with self._lock:
            self._pending.clear()

    def python_launch(self, executable: Executable, program: Program | None, arguments: Sequence[object]) -> None:
        recorder = self._recorder
        if executable.key in self._seen or recorder.flags() or recorder.looking or recorder.replaying:
            return
        values = executable.kept(arguments)
        if not any(map(is_sharded, values)):
            return
        self._seen.add(executable.key)
        with tolerate("read a host's own data", RuntimeError, Exception), jax.transfer_guard("allow"):
            if inputs := self._affordable(self._inputs(executable, program, values)):
                self._pending.append((self._launch(executable, program), inputs))
        if not self.work_off():
            self._wake()

    def work_off(self, *, wait: bool = False) -> bool:
        """Write what is ready, and return whether that was all. Only `wait` once all launches have finished."""
        with self._lock:
            while self._pending:
                launch, inputs = self._pending[0]
                if not wait and not all(are_ready(each.shards) for each in inputs):
                    return False
                self._pending.popleft()
                with tolerate("digest a host's own data", RuntimeError, Exception), jax.transfer_guard("allow"):
                    digests = tuple(each.digest() for each in inputs)
                    self._recorder.note(replace(launch, role=DigestRole.SHARD, digests=digests))
        return True

    def _inputs(self, executable: Executable, program: Program | None, values: Sequence[Any]) -> list[_Input]:
        """The inputs that are worth comparing, those from the host's memory first."""
        is_pmap = jax_frames.is_in_pmap()
        if not is_pmap and jax_frames.launches_local_data():  # what multihost_utils gathers may well be equal
            return []
        keys = function_of(executable).keys or frozenset()
        chosen = {}
        for index, value in enumerate(values):
            is_own = is_pmap or (value in self._host_data and is_sharded(value))
            # Equal data in a program without collectives harms nobody, but equal keys still do.
            if is_own and is_jax_array(value) and size_of(value) and (index in keys or _is_joint(program)):
                chosen[index] = value
        if not chosen:
            return []
        knows_its_place = (is_pmap or bool(keys)) and executable.asks_for_its_device()
        given = executable.kept(leaves_in_progress()) if is_pmap else []
        inputs = []
        for index, value in chosen.items():
            shards = shards_of(value, index, DigestRole.SHARD)
            bounds = " ".join(shard.bounds for shard in shards)
            known = Digest(shape_of(value), "", index, bounds, is_key=index in keys)
            if knows_its_place and (known.is_key or not keys):  # it can make its own of equal inputs
                known = replace(known, is_uniform=True)
            elif is_pmap and len(shards) == 1:
                known = _on_one_device(known, given, program)
            inputs.append(_Input(shards, plain_array(value).shape, known))
        return sorted(inputs, key=lambda each: (not _is_from_memory(each.known, given), bytes_of(each.shards)))

    def _affordable(self, inputs: list[_Input]) -> list[_Input]:
        """As many as the budget allows. If any is not ready all are copied, since the launch may donate them."""
        left, kept, shards = min(self._budget, _MOST_BYTES), [], []
        for each in inputs[:_MOST_INPUTS]:
            size = bytes_of(each.shards)
            if size <= left:
                left -= size
                self._budget -= size
                kept.append(each)
                shards += each.shards
        if self._pending or not are_ready(shards):
            copy_on_devices(shards)
        return kept

    def _launch(self, executable: Executable, program: Program | None) -> Digests:
        """A first launch needs no position: the ranks' digests pair by the program alone."""
        recorder = self._recorder
        site = recorder.site_of(frames.current())
        if program and _is_joint(program):
            return Digests(recorder.cell, program.group, 0, program.signature, program.operation, site, 1)
        call = jax_frames.jit_call_in_progress()
        name = executable.name
        if call:
            name = getattr(call.function, "__name__", name)
        arguments = tuple(f"{public_path(leaf.path)}: " for leaf in executable.kept(leaves_in_progress()))
        operation = recorder.operation(Operation(name, arguments=arguments))
        group = recorder.group(ranks_of(executable.devices()))
        return Digests(recorder.cell, group, 0, digest(operation, site), operation, site, 1)


def _is_joint(program: Program | None) -> bool:
    return program is not None and bool(program.group)


def _is_from_memory(known: Digest, given: Sequence[Leaf]) -> bool:
    """Whether pmap was given this input as a NumPy array, as a batch is. Weights are kept on the devices."""
    return known.index < len(given) and isinstance(given[known.index].value, np.ndarray)


def _on_one_device(known: Digest, given: Sequence[Leaf], program: Program | None) -> Digest:
    """With one device on a host, an input that pmap is meant to replicate looks like any other."""
    if known.is_key:  # without collectives, this is how weights are made equal
        return replace(known, may_be_shared=True, is_uniform=not _is_joint(program))
    return replace(known, is_uniform=not _is_from_memory(known, given))
