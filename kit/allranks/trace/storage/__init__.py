"""Where stored traces are kept. `interface` has the operations, and `local` serves them from a folder."""

from __future__ import annotations

import os

from allranks.trace.storage.interface import Location
from allranks.trace.storage.local import LocalStorage

Address = str | os.PathLike[str] | Location


def locate(address: Address) -> Location:
    """Choose the storage for what a user has named. A location stays as it is."""
    if isinstance(address, Location):
        return address
    return Location(LocalStorage(address))
