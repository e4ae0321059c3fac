"""Outside `jit`, a function of JAX's is many launches, of which one may make a NaN that a later one masks.

So `xlogy(0, 0)` takes the logarithm of 0. The user cannot change that, and only what the function returns is judged.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax

from allranks.rank.probes.jax.private import jaxprs

OnReturn = Callable[[list[Any]], None]


class Returns:
    """Tells of the arrays that a running function returns. Python shows that only to a profiler, so this is one."""

    def __init__(self) -> None:
        self._awaited: dict[FrameType, OnReturn] = {}

    def expect(self, frame: FrameType, on_return: OnReturn) -> None:
        """Call `on_return` when this frame returns. Does nothing under a profiler of the user's."""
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
