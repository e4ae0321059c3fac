"""Prepare for the kernel to kill a whole control group, as it does on Kubernetes. No agent could tell of that."""

from __future__ import annotations

from collections.abc import Sequence

from allranks.agent.entries import entries_in
from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.stderr import is_first_on_this_host, tell_user
from allranks.agent.to_storage.trace_copy import TraceCopy
from allranks.english import size_text
from allranks.trace.changes import Change
from allranks.trace.entries.memory import HostMemory, LimitOf, MemoryLimit
from allranks.trace.records import digest


class FullMemory:
    """While a group is nearly full, has each sample stored at once. Says so in the log, once for the group."""

    def __init__(self, milestones: Milestones, copy: TraceCopy) -> None:
        self._milestones, self._copy = milestones, copy
        self._has_warned = False

    def read(self, changes: Sequence[Change]) -> None:
        for sample in entries_in(changes, HostMemory):
            for limit in sample.nearly_full_limits:
                if limit.of == LimitOf.GROUP:
                    self._copy.hurry()
                    self._warn(limit)

    def _warn(self, limit: MemoryLimit) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        if not is_first_on_this_host(digest("memory", limit.key)):
            return
        identity = self._milestones.identity
        who = f"rank {identity.rank}" if identity else "this process"
        tell_user(
            f"memory is nearly full: the control group of {who} has {size_text(limit.used)} in use, of "
            f"{size_text(limit.size)}. If the job ends without a word, it has probably reached that limit."
        )
