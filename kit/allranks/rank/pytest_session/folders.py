"""Give all ranks the same temporary folders."""

from __future__ import annotations

import fcntl
from collections import Counter
from pathlib import Path

import pytest


class SharedFolders:
    """Replaces a factory's `mktemp`. The first rank to ask for a folder makes it, and leaves a link for the others."""

    def __init__(self, factory: pytest.TempPathFactory, basetemp: Path, links: Path) -> None:
        self._make, self._links = factory.mktemp, links
        self.begin_cell(0)
        factory._basetemp = basetemp
        factory._retention_policy = "all"  # only the pytest process knows whether a test failed on any rank
        factory.mktemp = self._mktemp  # type: ignore[method-assign]

    def begin_cell(self, number: int) -> None:
        """Count anew. That keeps the ranks in step, even if one has asked for more folders than the others."""
        self._cell = number
        self._asked: Counter[str] = Counter()

    def _mktemp(self, basename: str, numbered: bool = True) -> Path:
        self._asked[basename] += 1
        link = self._links / f"folder-{self._cell}-{self._asked[basename]}-{str(basename).replace('/', '-')}"
        with open(self._links / "folders.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not link.is_symlink():
                link.symlink_to(self._make(basename, numbered))
        return link.readlink()
