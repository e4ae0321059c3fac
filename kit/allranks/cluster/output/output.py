"""Collect what the ranks print, within bounds, and fold what they print alike."""

from __future__ import annotations

import codecs
import json
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

HEAD_LINES = 150
TAIL_LINES = 50
LONGEST_LINE = 2000
MOST_DISPLAYS = 50
LARGEST_DISPLAY = 32 << 20
_BATCH_LINES = 5000
_CURSOR_MOVES = re.compile(r"\x1b\[[AK]")
_GLOO = "[Gloo] Rank "
_GLOO_PIECES = re.compile(r"(\[Gloo\] Rank |\d| is connected to | peer ranks\. |Expected number of [a-z ]+: )*")


class Item(NamedTuple):
    """One line of output, or one display as JSON."""

    stream: str  # stdout, stderr, display or note
    text: str


class Folded(NamedTuple):
    """An item, and the ranks that printed it."""

    ranks: list[int]
    item: Item

    @property
    def bundle(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.item.text))
        except ValueError:  # native code printed into the middle of it
            return {"data": {"text/plain": "(a display was garbled by other output)"}}


class _Transcript:
    """One rank's output: its first and last lines, with all of it in a file once some must be left out."""

    def __init__(self, marker: str, file: Path | None) -> None:
        self._marker, self._file = marker, file  # without a file, nothing is left out
        self._head: list[Item] = []
        self._tail: deque[Item] = deque(maxlen=TAIL_LINES)
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        self._partial = {"stdout": "", "stderr": ""}
        self._raw: list[bytes] = []
        self._count = self._displays = self._size = self._greetings = 0
        self._cut = False  # some line was too long
        self.unwritable = ""  # why the file could not be written

    def add(self, stream: str, data: bytes) -> None:
        text = self._partial[stream] + self._decoders[stream].decode(data)
        if "\x1b" in text:
            text = _CURSOR_MOVES.sub("", text)
        *lines, rest = text.split("\n")
        if stream == "stdout" and (self._greetings or _GLOO in text):
            lines = [line for line in lines if not self._is_greeting(line)]
        if self._marker not in rest:  # keep only the latest state of a progress bar
            rest = rest[rest.rfind("\r", 0, len(rest) - 1) + 1 :]
        if len(rest) > (LARGEST_DISPLAY if self._marker in rest else 64 * LONGEST_LINE):
            lines, rest = [*lines, rest.replace(self._marker, "")], ""
        self._partial[stream] = rest
        if self._file and self._marker not in text and len(lines) > HEAD_LINES + TAIL_LINES:
            self._count += len(lines) - HEAD_LINES - TAIL_LINES
            lines = lines[:HEAD_LINES] + lines[-TAIL_LINES:]
        for line in lines:
            line, is_display, display = line.partition(self._marker)
            if line or not is_display:
                self._keep(Item(stream, self._shown(line)))
            if is_display:
                self._displays += 1
                if self._displays > MOST_DISPLAYS:
                    self._keep(Item("note", "(a display was left out)"))
                else:
                    self._keep(Item("display", display))
        self._store(data)

    def _is_greeting(self, line: str) -> bool:
        """Gloo prints a line for each device that connects. Their threads mix the pieces, so count the line ends."""
        due = self._greetings + line.count(_GLOO)
        if not (due and _GLOO_PIECES.fullmatch(line)):
            self._greetings = 0
            return False
        self._greetings = due - 1
        return True

    def _shown(self, line: str) -> str:
        line = line.rstrip("\r").rpartition("\r")[2]
        if self._file and len(line) > LONGEST_LINE:
            self._cut = True
            return line[:LONGEST_LINE] + " ..."
        return line

    def _keep(self, item: Item) -> None:
        self._count += 1
        if not self._file or len(self._head) < HEAD_LINES or item.stream == "display":
            self._head.append(item)
        else:
            self._tail.append(item)

    def _store(self, data: bytes) -> None:
        if self._file is None or self.unwritable:
            return
        self._raw.append(data)
        self._size += len(data)
        if self._cut or self._count > HEAD_LINES + TAIL_LINES or self._size > 1 << 20:
            self.spill()

    def spill(self) -> None:
        raw, self._raw = self._raw, []
        try:
            if self._file and not self.unwritable:
                self._file.parent.mkdir(mode=0o700, exist_ok=True)
                with self._file.open("ab") as file:
                    file.writelines(raw)
        except OSError as error:
            self.unwritable = error.strerror or "error"

    @property
    def incomplete(self) -> bool:
        return self._cut or self._count > len(self._head) + len(self._tail)

    def __len__(self) -> int:
        return len(self._head)

    def items(self) -> list[Item]:
        skipped = self._count - len(self._head) - len(self._tail)
        gap = [Item("note", f"... {skipped:,} lines left out ...")] if skipped else []
        partial = [Item(s, self._shown(text)) for s, text in self._partial.items() if text and self._marker not in text]
        return [*self._head, *gap, *self._tail, *partial]

    def take(self) -> list[Item]:
        items, self._head, self._count = self._head, [], 0
        return items


