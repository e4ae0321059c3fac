"""Learn which rank each of a backend's processes is, for `arrays.owners`.

Each process leaves its rank with JAX's coordinator as soon as it has its index. On TPUs JAX then starts the CPU
backend, for which all processes meet, so that no rank is missing by the time of the first program.
"""

from __future__ import annotations

from typing import Any

from allranks.arrays.owners import translations
from allranks.rank.probes.jax.private import backends, distributed
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.cells import Problem
from allranks.verbose import tolerate

_STRANGERS = (
    "JAX's backend spans {count} processes, which allranks cannot match with the ranks of a run. So their collectives "
    "are NOT compared. Record all of them, and call jax.distributed.initialize() first, on a TPU slice too."
)
_GUESSED = (
    "A program was launched before all processes had said which rank they are, and this backend numbers them in its "
    "own way. So the ranks that are named for that program may be the wrong ones."
)


def install(patches: Patches, recorder: Recorder) -> None:
    def started(backend: Any) -> None:
        with tolerate("tell the other processes this one's rank", RuntimeError, Exception):
            _introduce(backend, recorder)

    backends.for_each_backend(patches, started)
    patches.on_undo(translations.clear)


def _introduce(backend: Any, recorder: Recorder) -> None:
    count, identity = _count(backend), recorder.identity
    if count == 1 or recorder.status.muted:  # a forked child is not traced
        return
    if identity and identity.size >= count and distributed.process():
        numbering = _Numbering(backend, recorder, identity.rank, identity.size)
        translations[backend.platform] = numbering.translate
        numbering.publish()
    else:  # its programs then count as this rank's own, and so cannot seem to wait for ranks that the run lacks
        rank = identity.rank if identity else 0
        translations[backend.platform] = lambda indices: [rank] * len(indices)
        recorder.problem(_STRANGERS.format(count=count))


def _count(backend: Any) -> int:
    return 1 + max(int(device.process_index) for device in backend.devices())


class _Numbering:
    """The ranks of one backend's processes, as far as they have told them."""

    def __init__(self, backend: Any, recorder: Recorder, rank: int, size: int) -> None:
        self._recorder, self._size, self._count = recorder, size, _count(backend)
        self._folder = f"allranks/ranks/{backend.platform}/"
        self._has_own_order = backend.platform == "tpu"
        self._index = backend.process_index()
        self._known: dict[int, int] = {self._index: rank}

    def publish(self) -> None:
        rank = self._known[self._index]
        distributed.client().key_value_set(f"{self._folder}{self._index}", str(rank), allow_overwrite=True)

    def translate(self, indices: list[int]) -> list[int]:
        """The ranks of the processes with these indices. It does not wait for those that have yet to tell."""
        wanted = set(indices)
        if not wanted <= self._known.keys():
            self._read()
        ranks = self._known
        if not wanted <= ranks.keys():
            ranks = self._guess(wanted)
        return [ranks[index] for index in indices]

    def _read(self) -> None:
        client = distributed.client()
        if client is None:  # jax.distributed has been shut down
            return
        with tolerate("read the other processes' ranks", RuntimeError):
            known = dict(self._known)  # another thread may be reading it
            for key, rank in client.key_value_dir_get(self._folder):
                known.setdefault(int(key.rpartition("/")[2]), int(rank))
            self._known = known

    def _guess(self, wanted: set[int]) -> dict[int, int]:
        """The remaining ranks, in order. That is right for CPUs and GPUs, and for a program that spans all of them."""
        known = self._known
        unknown = set(range(self._count)) - known.keys()
        is_shuffled = self._has_own_order or any(index != rank for index, rank in known.items())
        if is_shuffled and not unknown <= wanted:
            self._recorder.note(Problem(_GUESSED))
        remaining = set(range(self._size)) - set(known.values())
        return known | dict(zip(sorted(unknown), sorted(remaining)))
