"""Read the limits on a rank's memory: those of its control groups, of its job and of its machine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from allranks.trace.entries.memory import LimitOf, MemoryLimit

# Slurm sets one of these, in mebibytes. Each is given with the variable that counts what it is for.
_SLURM = {
    "SLURM_MEM_PER_NODE": "",
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}


def read_limits(groups: Sequence[Path], variables: Mapping[str, str]) -> tuple[MemoryLimit, ...]:
    """Return the limits that can be reached, given the rank's control groups, innermost first, and its environment."""
    machine = psutil.virtual_memory()
    limits = [MemoryLimit(LimitOf.MACHINE, machine.total, max(0, machine.total - machine.available))]
    outermost = _outermost(groups)
    for group in reversed(groups):
        with contextlib.suppress(OSError, ValueError):  # it accounts for no memory, or has just been removed
            size = _size_of(group, is_outermost=group == outermost)
            if size < machine.total:
                limits.append(MemoryLimit(LimitOf.GROUP, size, _used_in(group), group.stat().st_ino))
    size = _size_of_job(variables)
    if 0 < size < min(limit.size for limit in limits):  # else Slurm has made a control group of it
        limits.append(MemoryLimit(LimitOf.JOB, size, None))
    return tuple(limits)


def _outermost(groups: Sequence[Path]) -> Path | None:
    for group in reversed(groups):
        if os.path.exists(group / "memory.stat"):  # unlike `Path.exists`, it never raises
            return group
    return None


def _size_of(group: Path, *, is_outermost: bool) -> int:
    """Raises ValueError where version 2 says "max". Version 1 also tells of the groups above a container's."""
    if (group / "memory.max").exists():
        return int((group / "memory.max").read_text())
    size = int((group / "memory.limit_in_bytes").read_text())
    if is_outermost:
        return _statistics(group).get("hierarchical_memory_limit", size)
    return size


def _used_in(group: Path) -> int:
    """What the kernel cannot drop. A group's own total includes the cache of files, and so sits at its limit."""
    counts = _statistics(group)
    if "anon" in counts:
        return counts["anon"] + counts.get("shmem", 0)
    return counts.get("total_rss", 0) + counts.get("total_shmem", 0)


def _statistics(group: Path) -> dict[str, int]:
    words = (group / "memory.stat").read_text().split()
    return dict(zip(words[::2], map(int, words[1::2])))


def _size_of_job(variables: Mapping[str, str]) -> int:
    """Return 0 if there is no such limit."""
    for name, counter in _SLURM.items():
        size, count = variables.get(name, ""), variables.get(counter, "1")
        if size.isdecimal() and count.isdecimal():
            return int(size) * int(count) << 20
    return 0