class Output:
    """The output of one cell. The router adds to it, and a screen reads it from another thread."""

    def __init__(self, marker: str, files: Path | None, drain: Callable[[list[Folded]], None] | None = None) -> None:
        """`files` is the stem of the overflow files. With `drain` instead, all is kept, and handed on in batches."""
        self._marker, self._files, self._drain = marker, files, drain
        self._ranks: dict[int, _Transcript] = {}
        self._lock = threading.RLock()
        self.updated_at = 0.0

    def add(self, rank: int, stdout: bytes, stderr: bytes) -> None:
        with self._lock:
            if rank not in self._ranks:
                self._ranks[rank] = _Transcript(self._marker, self._file_of(rank))
            for stream, data in (("stdout", stdout), ("stderr", stderr)):
                if data:
                    self._ranks[rank].add(stream, data)
            self.updated_at = time.monotonic()
            if self._drain and (len(self._ranks[rank]) > _BATCH_LINES or len(stdout) + len(stderr) > 1 << 16):
                self.drain()

    def drain(self) -> None:
        with self._lock:
            if self._drain:
                self._drain(list(fold({rank: transcript.take() for rank, transcript in self._ranks.items()})))

    def folded(self) -> list[Folded]:
        with self._lock:
            return list(fold({rank: transcript.items() for rank, transcript in self._ranks.items()}))

    @property
    def incomplete(self) -> bool:
        with self._lock:
            return any(transcript.incomplete for transcript in self._ranks.values())

    def whereabouts(self) -> str:
        """Write everything out, and say where it is."""
        with self._lock:
            for transcript in self._ranks.values():
                transcript.spill()
                if transcript.unwritable:
                    return f"Output was shortened, and the whole of it could not be kept: {transcript.unwritable}."
            files = [str(self._file_of(rank)) for rank in sorted(self._ranks)]
        others = f" and {len(files) - 4} more beside them" if len(files) > 4 else ""
        return f"Output was shortened. Until the ranks stop, the whole of it is in {', '.join(files[:4])}{others}"

    def _file_of(self, rank: int) -> Path | None:
        return self._files and self._files.with_name(f"{self._files.name}-rank-{rank}.txt")


def fold(items: Mapping[int, Sequence[Item]]) -> Iterator[Folded]:
    """Merge the ranks' items, keeping each rank's order. The result does not depend on when they arrived."""
    queues = {rank: deque(items[rank]) for rank in sorted(items) if items[rank]}
    holders = {rank: Counter(queue) for rank, queue in queues.items()}
    owners = Counter(item for counts in holders.values() for item in counts)
    while queues:
        heads: dict[Item, list[int]] = {}
        for rank, queue in queues.items():
            heads.setdefault(queue[0], []).append(rank)
        # An item waits for the other ranks that will come to it, unless they all wait for each other.
        item = next((item for item, ranks in heads.items() if len(ranks) == owners[item]), next(iter(heads)))
        for rank in heads[item]:
            queues[rank].popleft()
            holders[rank][item] -= 1
            if not holders[rank][item]:
                owners[item] -= 1
            if not queues[rank]:
                del queues[rank]
        yield Folded(heads[item], item)
