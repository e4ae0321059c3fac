"""Where a running cell is shown: a notebook's output area, or a terminal."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import html
import itertools
import json
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from allranks.cluster.output.cursor import lines_of
from allranks.cluster.output.folding import Folded, Part, as_text, with_label
from allranks.cluster.output.limits import MOST_CHARACTERS
from allranks.cluster.output.markup import Bundle, as_bundle, left_for_the_end
from allranks.cluster.output.output import Output
from allranks.cluster.output.reloads import STILL_RUNNING, ReloadWidget
from allranks.english import label
from allranks.report import Report
from allranks.verbose import tolerate
from allranks.views.text import printable

_BLANK: Bundle = {"text/plain": ""}
_QUIET_SECONDS = 0.5  # after a pause: a step that is quicker than this needs no display to redraw
_LULL_SECONDS = 0.3  # without new output, after which a terminal prints what there is
_BATCH_SECONDS = 1.5
_NOTICE_SECONDS = 30.0  # between a terminal's notices


def labelled(ranks: Iterable[int], text: str) -> str:
    """Text from these ranks, safe to print, with its colours, and with their label before each line."""
    return with_label(ranks, lines_of(text))


def _write(file: TextIO, text: str) -> None:
    """Print without ever raising: output that cannot be printed must not cost the cell or its verdict."""
    with tolerate("print the ranks' output", OSError, ValueError):
        try:
            file.write(text)
        except UnicodeEncodeError:
            file.write(text.encode(file.encoding, "backslashreplace").decode(file.encoding))
        file.flush()


class Terminal:
    """Prints everything, in batches long enough for the ranks' lines to meet and fold."""

    def __init__(self, stdout: TextIO | None = None, prefix: str = "") -> None:
        self._stdout = stdout
        self._prefix = prefix  # of each line that the ranks print
        self._files: Path | None = None
        self._printed_at = self._noticed_at = 0.0

    @property
    def _file(self) -> TextIO:
        return self._stdout or sys.stdout

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[str], None]]:
        yield functools.cache(lambda step: print(step, file=sys.stderr))

    def open(self, marker: str, files: Path) -> Output:
        """Begin to show a cell, and return what collects its output. With the same `files`, go on after a pause."""
        if files != self._files:
            self._files, self._output = files, Output(marker, None, self._print)
        self._printed_at = time.monotonic()
        return self._output

    def update(self, notice: str) -> None:
        """Print a batch if one is due, and now and then the notice."""
        now = time.monotonic()
        if now - self._output.updated_at > _LULL_SECONDS or now - self._printed_at > _BATCH_SECONDS:
            self._output.drain()
            self._printed_at = now
        if notice and now - self._noticed_at > _NOTICE_SECONDS:
            self._noticed_at = now
            _write(sys.stderr, notice + "\n")

    def close(self) -> None:
        self._output.drain(unfinished=True)

    def say(self, text: str) -> None:
        _write(self._file, text)

    def ask(self, prompt: str) -> str:
        """A line from the user. Raises EOFError where nobody can give one."""
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and history)
        try:
            with contextlib.redirect_stdout(self._file):
                line = input(prompt)
        except (EOFError, OSError, RuntimeError, ValueError) as error:  # stdin may also be closed, or pytest's
            self.say("\n")
            raise EOFError from error
        if not sys.stdin.isatty():  # a terminal has shown it already
            self.say(f"{printable(line)}\n")
        return line

    def _print(self, batch: list[Folded]) -> None:
        for to_stderr, lines in itertools.groupby(batch, lambda folded: folded.item.stream == "stderr"):
            file = sys.stderr if to_stderr else self._file
            _write(file, textwrap.indent(as_text(lines), self._prefix))


class Silent(Terminal):
    """Prints nothing. It is for cells of our own, such as the doctor's."""

    def update(self, notice: str) -> None:
        pass

    def _print(self, batch: list[Folded]) -> None:
        pass


