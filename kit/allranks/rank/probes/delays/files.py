"""Be late just before the script uses a file.

To its peers this is a rank that was late after its last collective. But the line that writes a checkpoint is
rare, where the collective before it may be one of thousands.
"""

from __future__ import annotations

import functools
import os
import pathlib
import sys
from collections.abc import Callable
from types import FrameType

from allranks.rank.probes import frames
from allranks.rank.probes.delays.moments import Delayer
from allranks.rank.probes.delays.schedule import Moment
from allranks.rank.probes.patching import Patches

_EVENTS = frozenset(
    {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink", "os.listdir", "os.scandir"}
)
# Python has no audit event for these.
_TESTS = {os.path: ("exists", "isfile", "isdir"), pathlib.Path: ("exists", "is_file", "is_dir")}
# Enough for np.savez and pandas. A library's caches lie deeper, and differ from one run to the next.
_MOST_LIBRARY_FRAMES = 6


def install(delays: Delayer, patches: Patches) -> None:
    """Hook the uses of files. An audit hook cannot be removed, but the ranks of a script end with it."""

    def audit(event: str, arguments: tuple[object, ...]) -> None:
        if event in _EVENTS and _is_the_users_doing(sys._getframe().f_back):
            delays.here(Moment.FILE)

    def late(test: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(test)
        def call(*args: object, **kwargs: object) -> object:
            if _is_the_users_doing(sys._getframe().f_back):
                delays.here(Moment.FILE)
            return test(*args, **kwargs)

        return call

    sys.addaudithook(audit)
    for owner, names in _TESTS.items():
        for name in names:
            wrapper = late(getattr(owner, name))
            # pickle looks a function up by these names, as in pool.map(os.path.exists, ...).
            if owner is pathlib.Path:
                wrapper.__module__, wrapper.__qualname__ = "pathlib", f"Path.{name}"
            else:
                wrapper.__module__, wrapper.__qualname__ = "os.path", name
            patches.set(owner, name, wrapper)


def _is_the_users_doing(frame: FrameType | None) -> bool:
    """Whether the user asked for what this frame does, and not an import, allranks or a library's inner workings."""
    for _ in range(_MOST_LIBRARY_FRAMES + 1):
        if frame is None or frame.f_code.co_filename.startswith(("<frozen importlib", frames.PACKAGE)):
            return False
        if frames.is_users(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False
