"""Find out whether all ranks of a job write to one folder.

Its path proves nothing, since each host may have its own under that name. Only the ranks' traces do. So a folder
counts as shared from the moment that it is seen to hold them all, however late a slow file server shows that.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

import psutil

from allranks.agent.to_storage.placement import RankPlace
from allranks.runtimes.launchers import LOCAL_SIZES, SLURM_HOSTS
from allranks.trace import layout
from allranks.trace.entries.startup import Join
from allranks.trace.records import digest
from allranks.trace.storage.mounted import is_in_bucket

_SHARED = ".shared"
_AGENT = "allranks.agent.to_storage.agent"
_NETWORK = re.compile(r"nfs|lustre|gpfs|beegfs|ceph|cifs|smb|panfs|wekafs|dvs|afs|fuse|virtiofs")


def count_ranks(place: RankPlace, expected: int, *, may_list: bool) -> int:
    """Return how many of the `expected` ranks are known to write to a folder.

    Whoever lists them all leaves a notice, which spares the others a listing.
    """
    with contextlib.suppress(OSError):
        if expected == 1 or place.board.read(_SHARED) is not None:
            return expected
        if may_list:
            count = len(layout.ranks_in(place.folder.list(layout.RANK_PREFIX)))
            if count >= expected:
                place.board.claim(_SHARED)
            return count
    return 1


class OtherFolders:
    """Tells ranks that write to another folder from those that are not recorded, or have never started.

    Each agent holds an empty file whose name gives its launch and its folder, for the others on its host to see.
    """

    def __init__(self, launch: str, out: str) -> None:
        self._out = out if is_in_bucket(out) else os.path.realpath(out)  # a mount whose store is away may hang
        self._of_launch = f"allranks-launch-{launch}-"
        mounts = 0
        with contextlib.suppress(OSError):
            mounts = os.stat("/proc/self/ns/mnt").st_ino
        self._own = f"{self._of_launch}{digest(self._out, mounts):016x}"
        if hasattr(os, "memfd_create"):
            os.memfd_create(self._own)

    def are_likely(self, size: int, join: Join | None) -> bool:
        """Whether the ranks that our folder lacks, of a job of this size, are likely to have folders of their own."""
        if self._is_seen_on_this_host():
            return True
        return not _is_on_one_host(size, join) and not _is_on_a_server(Path(self._out))

    def _is_seen_on_this_host(self) -> bool:
        for process in psutil.process_iter(["cmdline"]):
            if _AGENT not in (process.info["cmdline"] or ()):
                continue
            for name in _open_files(process.pid):
                if self._of_launch in name and self._own not in name:
                    return True
        return False


def _open_files(pid: int) -> list[str]:
    names = []
    with contextlib.suppress(OSError):  # it has ended, or is another user's
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                names.append(os.readlink(link))
    return names


def _is_on_one_host(size: int, join: Join | None) -> bool:
    """Whether the launcher's variables say so, or else the coordinator's address."""
    for name in LOCAL_SIZES:
        if name in os.environ:
            return os.environ[name] == str(size)
    if SLURM_HOSTS in os.environ:
        return os.environ[SLURM_HOSTS] == "1"
    return join is not None and join.is_on_loopback


def _is_on_a_server(folder: Path) -> bool:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    for path in (folder, *folder.parents):
        if path in kinds:
            return _NETWORK.match(kinds[path]) is not None
    return False
