"""Turn a stream of text into lines, as a terminal would. Of all control sequences, only colours come out."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable

from allranks.cluster.output.colours import Run, colourless, paint, restyled, runs_of
from allranks.views.text import printable

MOST_ROWS = 50  # that the cursor can go back up
_LONGEST_HELD = 128_000  # of a line or a sequence that has yet to end
_COMMAND = r"\[[0-?]*[ -/]*"
_STRING = r"[\]PX^_][^\a\x1b\n]*"  # a title or a link, say. One that lacks its end costs only its own line.
_CONTROL = re.compile(rf"([\r\b\a]|\x1b(?:{_COMMAND}[@-~]|{_STRING}(?:\a|\x1b\\)?|[ -/]*[0-~]))")
_UNFINISHED = re.compile(rf"\x1b(?:{_COMMAND}|{_STRING}\x1b?|[ -/]*)\Z")
_OVERWRITTEN = re.compile(r"\r[^\r\n\x1b]*(?=\r[ -~])")  # a state of a progress bar that nobody would see
_KNOWN_COMMAND = re.compile(r"\x1b\[([0-9;:]{0,200})([A-Za-z])")


class _Row:
    """A line that may still change."""

    def __init__(self, painted: str = "", *, gone: bool = False) -> None:
        self.runs: list[Run] = runs_of(painted)
        self.length = sum(len(text) for _, text in self.runs)
        self.gone = gone  # it stands for a line that could not be taken back

    def append(self, style: str, text: str) -> None:
        self.length, self.gone = self.length + len(text), False
        if self.runs and self.runs[-1][0] == style:
            text = self.runs.pop()[1] + text
        if text:
            self.runs.append((style, text))

    def backspace(self) -> None:
        if self.runs:
            style, text = self.runs.pop()
            self.length -= len(text)
            self.append(style, text[:-1])


class Cursor:
    """Hands each line to `finish` as it leaves it, and calls `take_back` for the last one when it moves up.

    With `longest`, a line keeps one character more than that, which tells that it was cut.
    """

    def __init__(
        self, finish: Callable[[list[str]], None], take_back: Callable[[], str | None], longest: int | None = None
    ) -> None:
        self._finish, self._take_back, self._longest = finish, take_back, longest
        self._rows = deque([_Row()], MOST_ROWS)  # its own, then those below it
        self._at_start = True  # of the row, so that the next text replaces it
        self._style = self._held = ""

    def write(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if unfinished := _UNFINISHED.search(text):
            # Nothing of a long string is shown, so its first and last characters do as well as all of it.
            text, held = text[: unfinished.start()], unfinished[0]
            self._held = held if len(held) < _LONGEST_HELD else held[:2] + held[-1]
        has_controls = any(control in text for control in "\x1b\r\b\a")
        for index, piece in enumerate(_CONTROL.split(_OVERWRITTEN.sub("", text)) if has_controls else [text]):
            if index % 2:
                self._obey(piece)
            elif piece:
                self._type(printable(piece).split("\n"))

    def rows(self) -> list[str]:
        """The lines that are not finished, but for blank ones, which is how a progress bar erases itself."""
        return [line for line in (paint(row.runs) for row in self._rows) if colourless(line).strip()]

    def forget(self) -> None:
        self._rows = deque([_Row()], MOST_ROWS)

    def end_line(self) -> None:
        if self._rows[0].length and not self._at_start:
            self._down()

    def _type(self, lines: list[str]) -> None:
        last = lines.pop()
        one_by_one = len(self._rows)
        for line in lines[:one_by_one]:
            self._put(line)
            self._down()
        if whole := lines[one_by_one:]:  # they meet no row, and there may be millions
            self._finish([line and paint([(self._style, line)]) for line in whole] if self._style else whole)
        self._put(last)

    def _put(self, text: str) -> None:
        if not text:
            return
        if self._at_start:
            self._rows[0], self._at_start = _Row(), False
        elif not self._longest and self._rows[0].length > _LONGEST_HELD:
            self._down()
            self._put(text)
            return
        row = self._rows[0]
        row.append(self._style, text[: max(0, self._longest + 1 - row.length)] if self._longest else text)

    def _down(self) -> None:
        row, self._at_start = self._rows.popleft(), True
        if not self._rows:
            self._rows.append(_Row())
        if not row.gone:
            self._finish([paint(row.runs)])

    def _up(self) -> None:
        line = self._take_back()
        self._rows.appendleft(_Row(line or "", gone=line is None))

    def _obey(self, control: str) -> None:
        if control == "\r":
            self._at_start = True
        elif control == "\b" and not self._at_start:
            self._rows[0].backspace()
        elif command := _KNOWN_COMMAND.fullmatch(control):
            self._command(*command.groups())

    def _command(self, arguments: str, letter: str) -> None:
        if letter == "m":
            self._style = restyled(self._style, arguments)
            return
        number = int(arguments) if arguments.isdigit() else 0
        if letter in "AF":
            for _ in range(min(number or 1, MOST_ROWS - len(self._rows))):
                self._up()
        elif letter in "BE":
            for _ in range(min(number or 1, len(self._rows) - 1)):
                self._down()
        elif (letter == "K" and number) or (letter in "JK" and not number and self._at_start):
            self._rows[0] = _Row(gone=self._rows[0].gone)
        if letter == "J" and not number:
            self._rows = deque([self._rows[0]], MOST_ROWS)
        if letter in "EF" or (letter == "G" and number <= 1):
            self._at_start = True


def lines_of(text: str) -> list[str]:
    """The lines of a whole text, safe to print."""
    lines: list[str] = []
    Cursor(lines.extend, lambda: lines.pop() if lines else None).write(text + "\n")
    return lines
