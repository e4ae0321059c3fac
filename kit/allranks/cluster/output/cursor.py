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
        self.length += len(text)
        self.gone = False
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
        """Take the next piece of the stream. It may end anywhere, also inside a control sequence."""
        text = self._hold_back_unfinished(self._held + text)
        pieces = [text]
        if any(control in text for control in "\x1b\r\b\a"):
            pieces = _CONTROL.split(_OVERWRITTEN.sub("", text))
        for index, piece in enumerate(pieces):
            if index % 2:
                self._obey(piece)
            elif piece:
                self._type(printable(piece).split("\n"))

    def _hold_back_unfinished(self, text: str) -> str:
        self._held = ""
        unfinished = _UNFINISHED.search(text)
        if unfinished is None:
            return text
        self._held = unfinished[0]
        if len(self._held) >= _LONGEST_HELD:
            # Nothing of a long string is shown, so its first and last characters do as well as all of it.
            self._held = self._held[:2] + self._held[-1]
        return text[: unfinished.start()]

    def rows(self) -> list[str]:
        """The lines that are not finished, but for blank ones, which is how a progress bar erases itself."""
        lines = []
        for row in self._rows:
            line = paint(row.runs)
            if colourless(line).strip():
                lines.append(line)
        return lines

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
            if self._style:
                whole = [self._painted(line) for line in whole]
            self._finish(whole)
        self._put(last)

    def _painted(self, line: str) -> str:
        if not line:
            return line
        return paint([(self._style, line)])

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
        if self._longest:
            text = text[: max(0, self._longest + 1 - row.length)]
        row.append(self._style, text)

    def _down(self) -> None:
        row, self._at_start = self._rows.popleft(), True
        if not self._rows:
            self._rows.append(_Row())
        if not row.gone:
            self._finish([paint(row.runs)])

    def _up(self) -> None:
        line = self._take_back()
        if line is None:
            self._rows.appendleft(_Row(gone=True))
        else:
            self._rows.appendleft(_Row(line))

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
        steps = max(number, 1)
        if letter in "AF":  # up
            for _ in range(min(steps, MOST_ROWS - len(self._rows))):
                self._up()
        elif letter in "BE":  # down
            for _ in range(min(steps, len(self._rows) - 1)):
                self._down()
        elif letter in "JK":
            self._erase(letter, number)
        is_to_first_column = letter == "G" and number <= 1
        if letter in "EF" or is_to_first_column:
            self._at_start = True

    def _erase(self, letter: str, mode: int) -> None:
        """K erases in the row, and J in the screen. Mode 0 means from the cursor on."""
        erases_row = self._at_start
        if mode:
            erases_row = letter == "K"
        if erases_row:
            self._rows[0] = _Row(gone=self._rows[0].gone)
        if (letter, mode) == ("J", 0):
            self._rows = deque([self._rows[0]], MOST_ROWS)


def lines_of(text: str) -> list[str]:
    """The lines of a whole text, safe to print."""
    lines: list[str] = []

    def take_back() -> str | None:
        if not lines:
            return None
        return lines.pop()

    Cursor(lines.extend, take_back).write(text + "\n")
    return lines
