"""How much memory a rank uses, on its host and on its devices, and where that grows. All sizes are bytes."""

from __future__ import annotations

from typing import Annotated

import msgspec

from allranks.trace.entries.base import Entry, Frame, Part, Time

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

NEARLY_FULL = 0.9  # of a limit


class LimitOf:
    """What sets a limit."""

    GROUP = "cgroup"
    JOB = "job"  # Slurm, for all ranks on one host
    MACHINE = "machine"
    DEVICE = "device"


class MemoryLimit(Part, frozen=True, array_like=True):
    of: str
    size: Count
    used: Count | None  # by all that it covers, without caches that the kernel can drop; None if nothing counts that
    key: int = 0  # tells the control groups of one host apart


class MemoryUse(Entry, frozen=True):
    """One sample of a series that gets sparser as the cell gets older."""

    time: Time
    used: Count
    least: Count  # since the sample before
    calls: Count  # the records that the rank had written
    limits: tuple[MemoryLimit, ...] = ()

    @property
    def tightest_limit(self) -> MemoryLimit | None:
        return min(self.limits, key=self.room_under, default=None)

    @property
    def nearly_full_limits(self) -> list[MemoryLimit]:
        return [limit for limit in self.limits if self.room_under(limit) <= (1 - NEARLY_FULL) * limit.size]

    @property
    def is_nearly_full(self) -> bool:
        return bool(self.nearly_full_limits)

    def room_under(self, limit: MemoryLimit) -> int:
        """What is left under one of the `limits`, as far as this rank alone can tell."""
        if limit.used is None:
            return max(0, limit.size - self.used)
        return max(0, limit.size - limit.used)


class HostMemory(MemoryUse, tag="host_memory", frozen=True):
    """What is resident or swapped out, without mapped files and our own rings. The agent writes it."""

    children: Count = 0  # the part of `used` that the rank's child processes have for themselves


class DeviceMemory(MemoryUse, tag="device_memory", frozen=True):
    """What JAX has allocated on the fullest of the rank's devices. The rank writes it."""

    device: str = ""


class Gain(Part, frozen=True):
    frame: Frame | None  # None where the line could not be told
    size: int  # negative for a line that has given more back


class MemoryGains(Entry, tag="memory_gains", frozen=True):
    """The lines at which a rank took memory that it did not give back. A later entry with this `since` replaces it."""

    time: Time
    since: Time
    gains: tuple[Gain, ...]
    on_device: bool = False
