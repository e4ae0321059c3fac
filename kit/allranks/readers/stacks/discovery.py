"""Find the ranks among a process and its descendants, and leave out launchers, wrappers and a rank's own workers."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import psutil

from allranks.errors import AllranksError
from allranks.readers.stacks.access import forbidden
from allranks.readers.stacks.numbering import claims, launcher_variables
from allranks.trace.sightings import Process, Stage

_MPI = re.compile(r"/libmpi[^/\n]*\.so")
_GRPC_THREADS = ("grpc_", "event_engine")  # JAX's coordination service starts these, and a fork does not inherit them


class Tree:
    """The processes of this host, as they were at one moment."""

    def __init__(self) -> None:
        self._pids = set()
        self._children: dict[int, list[int]] = defaultdict(list)
        for process in psutil.process_iter(["ppid"]):
            if process.pid != os.getpid():
                self._pids.add(process.pid)
                self._children[process.info["ppid"]].append(process.pid)

    def family(self, pids: Iterable[int]) -> Iterator[int]:
        """Yield these processes and all their descendants."""
        for pid in pids:
            yield pid
            yield from self.family(self._children[pid])

    def ranks(self, pids: Sequence[int]) -> list[Process]:
        """Return the ranks in or under these processes.

        The list may name a launcher, its ranks and their workers all together, as that of `pgrep` does.
        """
        descendants: set[int] = set()
        for pid in pids:
            descendants.update(self.family(self._children[pid]))
        return self._ranks_among([pid for pid in dict.fromkeys(pids) if pid not in descendants])

    def named_ranks(self, pids: Sequence[int]) -> list[Process]:
        """Return the ranks in or under the processes that a user has named, which must all exist."""
        for pid in pids:
            if pid not in self._pids:
                raise AllranksError(
                    f"There is no process {pid} on {socket.gethostname()}. Give the PID of a rank or of its launcher, "
                    "on the host where it runs, or --job for a Slurm job."
                )
        ranks = self.ranks(pids)
        for index, rank in enumerate(ranks):
            if rank.pid in pids:
                ranks[index] = msgspec.structs.replace(rank, given=pids.index(rank.pid))
        return ranks

    def _ranks_among(self, pids: Iterable[int]) -> list[Process]:
        ranks = []
        for pid in pids:
            ranks += self._ranks_under(pid)
        return ranks

    def _ranks_under(self, pid: int) -> list[Process]:
        own = _python_process(pid)
        below = self._ranks_among(self._children[pid])
        if own is None or any(_has_launched(own, child) for child in below):
            return below
        # Rank 0 may start its peers itself.
        return [own, *(child for child in below if _is_peer(own, child))]


def _is_peer(parent: Process, child: Process) -> bool:
    return child.program == parent.program and _has_grpc_threads(child.pid)


def _has_launched(parent: Process, child: Process) -> bool:
    return child.stage > parent.stage or bool(claims(child) - claims(parent))


def _python_process(pid: int) -> Process | None:
    try:
        process = psutil.Process(pid)
        command = process.cmdline()
        try:
            maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
            if "/libpython" not in maps and not Path(process.exe()).name.startswith("python"):
                return None
            variables = launcher_variables(process.environ())
        except (PermissionError, psutil.AccessDenied):
            if command and Path(command[0]).name.startswith("python"):
                raise forbidden(pid) from None
            return None  # such as sudo
        return Process(
            pid,
            host=socket.gethostname(),
            started=process.create_time(),
            stage=_stage(pid, maps),
            has_mpi=bool(_MPI.search(maps)),
            program=_program(command),
            variables=variables,
        )
    except (OSError, psutil.Error):  # it has ended
        return None


def _stage(pid: int, maps: str) -> Stage:
    if _MPI.search(maps):
        return Stage.JOINED
    if "/jaxlib/" not in maps:
        return Stage.PYTHON
    return Stage.JOINED if _has_grpc_threads(pid) else Stage.IMPORTED


def _program(command: Sequence[str]) -> str:
    """Return the script or module, or the start of the code after `-c`: multiprocessing varies the rest of that."""
    for word in command[1:]:
        if not word.startswith("-"):
            return word.partition("(")[0][:200]
    return ""


def _has_grpc_threads(pid: int) -> bool:
    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text(errors="replace").startswith(_GRPC_THREADS):
                return True
    return False
