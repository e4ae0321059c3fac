"""Collect what the ranks print and display during one cell."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from allranks.cluster.output.folding import DISPLAYS_GAP, LINES_GAP, Folded, Item, Part, fold
from allranks.cluster.output.kept import Overflow
from allranks.cluster.output.limits import shorten
from allranks.cluster.output.transcript import Transcript

_BATCH_ITEMS = 5000
_BATCH_BYTES = 1 << 16
_MOST_NAMED_FILES = 4


class Output:
    """The output of one cell. The router adds to it, and a screen reads it from another thread."""

    def __init__(self, marker: str, files: Path | None, drain: Callable[[list[Folded]], None] | None = None) -> None:
        """Prepare to collect a cell's output.

        Args:
            marker: Begins a display in a rank's stdout.
            files: The stem of the files for what is too long to show. Without it, all is kept.
            drain: Is handed the output in batches, which is then forgotten.
        """
        self._marker, self._files, self._drain = marker, files, drain
        self._ranks: dict[int, Transcript] = {}
        self._lock = threading.RLock()
        self.updated_at = 0.0

    def add(self, rank: int, stdout: bytes, stderr: bytes) -> None:
        with self._lock:
            if rank not in self._ranks:
                self._ranks[rank] = Transcript(self._marker, self._overflow_of(rank))
            transcript = self._ranks[rank]
            transcript.add(stdout, stderr)
            self.updated_at = time.monotonic()
            items = len(transcript.lines) + len(transcript.displays)
            if items > _BATCH_ITEMS or len(stdout) + len(stderr) > _BATCH_BYTES:
                self.drain()

    def _overflow_of(self, rank: int) -> Overflow | None:
        if self._files is None:
            return None
        return Overflow(self._files.with_name(f"{self._files.name}-rank-{rank}.txt"))

    def drain(self, *, unfinished: bool = False) -> None:
        """Hand on what there is. A line that is unfinished waits, unless it is asked for."""
        with self._lock:
            if self._drain:
                batch = self.folded(unfinished=unfinished)
                self._forget(unfinished=unfinished)
                self._drain(batch)

    def folded(self, *, unfinished: bool = True) -> list[Folded]:
        with self._lock:
            items = {rank: transcript.items(unfinished=unfinished) for rank, transcript in self._ranks.items()}
            return list(fold(items))

    def parts(self) -> list[Part]:
        """What a notebook shows now: bounded, with a notice at each cut."""
        with self._lock:
            left_out: dict[Item, Counter[int]] = {LINES_GAP: Counter(), DISPLAYS_GAP: Counter()}
            for rank, transcript in self._ranks.items():
                left_out[LINES_GAP][rank] = transcript.lines.left_out
                left_out[DISPLAYS_GAP][rank] = transcript.displays.left_out
            lost_ends = any(transcript.has_lost_ends() for transcript in self._ranks.values())
            return shorten(self.folded(), left_out, lost_ends=lost_ends, whereabouts=self._whereabouts)

    def take(self) -> list[Part]:
        """Like `parts`, but none of it will come again."""
        with self._lock:
            parts = self.parts()
            self._forget(unfinished=True)
            return parts

    def _forget(self, *, unfinished: bool) -> None:
        for transcript in self._ranks.values():
            transcript.forget(unfinished=unfinished)

    def _whereabouts(self) -> str:
        """Write everything out, and say where it is."""
        files = []
        for rank in sorted(self._ranks):
            if overflow := self._ranks[rank].overflow:
                overflow.write()
                if overflow.unwritable:
                    return f"The whole text could not be kept: {overflow.unwritable}."
                if overflow.file.exists():
                    files.append(str(overflow.file))
        text = f"Until the ranks stop, the whole text is in {', '.join(files[:_MOST_NAMED_FILES])}"
        if len(files) > _MOST_NAMED_FILES:
            text += f" and {len(files) - _MOST_NAMED_FILES} more beside them"
        return text
