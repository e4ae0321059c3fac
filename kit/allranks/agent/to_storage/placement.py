"""Choose the folder of a process's trace.

A process that has joined its job knows its rank. With JAX it knows the name of its run too, and with MPI that comes
from the launcher's id. Before that, processes that were launched together meet in a start-up folder, which they leave
again when they join. It is what remains of a job that never formed.

A process takes its place by creating its rank's folder, so that none ever writes over another's trace.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from allranks.protocol.rank import StartRecording
from allranks.trace import folder, records
from allranks.trace.entries import JAX_INIT, Identity, Join

ABORT = "abort"
_SAMPLED_RANKS = 64
_DEATH = b'{"entry":"death"'
_SAME_LAUNCH_SECONDS = 600  # for how long the id of a launcher is taken to be unique


class Place(NamedTuple):
    folder: Path
    rank: int
    size: int
    restart: int = 0  # how many processes have had this rank before

    @property
    def trace_folder(self) -> Path:
        """A restarted rank counts its calls from 1 again, so its trace is one of its own."""
        return folder.of_restart(self.folder, self.rank, self.restart) if self.restart else self.folder

    @property
    def rank_folder(self) -> Path:
        return self.trace_folder / f"rank-{self.rank}"


class Placement:
    def __init__(self, options: StartRecording) -> None:
        self._options, self._out = options, Path(options.out)
        self._began = time.monotonic()

    def in_named_run(self, identity: Identity) -> Place:
        place = Place(self._out / f"run-{identity.run}", identity.rank, identity.size)
        while not _claim(place):
            place = place._replace(restart=place.restart + 1)
        return place

    def in_mpi_world(self, identity: Identity, entered: int) -> Place:
        """`entered` is when the rank called MPI_Init. Earlier jobs with the same id are passed over."""
        number = 0
        while True:
            number += 1
            run = self._out / f"run-{identity.size}-ranks-{self._options.launch}.{number}"
            place = Place(run, identity.rank, identity.size)
            if not _is_of_earlier_job(run, seconds_ago=(time.time_ns() - entered) / 1e9) and _claim(place):
                return place

    def alone(self) -> Place:
        return Place(self._out / f"run-{self._options.fallback_run}", 0, 1)

    def is_slow_to_join(self, size: int) -> bool:
        """Most jobs form in time, and then spare the file system a start-up folder."""
        return time.monotonic() - self._began >= min(3 + size / 100, self._options.timeout / 2)

    def starting(self, rank: int, size: int) -> Place:
        """Claim a place in the start-up folder. Those of earlier jobs with the same id are passed over."""
        for number in itertools.count(1):
            run = self._out / f"run-start-{self._options.launch}.{number}"
            if (run / ABORT).exists():
                continue
            # A launcher gives each rank once. Without one, a second claim to a rank gets a place after the last.
            choices = [rank] if self._options.launcher else itertools.chain([rank], itertools.count(size))
            place = next(filter(_claim, (Place(run, choice, max(size, choice + 1)) for choice in choices)), None)
            if place and self._is_current(run, place):
                break
            if place:
                place.rank_folder.rmdir()
        assert place
        return place

    def formed_size(self, join: Join, place: Place) -> int | None:
        """The size of the job that the others have formed at the same coordinator, if they have."""
        for run in self._out.glob(f"run-*-{self._options.launch}"):
            for theirs in _joins_of_rank_0(run):
                if theirs["coordinator"] == join.coordinator and self._is_current(run, place):
                    return int(theirs["size"])
        return None

    def _is_current(self, run: Path, own: Place) -> bool:
        """Whether a run was written to since this process began. Both times are the file system's own."""
        clocks = itertools.islice(run.glob(f"rank-*/{records.CLOCK}"), _SAMPLED_RANKS)
        written = max((clock.stat().st_mtime for clock in clocks), default=None)
        age = time.monotonic() - self._began + (_SAME_LAUNCH_SECONDS if self._options.launcher else 0)
        return written is None or written >= file_system_time(own.rank_folder) - age


def file_system_time(own_folder: Path) -> float:
    """Hosts' clocks may differ, but a file server stamps all files by its own. This needs no free space."""
    os.utime(own_folder)
    return own_folder.stat().st_mtime


def vacate(place: Place) -> None:
    """Remove a rank's files from a provisional folder, and the folder with its last rank."""
    shutil.rmtree(place.rank_folder, ignore_errors=True)
    with contextlib.suppress(OSError), os.scandir(place.folder) as entries:  # another rank may be doing the same
        if not any(entry.name.startswith("rank-") for entry in entries):
            for file in [place.folder / folder.MANIFEST, *place.folder.glob(".*")]:
                file.unlink(missing_ok=True)
            place.folder.rmdir()


def _claim(place: Place) -> bool:
    place.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    place.trace_folder.mkdir(mode=0o700, exist_ok=True)
    try:
        place.rank_folder.mkdir(mode=0o700)
    except FileExistsError:
        return False
    return True


def _is_of_earlier_job(run: Path, seconds_ago: float) -> bool:
    """No rank leaves MPI_Init before all have entered it, so the run of our peers is younger than our own call."""
    try:
        created = (run / folder.MANIFEST).stat().st_mtime
    except FileNotFoundError:
        return False
    except PermissionError:  # another user's
        return True
    entered = math.floor(file_system_time(run) - seconds_ago)  # some file systems count whole seconds
    if created >= entered:
        return False
    # Lustre stamps a file by its writer's clock, which may be behind ours. So a small lead needs more evidence.
    return created < entered - _SAME_LAUNCH_SECONDS or _has_ended(run)


def _has_ended(run: Path) -> bool:
    journal = next(run.glob(f"rank-*/{records.STATUS}"), None)
    return journal is not None and _DEATH in journal.read_bytes()


def _joins_of_rank_0(run: Path) -> Iterator[dict[str, str]]:
    with contextlib.suppress(OSError, ValueError), open(run / "rank-0" / records.STATUS, "rb") as journal:
        for entry in map(json.loads, journal):
            if entry.get("call") == JAX_INIT and entry.get("state") == "done":
                yield entry
