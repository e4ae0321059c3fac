"""Notice when the kernel kills a process of this control group for lack of memory."""

from __future__ import annotations

import contextlib
import re
import time
from collections import deque
from pathlib import Path

from allranks.agent import cgroups

_SAMPLE_SECONDS = 2.0  # a large process takes a moment to die after the kill is counted


class MemoryKills:
    """Follows Linux's count of such kills. An agent is in the control group of its rank."""

    def __init__(self) -> None:
        self._file = _counter_file()
        self._counts = deque([self._count()], maxlen=3)
        self._sampled_at = time.monotonic()

    def sample(self) -> None:
        if time.monotonic() - self._sampled_at >= _SAMPLE_SECONDS:
            self._counts.append(self._count())
            self._sampled_at = time.monotonic()

    def is_recent(self) -> bool:
        """Whether there was one in the last few seconds."""
        return self._count() > self._counts[0]

    def _count(self) -> int:
        if self._file is None:
            return 0
        with contextlib.suppress(OSError):
            if count := re.search(r"^oom_kill ([0-9]+)$", self._file.read_text(), re.M):
                return int(count[1])
        return 0


def _counter_file() -> Path | None:
    """Return the file of the innermost group that accounts for memory, in version 2 or 1 of control groups."""
    for folder in cgroups.folders("memory"):
        for name in ("memory.events", "memory.oom_control"):
            if (folder / name).exists():
                return folder / name
    return None
