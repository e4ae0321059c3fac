"""The ranks that hold devices. A `process_index` need not be a rank: a TPU slice numbers its processes itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

# By platform, for backends of several processes: gives the ranks of process indices. The probes fill it in.
translations: dict[str, Callable[[list[int]], list[int]]] = {}


def ranks_of(devices: Iterable[Any]) -> list[int]:
    """The rank of each of these devices of one backend. It waits for no other rank."""
    devices = list(devices)
    indices = [device.process_index for device in devices]
    if devices and devices[0].platform in translations:
        return translations[devices[0].platform](indices)
    return indices
