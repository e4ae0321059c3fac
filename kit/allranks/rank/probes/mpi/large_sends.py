"""Spare the reading of large send buffers where the program waits for them at once, as in most exchanges.

Reading a buffer twice takes half as long as sending it. With no other code before the wait, only a receive into the
buffer could change it. That shows in a site's first sends, which are read whole, or in the samples of the later ones.
Once the program has started a thread, the shim spares nothing.
"""

from __future__ import annotations

import ast
import textwrap
import tokenize
from collections import Counter
from types import FrameType
from typing import Any

from allranks.rank.probes.callsite.stacks import source_lines
from allranks.rank.probes.mpi.declared_types import SEQUENCES
from allranks.source.sends import is_awaited_at_once
from allranks.source.silence import silenced
from allranks.verbose import tolerate

_SAMPLED_BYTES = 32 << 10  # as in native/mpi_buffers.h
_WHOLE_SENDS = 4
_MOST_LINES = 200  # to parse more would take longer than to read a cell's buffers


class LargeSends:
    """Knows the sites of one cell."""

    def __init__(self) -> None:
        self.is_sampled: dict[int, bool] = {}  # by site, once that is decided
        self._sends: Counter[int] = Counter()

    def forget(self) -> None:
        self.is_sampled.clear()
        self._sends.clear()

    def learn(self, site: int, message: Any, caller: FrameType) -> None:
        """Take in a non-blocking send from a site that is not decided yet."""
        if type(message) in SEQUENCES and message:  # [array, count, datatype]
            message = message[0]
        size = getattr(message, "nbytes", None)
        if not isinstance(size, int) or size <= _SAMPLED_BYTES:
            self.is_sampled[site] = False
            return
        self._sends[site] += 1
        if self._sends[site] > _WHOLE_SENDS:
            self.is_sampled[site] = _awaits_at_once(caller)


def _awaits_at_once(caller: FrameType) -> bool:
    code = caller.f_code
    # A cell with magics is no Python.
    with tolerate("parse the code around a send", SyntaxError, tokenize.TokenError, Exception):
        lines = source_lines(code)
        if len(lines) <= _MOST_LINES:
            with silenced():
                tree = ast.parse(textwrap.dedent("".join(lines)))
            return is_awaited_at_once(tree, (caller.f_lineno or 0) - code.co_firstlineno + 1)
    return False