class NotebookScreen:
    """Redraws one bounded display while the cell runs, and leaves ordinary outputs when it ends or pauses."""

    def __init__(self) -> None:
        self._files: Path | None = None
        self._handle: Any = None
        self._blank = self._shown = _BLANK
        self._drawn: object = None  # what the last drawing depended on
        self._due = 0.0

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[str], None]]:
        self._reserve(_BLANK)
        try:
            yield lambda step: self._show({"text/plain": f"{step} ..."})
        finally:
            self._release()

    def _reserve(self, blank: Bundle) -> None:
        """Make the display. It starts and ends empty, so that a saved notebook does not depend on timing."""
        self._handle = _display(blank, display_id=True)
        self._blank, self._shown = blank, _BLANK

    def _release(self) -> None:
        if self._shown != _BLANK:
            self._handle.update(self._blank, raw=True)
        self._handle, self._shown, self._drawn = None, _BLANK, None

    def open(self, marker: str, files: Path) -> Output:
        """Begin to show a cell, and return what collects its output. With the same `files`, go on after a pause."""
        if files == self._files:
            self._due = time.monotonic() + _QUIET_SECONDS
        else:
            self._files, self._output = files, Output(marker, files)
            self._begin()
        return self._output

    def _begin(self) -> None:
        self._reserve(_BLANK)

    def update(self, notice: str) -> None:
        state = (self._output.updated_at, notice)
        if state == self._drawn or time.monotonic() < self._due:
            return
        self._drawn = state
        bundle = as_bundle([*self._parts(), notice])
        self._show(bundle)
        # Each update sends everything again, so a large one is redrawn less often.
        seconds = min(len(bundle["text/plain"]), MOST_CHARACTERS) / 20_000 + len(bundle.get("text/html", "")) / 1e6
        self._due = time.monotonic() + 0.1 + seconds

    def close(self) -> None:
        self._release()
        for stream, group in itertools.groupby(self._output.take(), _destination):
            if stream == "stderr":
                _write(sys.stderr, as_text(group))
            elif stream != "display":
                _write(sys.stdout, as_text(group))
            else:
                for part in group:
                    assert isinstance(part, Folded)
                    print(f"[{label(part.ranks)}]", flush=True)
                    _display(**json.loads(part.item.bundle))

    def say(self, text: str) -> None:
        _write(sys.stdout, text)

    def ask(self, prompt: str) -> str:
        try:
            return input(prompt)
        except NotImplementedError as error:  # the front end has no input box, as under nbval
            raise EOFError from error

    def _parts(self) -> list[Part]:
        return self._output.parts()

    def _show(self, bundle: Bundle) -> None:
        if bundle == self._shown:
            return
        if self._handle is None:
            self._reserve({})  # after a pause. Without any data it takes no room, and nbval does not count it.
        self._shown = bundle
        self._handle.update(bundle, raw=True)


class Background(NotebookScreen):
    """Shows a --background cell in the two displays that it left in the notebook: output, then verdict."""

    def __init__(self) -> None:
        super().__init__()
        self._said = ""
        self._in_notebook = _in_notebook()  # a terminal can redraw nothing, so it gets everything at the end
        self._cell = contextvars.copy_context()  # tells the kernel to which cell a new display belongs

    def _begin(self) -> None:
        if self._in_notebook:
            self._reserve(_BLANK)
            self._verdict = _display(STILL_RUNNING, display_id=True)
            self._widget = ReloadWidget()

    def update(self, notice: str) -> None:
        if self._in_notebook:
            super().update(notice)

    def close(self) -> None:
        if self._in_notebook:
            self._show(as_bundle(self._parts()))

    def say(self, text: str) -> None:
        self._said = (self._said + text)[-MOST_CHARACTERS:]
        self._drawn = None

    def ask(self, prompt: str) -> str:
        raise EOFError

    def _parts(self) -> list[Part]:
        return [*super()._parts(), self._said]

    def conclude(self, report: Report | None, remark: str) -> None:
        """Show the end of the cell: the rest of its output, then the remark and the verdict, if there are any."""
        parts = self._parts()
        texts, markup = [], ""
        if remark:
            texts.append(remark)
            markup += f"<pre>{html.escape(remark)}</pre>"
        if report is not None:
            texts.append(str(report))
        if not self._in_notebook:
            _write(sys.stdout, as_text(parts) + "\n".join(texts) + "\n")
            return
        if report is not None:
            markup += report._repr_html_()
        output = as_bundle(parts)
        verdict = {"text/plain": "\n".join(texts), "text/html": markup}
        self._show(output)
        self._verdict.update(verdict, raw=True)

        late = []
        for part in left_for_the_end(parts):
            late.append({"data": {"text/plain": f"[{label(part.ranks)}]"}})
            late.append(json.loads(part.item.bundle))
        self._widget.fill([output, verdict, *(each["data"] for each in late)])
        for each in late:
            self._cell.run(_display, **each)


def _display(data: Bundle, **options: Any) -> Any:
    from IPython.display import display

    return display(data, raw=True, **options)


def _destination(part: Part) -> str:
    if isinstance(part, str):
        return "stdout"
    return part.item.stream


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


Screen = Terminal | NotebookScreen


def default_screen() -> Screen:
    if _in_notebook():
        return NotebookScreen()
    return Terminal()
