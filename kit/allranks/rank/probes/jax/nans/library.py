"""Outside `jit`, a function of JAX's is many launches, of which one may make a NaN that a later one masks.

So `xlogy(0, 0)` takes the logarithm of 0. The user cannot change that, and only what the function returns is judged.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax

from allranks.rank.probes import frames
from allranks.rank.probes.jax.private import jaxprs

# An operator, such as `/`, is no more than its one launch.
_FUNCTIONS = re.compile(r"/jax/_src/(scipy|numpy(?!/array_methods|/ufunc_api)|nn|ops|image|random|third_party)\b")

OnReturn = Callable[[list[Any]], None]


def current_function() -> FrameType | None:
    """The outermost of JAX's numerical functions that this thread is in, below the code that called JAX."""
    found = None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if frames.is_users(file):
            break
        if _FUNCTIONS.search(file):
            found = frame
        frame = frame.f_back
    return found


class Returns:
    """Tells of the arrays that a running function returns. Python shows that only to a profiler, so this is one."""

    def __init__(self) -> None:
        self._awaited: dict[FrameType, OnReturn] = {}

    def expect(self, frame: FrameType, on_return: OnReturn) -> None:
        """Does nothing under a profiler of the user's."""
        if sys.getprofile() is None:
            self._awaited.clear()
            sys.setprofile(self._on_event)
        if sys.getprofile() == self._on_event:
            self._awaited[frame] = on_return

    def _on_event(self, frame: FrameType, event: str, value: object) -> None:
        if event != "return" or frame not in self._awaited:
            return
        on_return = self._awaited.pop(frame)
        if not self._awaited:
            sys.setprofile(None)
        on_return([jaxprs.under_transformations(leaf) for leaf in jax.tree.leaves(value)])
