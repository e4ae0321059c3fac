"""One rank's output, as a cell of its own would show it."""

from __future__ import annotations

import codecs
import functools
import itertools
import json
import operator
import re

from allranks.cluster.output.accidents import without_accidents
from allranks.cluster.output.colours import colourless, paint, runs_of
from allranks.cluster.output.cursor import Cursor, lines_of
from allranks.cluster.output.folding import Item
from allranks.cluster.output.kept import KeptDisplays, KeptLines, Overflow
from allranks.cluster.output.messages import Splitter
from allranks.protocol.displays import ClearOutput, Display

LONGEST_LINE = 2000
LONGEST_VALUE = 16_000  # the text of a display
_STREAMS = ("stdout", "stderr")
_NOTHING = Item("display", "", "{}")  # holds the place of a display that an update will fill
_EMPTY_HTML = re.compile(r"(<pre[^>]*></pre>)?\s*")  # rich displays this, and its label would stand alone
_GLOO = "[Gloo] Rank "
_GLOO_PIECES = re.compile(r"(\[Gloo\] Rank |\d| is connected to | peer ranks\. |Expected number of [a-z ]+: )*")


class Transcript:
    """Turns a rank's two streams into lines and displays.

    Without `overflow` it is for a terminal: nothing is left out, and nothing is cleared.
    """

    def __init__(self, marker: str, overflow: Overflow | None) -> None:
        self.overflow = overflow
        self._splitters = {stream: Splitter(marker) for stream in _STREAMS}
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in _STREAMS}
        self._cursors = {stream: self._cursor(stream) for stream in _STREAMS}
        self._places = itertools.count(1)
        self._greetings = 0
        # The streams arrive out of step, so each has its own number for the last `clear_output` that it has passed.
        self._passed = dict.fromkeys(_STREAMS, 0)
        self._cleared = 0
        self.forget()

    def _cursor(self, stream: str) -> Cursor:
        longest = LONGEST_LINE if self.overflow else None
        return Cursor(functools.partial(self._add_lines, stream), lambda: self.lines.take_back(stream), longest)

    def forget(self, *, unfinished: bool = True) -> None:
        """Drop what there is so far, with or without the lines that are unfinished. Colours carry on."""
        self.lines = KeptLines(bounded=self.overflow is not None)
        self.displays = KeptDisplays(bounded=self.overflow is not None)
        self._cut_a_value = False
        if unfinished:
            for cursor in self._cursors.values():
                cursor.forget()

    def add(self, stdout: bytes, stderr: bytes) -> None:
        known = max(self._passed.values())
        for stream, data in zip(_STREAMS, (stdout, stderr)):
            for piece in self._splitters[stream].split(data):
                if isinstance(piece, ClearOutput):
                    self._pass(stream, piece)
                elif isinstance(piece, Display):
                    self._display(piece)
                else:
                    self._print(stream, piece)
            # No stream lags by more than one chunk. If it seems to, its message was lost between two cells.
            self._passed[stream] = max(self._passed[stream], known)

    def _pass(self, stream: str, clear: ClearOutput) -> None:
        if self.overflow:
            self._passed[stream] = clear.number
            if not clear.wait:
                self._clear_up_to(stream)

    def _clear_up_to(self, stream: str) -> None:
        if self._passed[stream] > self._cleared:
            self._cleared = self._passed[stream]
            self.forget()

    def _is_behind(self, stream: str) -> bool:
        """Whether what now comes on this stream was written before a clearing that has been carried out."""
        return self._passed[stream] < self._cleared

    def _print(self, stream: str, data: bytes) -> None:
        if self.overflow:
            self.overflow.add(data)
        self._clear_up_to(stream)
        if not self._is_behind(stream):
            self._cursors[stream].write(self._decoders[stream].decode(data))

    def _add_lines(self, stream: str, lines: list[str]) -> None:
        if stream == "stdout" and self._may_hold_greetings(lines):
            lines = [line for line in lines if not self._is_greeting(line)]
        if self.overflow and max(map(len, lines), default=0) > LONGEST_LINE:
            lines = [_start_of(line, LONGEST_LINE + 1) for line in lines]
        self.lines.add(next(self._places), stream, lines)

    def _may_hold_greetings(self, lines: list[str]) -> bool:
        return self._greetings > 0 or _GLOO in "".join(lines)

    def _is_greeting(self, line: str) -> bool:
        """Whether it is the line that gloo prints for a device that connects.

        Their threads mix the pieces of these lines, so count the line ends that are due.
        """
        due = self._greetings + line.count(_GLOO)
        if not (due and _GLOO_PIECES.fullmatch(line)):
            self._greetings = 0
            return False
        self._greetings = due - 1
        return True

    def _display(self, display: Display) -> None:
        display = without_accidents(display)
        text = str(display.data.get("text/plain", "(a display)"))
        if self.overflow and display.data:
            self.overflow.add(f"{text}\n".encode(errors="backslashreplace"))
        if not display.update:  # an update is no new output, so a clearing that waits goes on waiting
            self._clear_up_to("stdout")
        if self._is_behind("stdout"):
            return
        if not display.update:
            self._cursors["stdout"].end_line()
        item = self._item_for(display, text)
        self.displays.add(next(self._places), item, display.id, update=display.update)

    def _item_for(self, display: Display, text: str) -> Item:
        """Make an item that folds. So it leaves out the display's id, which differs from rank to rank."""
        if not display.data:
            return _NOTHING
        if not text and _EMPTY_HTML.fullmatch(str(display.data.get("text/html"))):
            return _NOTHING
        is_rich = display.data.keys() != {"text/plain"}
        if self.overflow and len(text) > LONGEST_VALUE:
            text = text[:LONGEST_VALUE] + " ..."
            self._cut_a_value |= not is_rich
        if not is_rich:
            return Item("display", "\n".join(lines_of(text)))
        bundle = json.dumps({"data": display.data, "metadata": display.metadata or {}})
        return Item("display", "\n".join(lines_of(text.rstrip("\n"))), bundle)

    def items(self, *, unfinished: bool = True) -> list[Item]:
        items = self._uncut(unfinished=unfinished)
        if not self.overflow:
            return items
        for index, item in enumerate(items):
            if _is_too_long(item):
                items[index] = Item(item.stream, _start_of(item.text, LONGEST_LINE) + " ...")
        return items

    def has_lost_ends(self) -> bool:
        return self._cut_a_value or any(map(_is_too_long, self._uncut(unfinished=True)))

    def _uncut(self, *, unfinished: bool) -> list[Item]:
        placed = sorted([*self.lines, *self.displays], key=operator.itemgetter(0))
        items = [item for _, item in placed if item is not _NOTHING]
        if unfinished:
            for stream, cursor in self._cursors.items():
                for row in cursor.rows():
                    items.append(Item(stream, row))
        return items


def _is_too_long(item: Item) -> bool:
    if len(item.text) <= LONGEST_LINE:
        return False
    return item.stream in _STREAMS and len(colourless(item.text)) > LONGEST_LINE


def _start_of(line: str, length: int) -> str:
    """Its first characters, not counting the codes for colours."""
    if len(line) <= length:
        return line
    kept = []
    for style, text in runs_of(line):
        if length > 0:
            kept.append((style, text[:length]))
        length -= len(text)
    return paint(kept)
