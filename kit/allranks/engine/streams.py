"""Send everything that a rank prints or displays through two pipes to its agent."""

from __future__ import annotations

import builtins
import fcntl
import functools
import io
import os
import sys
from typing import Any, NoReturn, TextIO

from allranks.engine.displays import Displays
from allranks.errors import AllranksError
from allranks.log import logger, tolerate
from allranks.probes.patching import Patches

_PIPE_SIZE = 1 << 20
_FDS = {"stdout": 1, "stderr": 2}


class _Pipe(io.FileIO):
    """A print must not fail because nobody listens any more."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


class _Stream(io.TextIOWrapper):
    """Notes an empty write, by which we tell whether a stream of the user's passes its text on to one of ours."""

    reached = False

    def write(self, text: str) -> int:
        if text == "":
            _Stream.reached = True
        return super().write(text)


class Streams:
    """Redirects the engine's output until `patches` are undone. `stdout` and `stderr` are the ends for the agent."""

    def __init__(self, patches: Patches, shell: Any, marker: str) -> None:
        self._spares: dict[str, int] = {}  # our own ends of the pipes, which a cell cannot close or redirect
        self._depth = 0  # a magic such as %%capture runs a cell inside the cell
        self.stdout = self._redirect(patches, "stdout", 1)
        self.stderr = self._redirect(patches, "stderr", 2)
        Displays(patches, shell, marker, *map(_open, self._spares.values()))
        for event, callback in (("pre_execute", self._before_cell), ("post_execute", self._after_cell)):
            shell.events.register(event, callback)
            patches.on_undo(functools.partial(shell.events.unregister, event, callback))
        patches.set(shell.kernel.log, "disabled", True)  # it would report each request among the user's output
        patches.set(builtins, "input", _no_input)
        patches.on_import("tqdm.notebook", lambda: _text_bars(patches))
        # tqdm.auto draws a widget where it finds this key.
        if "IPKernelApp" in shell.config:
            kernel_config = shell.config.pop("IPKernelApp")
            patches.on_undo(lambda: shell.config.update({"IPKernelApp": kernel_config}))
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")

    def _redirect(self, patches: Patches, name: str, fd: int) -> int:
        reader, writer = os.pipe()
        with tolerate("enlarge the pipe for output", AttributeError, OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        saved = os.dup(fd)
        os.dup2(writer, fd)
        self._spares[name] = writer

        def restore() -> None:
            os.dup2(saved, fd)
            os.close(saved)
            os.close(writer)

        patches.on_undo(restore)
        patches.set(sys, name, _open(fd))
        return reader

    def _before_cell(self) -> None:
        """Each cell prints, wherever the last one has left its streams."""
        self._depth += 1
        if self._depth > 1:
            return
        for name, fd in _FDS.items():
            spare = self._spares[name]
            if not _leads_to(getattr(sys, name, None), spare):
                setattr(sys, name, _open(fd if _is_same_file(fd, spare) else spare))

    def _after_cell(self) -> None:
        """Reopen a descriptor that the cell has closed, before some other file gets its number."""
        self._depth = max(0, self._depth - 1)
        for name, fd in _FDS.items():
            try:
                os.fstat(fd)
            except OSError:
                os.dup2(self._spares[name], fd)


def _is_same_file(fd: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(fd, other)
    except OSError:
        return False


def _leads_to(stream: Any, pipe: int) -> bool:
    """Whether what is written to the stream comes out of the pipe, as with one that also copies it to a log."""
    if isinstance(stream, _Stream):
        return _is_same_file(stream.fileno(), pipe)
    with tolerate("find the file behind the cell's stream", Exception):
        if _is_same_file(stream.fileno(), pipe):
            return True
    _Stream.reached = False
    with tolerate("write to the cell's stream", Exception):
        stream.write("")
    return _Stream.reached


def _open(fd: int) -> TextIO:
    pipe = io.BufferedWriter(_Pipe(fd, "w", closefd=False))
    return _Stream(pipe, "utf-8", "backslashreplace", line_buffering=True)


def flush_output() -> None:
    """Replace a stream that the cell has closed or broken. The engine flushes both, and would send no reply."""
    for name, fd in _FDS.items():
        try:
            getattr(sys, name).flush()
        except Exception:
            logger.debug("could not flush the cell's output", exc_info=True)
            setattr(sys, name, _open(fd))


def _text_bars(patches: Patches) -> None:
    notebook, plain = sys.modules["tqdm.notebook"], sys.modules["tqdm.std"]
    patches.set(notebook, "tqdm", plain.tqdm)
    patches.set(notebook, "trange", plain.trange)


def _no_input(prompt: object = "") -> NoReturn:
    raise AllranksError("input() cannot work on a rank, which has no keyboard. Use `%ranks push NAME` to send a value.")
