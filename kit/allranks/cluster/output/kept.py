"""What is kept of one rank's output: its first and last lines, its last displays, and a file with all the text."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, MutableSequence
from pathlib import Path

from allranks.cluster.output.folding import DISPLAYS_GAP, LINES_GAP, Item

HEAD_LINES = 150
TAIL_LINES = 50
MOST_DISPLAYS = 50
_MOST_DISPLAY_BYTES = 64 << 20
_REMEMBERED_IDS = 10_000
_UNWRITTEN_BYTES = 1 << 20

Placed = tuple[int, Item]  # the number orders a rank's lines and displays


class KeptLines:
    """The first and last lines of a rank or, unless `bounded`, all of them."""

    def __init__(self, *, bounded: bool) -> None:
        self._bounded = bounded
        self._head: list[Placed] = []
        self._tail: deque[Placed] = deque()
        self.left_out = 0

    def add(self, place: int, stream: str, lines: list[str]) -> None:
        if self._tail or self.left_out:
            room = 0
        elif self._bounded:
            room = HEAD_LINES - len(self._head)
        else:
            room = len(lines)
        self._head += ((place, Item(stream, line)) for line in lines[:room])
        self._tail += ((place, Item(stream, line)) for line in lines[room:][-TAIL_LINES:])
        self.left_out += max(0, len(lines) - room - TAIL_LINES)
        while len(self._tail) > TAIL_LINES:
            self._tail.popleft()
            self.left_out += 1

    def take_back(self, stream: str) -> str | None:
        """Remove the stream's last line, unless that may be among those left out."""
        searched: list[MutableSequence[Placed]] = [self._tail]
        if not self.left_out:
            searched.append(self._head)
        for lines in searched:
            for index in reversed(range(len(lines))):
                if (item := lines[index][1]).stream == stream:
                    del lines[index]
                    return item.text
        return None

    def __len__(self) -> int:
        return len(self._head) + len(self._tail)

    def __iter__(self) -> Iterator[Placed]:
        yield from self._head
        if self.left_out:
            place = self._head[-1][0] if self._head else 0
            yield place, LINES_GAP
        yield from self._tail


class KeptDisplays:
    """A rank's displays. Of too many, the one that has gone longest without an update is left out first."""

    def __init__(self, *, bounded: bool) -> None:
        self._bounded = bounded
        self._items: dict[int, Item] = {}  # by place, in the order of their last change
        self._ids: dict[int, str | None] = {}
        self._left_out_ids: deque[str | None] = deque(maxlen=_REMEMBERED_IDS)
        self._gap = self.left_out = 0

    def add(self, place: int, item: Item, name: str | None, *, update: bool) -> None:
        """Add a display, or update those of this name. An update of what is not here is a new display."""
        places = self._places_of(name)
        if not update:
            places.append(place)
        elif not places:
            places.append(place)
            if name in self._left_out_ids:
                self._left_out_ids.remove(name)
                self.left_out -= 1
        for at in places:
            self._items.pop(at, None)
            self._items[at] = item
            self._ids[at] = name
        while self._bounded and self._is_too_much():
            self._leave_out_the_oldest()

    def _places_of(self, name: str | None) -> list[int]:
        if not name:
            return []
        return [place for place, other in self._ids.items() if other == name]

    def _leave_out_the_oldest(self) -> None:
        oldest = next(iter(self._items))
        del self._items[oldest]
        self._left_out_ids.append(self._ids.pop(oldest))
        self.left_out += 1
        if not self._gap:
            self._gap = oldest

    def _is_too_much(self) -> bool:
        size = sum(len(item.bundle) for item in self._items.values())
        return len(self._items) > MOST_DISPLAYS or size > _MOST_DISPLAY_BYTES

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Placed]:
        if self.left_out:
            yield self._gap, DISPLAYS_GAP
        yield from self._items.items()


class Overflow:
    """A file that is written only if some output is left out, or there is much of it."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.unwritable = ""  # why the file could not be written
        self._unwritten: list[bytes] = []
        self._size = 0

    def add(self, data: bytes) -> None:
        self._unwritten.append(data)
        self._size += len(data)
        if self._size > _UNWRITTEN_BYTES:
            self.write()

    def write(self) -> None:
        chunks, self._unwritten = self._unwritten, []
        if self.unwritable or not chunks:
            return
        try:
            self.file.parent.mkdir(mode=0o700, exist_ok=True)
            with self.file.open("ab") as file:
                file.writelines(chunks)
        except OSError as error:
            self.unwritable = error.strerror or "error"
