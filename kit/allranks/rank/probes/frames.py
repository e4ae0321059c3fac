"""Tell the user's code from libraries, and describe a place in it."""

from __future__ import annotations

import functools
import inspect
import itertools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

import msgspec

from allranks.source.silence import silenced
from allranks.trace.entries.base import Frame
from allranks.trace.stacks import is_runtime

_PROBES = os.path.dirname(__file__)
PACKAGE = os.path.dirname(os.path.dirname(_PROBES)) + os.sep
# The user's code is called from this file, so whatever lies further out on a stack is ours.
BOUNDARY = os.path.join(_PROBES, "execution.py")

PICKLED = "<dynamic-code>"  # the file of a function that arrived by cloudpickle
STRING = "<string>"  # that of code given to `python -c` or `exec`, also by dataclasses and other generators of code
_GENERATED = "<generated>"

_LIBRARIES = (PACKAGE, sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep, "<")
_claimed: list[str] = []


def claim(folder: str) -> None:
    """Count an installed package as the user's own: it is the program that runs."""
    _claimed.append(folder)
    is_users.cache_clear()


@functools.cache
def is_users(file: str) -> bool:
    """Whether the code in this file is the user's own, and not that of a library or of allranks."""
    if file in (PICKLED, "<stdin>") or file.startswith(tuple(_claimed)):
        return True
    if is_runtime(file):
        return False
    if file.endswith((".pyx", ".pxi", ".pxd")):  # Cython gives a library's frames relative paths
        return False
    if "/site-packages/" in file or "/dist-packages/" in file:
        return False
    return not file.startswith(_LIBRARIES)


def is_users_function(file: str, function: str) -> bool:
    """Like `is_users`, but it also judges code from a string. There, special methods are those of dataclasses."""
    if file == STRING:
        return not function.endswith("__")
    return is_users(file)


def file_of(frame: FrameType) -> str:
    """The file of a frame's code. For code that has none of its own, the frame's globals say where it came from."""
    file = frame.f_code.co_filename
    if file not in (PICKLED, STRING):
        return file
    origin = frame.f_globals.get("__file__")
    if not isinstance(origin, str):
        return file
    if file == PICKLED:
        return origin_of_pickled(frame.f_code, origin)
    if is_users(origin) or frame.f_globals.get("__name__") == "__main__":
        return STRING
    return _GENERATED


@functools.lru_cache(maxsize=1024)
def origin_of_pickled(code: CodeType, origin: str) -> str:
    """The file that a function was pickled from, unless that has been edited since, and would show other lines."""
    source = "".join(linecache.getlines(origin))
    if not source or not is_users(origin):
        return origin
    try:
        with silenced():
            pending = [compile(source, origin, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return PICKLED
    while pending:
        other = pending.pop()
        if (other.co_name, other.co_names) == (code.co_name, code.co_names) and _lines(other) == _lines(code):
            return origin
        pending += [constant for constant in other.co_consts if isinstance(constant, CodeType)]
    return PICKLED


def _lines(code: CodeType) -> set[int | None]:
    return {line for _, _, line in code.co_lines()}


def register_source(file: str, text: str) -> None:
    """Make `text` the source of `file` in tracebacks and in the trace, whatever is on disk."""
    lines = [line + "\n" for line in text.split("\n")]
    linecache.cache[file] = (len(text), None, lines, file)  # without a modification time, it is never read again


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's locals. Read them only through this, which leaves the frame as it was."""
    snapshot = frame.f_locals
    if sys.version_info >= (3, 13):
        return dict(snapshot.items())  # a look-up in this proxy goes through all of the frame's variables
    copy = dict(snapshot)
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
    return [(file_of(frame), line or 0, frame.f_code.co_name) for frame, line in stack]


def describe(places: Iterable[tuple[str, int, str]], *, quote_libraries: bool = True) -> tuple[Frame, ...]:
    """Frames for (file, line, function), innermost first, up to where we called the user's code."""
    frames = []
    for file, line, function in places:
        if file == BOUNDARY:
            break
        if not file.startswith(PACKAGE):
            user, code = is_users_function(file, function), ""
            if user or quote_libraries:
                code = linecache.getline(file, line).rstrip()[:300]
            frames.append(Frame(file, line, function, code, user))
    for index, (frame, caller) in enumerate(itertools.pairwise(frames)):
        if (frame.file, frame.function) == (STRING, "<module>") and not caller.user:  # a library has called `exec`
            frames[index] = msgspec.structs.replace(frame, user=False)
    return tuple(frames)


def describe_users(places: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
    """Like `describe`, but without the frames of libraries."""
    return tuple(frame for frame in describe(places) if frame.user)


def current() -> tuple[Frame, ...]:
    """The user's frames of the calling thread, innermost first."""
    return describe_users(places_of(traceback.walk_stack(sys._getframe(1))))
