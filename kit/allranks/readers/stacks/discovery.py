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
from allranks.readers.stacks.sightings import Process, Stage

_MPI = re.compile(r"/libmpi[^/\n]*\.so")
_GRPC_THREADS = ("grpc_", "event_engine")  # JAX's coordination service starts these, and a fork does not inherit them


class Tree:
    """The processes of this host, as they were at one moment."""

    def __init__(self) -> None:
        self._parents = {p.pid: p.info["ppid"] for p in psutil.process_iter(["ppid"]) if p.pid != os.getpid()}
        self._children: dict[int, list[int]] = defaultdict(list)
        for pid, parent in self._parents.items():
            self._children[parent].append(pid)

    def family(self, pids: Iterable[int]) -> Iterator[int]:
        for pid in pids:
            yield pid
            yield from self.family(self._children[pid])

    def ranks(self, pids: Sequence[int]) -> list[Process]:
        """The list may name a launcher, its ranks and their workers all together, as that of `pgrep` does."""
        descendants = set(self.family(child for pid in pids for child in self._children[pid]))
        return [rank for pid in dict.fromkeys(pids) if pid not in descendants for rank in self._ranks_under(pid)]

    def named_ranks(self, pids: Sequence[int]) -> list[Process]:
        for pid in pids:
            if pid not in self._parents:
                raise AllranksError(
                    f"There is no process {pid} on {socket.gethostname()}. Give the PID of a rank or of its launcher, "
                    "on the host where it runs, or --job for a Slurm job."
                )
        return [
            msgspec.structs.replace(rank, given=pids.index(rank.pid)) if rank.pid in pids else rank
            for rank in self.ranks(pids)
        ]

    def _ranks_under(self, pid: int) -> list[Process]:
        own = _python_process(pid)
        below = [rank for child in self._children[pid] for rank in self._ranks_under(child)]
        if own is None or any(_has_launched(own, child) for child in below):
            return below
        # Rank 0 may start its peers itself.
        peers = [child for child in below if child.program == own.program and _has_grpc_threads(child.pid)]
        return [own, *peers]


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
        has_mpi = bool(_MPI.search(maps))
        stage = Stage.IMPORTED if "/jaxlib/" in maps else Stage.PYTHON
        if has_mpi or (stage is Stage.IMPORTED and _has_grpc_threads(pid)):
            stage = Stage.JOINED
        return Process(pid, socket.gethostname(), process.create_time(), stage, has_mpi, _program(command), variables)
    except (OSError, psutil.Error):  # it has ended
        return None


def _program(command: Sequence[str]) -> str:
    """Of code after `-c`, only the start counts: multiprocessing puts each child's own arguments into it."""
    return next((word.partition("(")[0][:200] for word in command[1:] if not word.startswith("-")), "")


def _has_grpc_threads(pid: int) -> bool:
    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text(errors="replace").startswith(_GRPC_THREADS):
                return True
    return False
