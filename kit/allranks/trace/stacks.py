"""Which frames of a stack say how a rank came to a call. The same rules hold for traces, logs and `peek`."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from allranks.trace.entries.base import Frame, innermost_of_user

Frames = tuple[Frame, ...]  # innermost first

MOST_FRAMES = 100  # kept of one stack

# These are known by their own folders, and not by where they are installed. Keras has a folder `jax` too.
_RUNTIME = re.compile(r"/(jax/_src|jax/experimental/multihost_utils|mpi4jax/_src|mpi4py/(util|futures))\b")
_INSTALLED = r"/(site|dist)-packages/(jax|jaxlib|mpi4py|IPython|ipykernel|ipyparallel|_pytest|pluggy)/"
STANDARD_LIBRARY = r"/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)"
_PLUMBING = re.compile(f"{_RUNTIME.pattern}|{_INSTALLED}|{STANDARD_LIBRARY}|^<")


def is_runtime(file: str) -> bool:
    """Whether a file is part of JAX or of the bindings to MPI, even if that runs from a checkout."""
    return bool(_RUNTIME.search(file))


@functools.lru_cache(maxsize=4096)
def is_plumbing(file: str) -> bool:
    """Whether a library's file only passes calls on: the runtime, the standard library, or what runs cells and tests.

    One call takes several ways through those, such as JAX's Python dispatch at first and its C++ dispatch later.
    """
    return bool(_PLUMBING.search(file))


def telling_frames(frames: Sequence[Frame]) -> Frames:
    """A stack without its plumbing. A line that recurs is kept where it first came, so a recursion shows once."""
    kept = [frame for frame in frames if frame.user or not is_plumbing(frame.file)]
    call_line = innermost_of_user(tuple(kept))
    seen, outermost_first = set(), []
    for frame in reversed(kept):
        if frame not in seen or frame is call_line:
            outermost_first.append(frame)
        seen.add(frame)
    del outermost_first[MOST_FRAMES // 2 : -MOST_FRAMES // 2]
    return tuple(reversed(outermost_first))


def users_frames(frames: Sequence[Frame]) -> Frames:
    """The user's own among the frames of a whole stack, with their functions' names as tracebacks give them."""
    return tuple(Frame(frame.file, frame.line, plain_function(frame), frame.code) for frame in frames if frame.user)


def are_on_one_line(a: Frames, b: Frames) -> bool:
    """Whether two stacks end on the same line, wherever its file lies and whoever's it is."""
    return bool(a and b) and str(a[0]) == str(b[0])


def plain_function(frame: Frame) -> str:
    """The name of a frame's function, without the class or function that it is defined in."""
    return frame.function.rpartition(".")[2]


def outline_name(frame: Frame) -> str:
    """The name under which a trace's sources hold the outline of a library's function."""
    return f"{frame.file}#{frame.function}"
