"""Lead what a rank prints through two pipes to its agent."""

from __future__ import annotations

import builtins
import contextlib
import fcntl
import io
import os
import sys
from typing import Any, NoReturn, TextIO

from allranks.errors import AllranksError
from allranks.rank.probes.patching import Patches
from allranks.verbose import logger, tolerate

FDS = {"stdout": 1, "stderr": 2}
_PIPE_SIZE = 1 << 20


class _Pipe(io.FileIO):
    """Drops what it cannot write. A print must not fail because nobody listens any more."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


class Stream(io.TextIOWrapper):
    """Notes an empty write, by which we tell whether a stream of the user's passes its text on to one of ours."""

    reached = False

    def write(self, text: str) -> int:
        if text == "":
            Stream.reached = True
        return super().write(text)


class Pipes:
    """Redirects the process's output until `patches` are undone. Both ends of each pipe go by the stream's name."""

    def __init__(self, patches: Patches) -> None:
        self.readers: dict[str, int] = {}  # for the agent
        self.writers: dict[str, int] = {}  # our own ends, which the user's code cannot close or redirect
        for name, fd in FDS.items():
            self._redirect(patches, name, fd)
        patches.set(builtins, "input", _no_input)

    def _redirect(self, patches: Patches, name: str, fd: int) -> None:
        reader, writer = os.pipe()
        with tolerate("enlarge the pipe for output", AttributeError, OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        saved = os.dup(fd)
        os.dup2(writer, fd)
        self.readers[name], self.writers[name] = reader, writer

        def restore() -> None:
            os.dup2(saved, fd)
            os.close(saved)
            os.close(writer)

        patches.on_undo(restore)
        patches.set(sys, name, open_stream(fd))

    def restore_streams(self) -> None:
        """Replace each stream that the last cell has left leading elsewhere."""
        for name, fd in FDS.items():
            spare = self.writers[name]
            if _leads_to(getattr(sys, name, None), spare):
                continue
            if _is_same_file(fd, spare):
                setattr(sys, name, open_stream(fd))
            else:
                setattr(sys, name, open_stream(spare))

    def reopen_descriptors(self) -> None:
        """Reopen a descriptor that a cell has closed, before some other file gets its number."""
        for name, fd in FDS.items():
            try:
                os.fstat(fd)
            except OSError:
                os.dup2(self.writers[name], fd)


def take_over_standard_streams() -> None:
    """Make the present streams the process's original ones, and give it no input."""
    sys.__stdout__, sys.__stderr__ = sys.stdout, sys.stderr  # type: ignore[misc, assignment]
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)


def open_stream(fd: int) -> TextIO:
    """Return a text stream to one of the pipes, which leaves the descriptor open."""
    pipe = io.BufferedWriter(_Pipe(fd, "w", closefd=False))
    return Stream(pipe, "utf-8", "backslashreplace", line_buffering=True)


def flush_output() -> None:
    """Flush both streams, and replace one that the cell has broken. With that, an engine would send no reply."""
    for name, fd in FDS.items():
        try:
            getattr(sys, name).flush()
        except Exception:
            logger.debug("could not flush the cell's output", exc_info=True)
            setattr(sys, name, open_stream(fd))


def _is_same_file(fd: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(fd, other)
    except OSError:
        return False


def _leads_to(stream: Any, pipe: int) -> bool:
    """Whether what is written to the stream comes out of the pipe, as with one that also copies it to a log."""
    if isinstance(stream, Stream):
        return _is_same_file(stream.fileno(), pipe)
    with contextlib.suppress(Exception):  # it may be any object, and need have no file
        if _is_same_file(stream.fileno(), pipe):
            return True
    Stream.reached = False
    with contextlib.suppress(Exception):
        stream.write("")
    return Stream.reached


def _no_input(prompt: object = "") -> NoReturn:
    raise AllranksError(
        "input() cannot work on a rank, which has no keyboard. Give a script the value as an argument, "
        "and a cell by `%ranks push NAME`."
    )
