"""Collect what the ranks print and display during one cell."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from allranks.cluster.output.folding import DISPLAYS_GAP, LINES_GAP, Folded, Part, fold
from allranks.cluster.output.kept import Overflow
from allranks.cluster.output.limits import shorten
from allranks.cluster.output.transcript import Transcript

_BATCH_ITEMS = 5000


class Output:
    """The output of one cell. The router adds to it, and a screen reads it from another thread."""

    def __init__(self, marker: str, files: Path | None, drain: Callable[[list[Folded]], None] | None = None) -> None:
        """`files` is the stem of the overflow files. With `drain` instead, all is kept, and handed on in batches."""
        self._marker, self._files, self._drain = marker, files, drain
        self._ranks: dict[int, Transcript] = {}
        self._lock = threading.RLock()
        self.updated_at = 0.0

    def add(self, rank: int, stdout: bytes, stderr: bytes) -> None:
        with self._lock:
            if rank not in self._ranks:
                file = self._files and self._files.with_name(f"{self._files.name}-rank-{rank}.txt")
                self._ranks[rank] = Transcript(self._marker, Overflow(file) if file else None)
            transcript = self._ranks[rank]
            transcript.add(stdout, stderr)
            self.updated_at = time.monotonic()
            if len(transcript.lines) + len(transcript.displays) > _BATCH_ITEMS or len(stdout) + len(stderr) > 1 << 16:
                self.drain()

    def drain(self, *, unfinished: bool = False) -> None:
        """Hand on what there is. A line that is unfinished waits, unless it is asked for."""
        with self._lock:
            if self._drain:
                items = {rank: transcript.items(unfinished=unfinished) for rank, transcript in self._ranks.items()}
                self._forget(unfinished=unfinished)
                self._drain(list(fold(items)))

    def folded(self) -> list[Folded]:
        with self._lock:
            return list(fold({rank: transcript.items() for rank, transcript in self._ranks.items()}))

    def parts(self) -> list[Part]:
        """What a notebook shows now: bounded, with a notice at each cut."""
        with self._lock:
            ranks = self._ranks.items()
            left_out = {
                LINES_GAP: Counter({rank: transcript.lines.left_out for rank, transcript in ranks}),
                DISPLAYS_GAP: Counter({rank: transcript.displays.left_out for rank, transcript in ranks}),
            }
            lost_ends = any(transcript.has_lost_ends() for _, transcript in ranks)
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
        others = f" and {len(files) - 4} more beside them" if len(files) > 4 else ""
        return f"Until the ranks stop, the whole text is in {', '.join(files[:4])}{others}"
