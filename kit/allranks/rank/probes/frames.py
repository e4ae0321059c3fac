"""Tell the user's code from libraries, and describe a place in it."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from allranks.trace.entries import Frame

_PROBES = os.path.dirname(__file__)
PACKAGE = os.path.dirname(os.path.dirname(_PROBES)) + os.sep
# The user's code is called from this file, so whatever lies further out on a stack is ours.
BOUNDARY = os.path.join(_PROBES, "execution.py")

_LIBRARIES = (PACKAGE, sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep, "<")
_claimed: list[str] = []


def claim(folder: str) -> None:
    """Count an installed package as the user's own: it is the program that runs."""
    _claimed.append(folder)
    is_users.cache_clear()


@functools.cache
def is_users(file: str) -> bool:
    """Whether the code in this file is the user's own, and not that of a library or of allranks."""
    if file.startswith(tuple(_claimed)):
        return True
    if file.endswith((".pyx", ".pxi", ".pxd")):  # Cython gives a library's frames relative paths
        return False
    if "/site-packages/" in file or "/dist-packages/" in file:
        return False
    return not file.startswith(_LIBRARIES)


def register_source(file: str, text: str) -> None:
    """Make `text` the source of `file` in tracebacks and in the trace, whatever is on disk."""
    lines = [line + "\n" for line in text.split("\n")]
    linecache.cache[file] = (len(text), None, lines, file)  # without a modification time, it is never read again


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's locals. Read them only through this, which leaves the frame as it was."""
    snapshot = frame.f_locals
    copy = dict(snapshot)
    if sys.version_info >= (3, 13):
        return copy
    # The frame keeps this snapshot, and with it every array that its variables hold now.
    # If the frame is being traced, Python writes the snapshot back, so that emptying it would unbind them.
    code = frame.f_code
    is_unused = sys.getrefcount(snapshot) <= 3 and frame.f_trace is None
    if code.co_flags & inspect.CO_OPTIMIZED and is_unused:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return copy


def places_of(stack: Iterable[tuple[FrameType, int | None]]) -> list[tuple[str, int, str]]:
    """The file, line and function of each frame that `traceback.walk_stack` or `walk_tb` gives."""
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in stack]


def describe(places: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
    """Frames for (file, line, function), innermost first, up to where we called the user's code."""
    frames = []
    for file, line, function in places:
        if file == BOUNDARY:
            break
        if not file.startswith(PACKAGE):
            code = linecache.getline(file, line).rstrip()[:300]
            frames.append(Frame(file, line, function, code, is_users(file)))
    return tuple(frames)


def describe_users(places: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
    """Like `describe`, but without the frames of libraries."""
    return tuple(frame for frame in describe(places) if frame.user)


def current() -> tuple[Frame, ...]:
    """The user's frames of the calling thread, innermost first."""
    return describe_users(places_of(traceback.walk_stack(sys._getframe(1))))
