"""Where a running cell is shown: a notebook's output area, or a terminal."""

from __future__ import annotations

import contextlib
import functools
import html
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from allranks.cluster.output.output import Folded, Output
from allranks.log import tolerate
from allranks.report import Report
from allranks.trace.ranges import label
from allranks.views.text import printable

_MOST_CHARACTERS = 40_000  # of one cell's text in a notebook


def _line(folded: Folded | str) -> str:
    """A string is a remark of our own, which has no ranks."""
    if isinstance(folded, str):
        return folded
    text = folded.item.text
    if folded.item.stream == "display":
        text = str(folded.bundle["data"].get("text/plain", "(a display)"))
    return "".join(f"[{label(folded.ranks)}] {printable(line)}\n" for line in text.split("\n"))


def _write(file: TextIO, text: str) -> None:
    """Output that cannot be printed must not cost the cell or its verdict."""
    with tolerate("print the ranks' output", OSError, ValueError):
        try:
            file.write(text)
        except UnicodeEncodeError:
            file.write(text.encode(file.encoding, "backslashreplace").decode(file.encoding))
        file.flush()


class Terminal:
    """Prints everything, in batches long enough for the ranks' lines to meet and fold."""

    def __init__(self, stdout: TextIO | None = None) -> None:
        self._stdout = stdout
        self._printed_at = self._noticed_at = 0.0

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[str], None]]:
        yield functools.cache(lambda step: print(step, file=sys.stderr))

    def open(self, marker: str, files: Path) -> Output:
        self._output, self._printed_at = Output(marker, None, self._print), time.monotonic()
        return self._output

    def update(self, notice: str) -> None:
        now = time.monotonic()
        if now - self._output.updated_at > 0.3 or now - self._printed_at > 1.5:
            self._output.drain()
            self._printed_at = now
        if notice and now - self._noticed_at > 30:
            self._noticed_at = now
            _write(sys.stderr, notice + "\n")

    def close(self) -> None:
        self._print(self._output.folded())

    def _print(self, batch: list[Folded]) -> None:
        for to_stderr, lines in itertools.groupby(batch, lambda folded: folded.item.stream == "stderr"):
            file = sys.stderr if to_stderr else self._stdout or sys.stdout
            _write(file, "".join(map(_line, lines)))


class Silent(Terminal):
    """For cells of our own, such as the doctor's."""

    def update(self, notice: str) -> None:
        pass

    def _print(self, batch: list[Folded]) -> None:
        pass


class Notebook:
    """Redraws one bounded display while the cell runs, and leaves ordinary outputs when it ends."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown, self._shown_at, self._pause = "", 0.0, 0.1

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[str], None]]:
        self._reserve()
        try:
            yield lambda step: self._show(f"{step} ...")
        finally:
            self._show("")

    def _reserve(self) -> None:
        """It starts and ends empty, so that what a saved notebook holds does not depend on timing."""
        from IPython.display import display

        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def open(self, marker: str, files: Path) -> Output:
        self._reserve()
        self._output = Output(marker, files)
        return self._output

    def update(self, notice: str) -> None:
        if time.monotonic() - self._shown_at >= self._pause:
            text = self._text() + notice
            # Each update sends the whole text again, so a long one is redrawn less often.
            self._shown_at, self._pause = time.monotonic(), 0.1 + len(text) / 20_000
            self._show(text)

    def close(self) -> None:
        from IPython.display import display

        self._show("")
        for stream, group in itertools.groupby(self._bounded(), _destination):
            if stream != "display":
                file = sys.stderr if stream == "stderr" else sys.stdout
                _write(file, "".join(map(_line, group)))
                continue
            for folded in group:
                assert not isinstance(folded, str)
                print(f"[{label(folded.ranks)}]", flush=True)
                display(folded.bundle["data"], metadata=folded.bundle.get("metadata"), raw=True)

    def _text(self) -> str:
        return "".join(map(_line, self._bounded()))

    def _bounded(self) -> Iterator[Folded | str]:
        """Many ranks may each stay within their own bounds, and still be too much together."""
        items = self._output.folded()
        sizes = [0 if _destination(folded) == "display" else len(_line(folded)) for folded in items]
        shortened = sum(sizes) > _MOST_CHARACTERS
        if shortened:
            head = _how_many_fit(sizes, _MOST_CHARACTERS // 2)
            tail = _how_many_fit(reversed(sizes), _MOST_CHARACTERS // 2)
            yield from items[:head]
            yield "...\n"
            yield from items[max(head, len(items) - tail) :]
        else:
            yield from items
        if shortened or self._output.incomplete:
            yield self._output.whereabouts() + "\n"

    def _show(self, text: str) -> None:
        if text != self._shown and self._handle:
            self._shown = text
            self._handle.update({"text/plain": text.rstrip("\n")}, raw=True)


class Background(Notebook):
    """The cell that started it is over, so everything must go into the one display that it left."""

    def close(self) -> None:
        self._show(self._text())

    def conclude(self, report: Report | None, remark: str) -> None:
        parts = "".join(_markup(folded) for folded in [*self._bounded(), remark])
        bundle = {
            "text/plain": "\n".join(filter(None, [self._text().rstrip(), remark, str(report or "")])),
            "text/html": f"<pre>{parts}</pre>{report._repr_html_() if report else ''}",
        }
        if self._handle:
            self._handle.update(bundle, raw=True)


def _markup(folded: Folded | str) -> str:
    if isinstance(folded, str):
        return html.escape(folded)
    markup = html.escape(_line(folded))
    if folded.item.stream == "display" and "image/png" in folded.bundle["data"]:
        picture = html.escape(folded.bundle["data"]["image/png"])
        markup += f'<img src="data:image/png;base64,{picture}">\n'
    return markup


def _destination(folded: Folded | str) -> str:
    if isinstance(folded, str) or folded.item.stream == "note":
        return "stdout"
    plain = folded.item.stream == "display" and folded.bundle["data"].keys() <= {"text/plain"}
    return "stdout" if plain else folded.item.stream


def _how_many_fit(sizes: Iterable[int], budget: int) -> int:
    return sum(1 for _ in itertools.takewhile(lambda total: total <= budget, itertools.accumulate(sizes)))


Screen = Terminal | Notebook


def default_screen() -> Screen:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return Notebook()
    return Terminal()
