"""Choose the folder of a process's trace.

A process that has joined its job knows its rank. With JAX it knows the name of its run too, and with MPI that comes
from the launcher's id. Before that, processes that were launched together meet in a start-up folder, which they leave
again when they join. It is what remains of a job that never formed.

A process takes its place by creating the first file of its rank, so that none ever writes over another's trace.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from allranks.agent.entries import entries_in, has_entry
from allranks.agent.to_storage.noticeboard import Noticeboard
from allranks.agent.to_storage.timetable import PERIOD
from allranks.protocol.rank import StartRecording
from allranks.trace import layout, records
from allranks.trace.changes import Change
from allranks.trace.checksums import CHECKSUMS
from allranks.trace.entries.process import Death, Identity
from allranks.trace.entries.startup import JAX_INIT, Join
from allranks.trace.reading.latest_snapshot import LatestSnapshot
from allranks.trace.storage.interface import Location
from allranks.verbose import tolerate

_CLAIM = "claim"
_JOIN_SECONDS, _BUCKET_JOIN_SECONDS = 3, 20
_SAMPLED_RANKS, _SAMPLED_IN_BUCKET = 64, 4
_SAME_LAUNCH_SECONDS = 600  # for how long the id of a launcher is taken to be unique


class RankPlace(NamedTuple):
    """A process's place in the folder of a run."""

    folder: Location
    rank: int
    size: int
    restart: int = 0  # how many processes have had this rank before

    @property
    def trace_folder(self) -> Location:
        """The run's folder, but for a restarted rank. That counts its calls from 1 again, so it has its own."""
        if self.restart:
            return layout.restart_folder(self.folder, self.rank, self.restart)
        return self.folder

    @property
    def rank_folder(self) -> Location:
        return layout.rank_folder(self.trace_folder, self.rank)

    @property
    def board(self) -> Noticeboard:
        return Noticeboard(self.folder)


class Placement:
    """Finds and claims places under `out`."""

    def __init__(self, options: StartRecording, out: Location) -> None:
        self._options, self._out = options, out
        self._is_bucket = not out.storage.changes_in_place
        self._began = time.monotonic()
        self._has_exact_rank = options.launcher is not None and options.launcher.is_exact
        self._token = os.urandom(8).hex()
        self._clock_offset: float | None = None  # of a bucket's clock from our monotonic one

    def in_named_run(self, identity: Identity) -> RankPlace:
        """Claim the place of a JAX rank. If that is taken, the process is a restart."""
        place = RankPlace(self._run(identity.run), identity.rank, identity.size)
        while not self._claim(place):
            place = place._replace(restart=place.restart + 1)
        return place

    def in_mpi_world(self, identity: Identity, entered: int) -> RankPlace:
        """Claim the place of a rank that called MPI_Init at `entered`. Earlier jobs with its id are passed over."""
        number = 0
        while True:
            number += 1
            run = self._run(f"{identity.size}-ranks-{self._options.launch}.{number}")
            if self._is_of_earlier_job(run, seconds_ago=(time.time_ns() - entered) / 1e9):
                continue
            place = RankPlace(run, identity.rank, identity.size)
            if self._claim(place):
                return place

    def alone(self) -> RankPlace:
        """The place of a process without peers."""
        return RankPlace(self._run(self._options.fallback_run), 0, 1)

    def is_slow_to_join(self, size: int) -> bool:
        """Whether it is time for a start-up folder. Most jobs form sooner, and spare the storage one."""
        seconds = _BUCKET_JOIN_SECONDS if self._is_bucket else _JOIN_SECONDS
        return time.monotonic() - self._began >= min(seconds + size / 100, self._options.timeout / 2)

    def starting(self, rank: int, size: int) -> RankPlace:
        """Claim a place in the start-up folder. Those of earlier jobs with the same id are passed over."""
        number = 0
        while True:
            number += 1
            run = self._run(f"start-{self._options.launch}.{number}")
            if Noticeboard(run).is_aborted():
                continue
            place = self._claim_at_start(run, rank, size)
            if place is None:
                continue
            if self._is_current(run, place):
                return place
            _claim_of(place).delete()

    def formed_size(self, join: Join, place: RankPlace) -> int | None:
        """The size of the job that the others have formed at the coordinator of `join`, if they have."""
        for name in self._out.list(layout.RUN_PREFIX).folders:
            if not name.endswith(f"-{self._options.launch}"):
                continue
            run = self._out / name
            for theirs in _joins_of_rank_0(run):
                if theirs.coordinator == join.coordinator and self._is_current(run, place):
                    return theirs.size
        return None

    def _run(self, name: str) -> Location:
        return self._out / f"{layout.RUN_PREFIX}{name}"

    def _claim_at_start(self, run: Location, rank: int, size: int) -> RankPlace | None:
        """Claim a rank. An exact launcher gives each once; else a second claim gets a place after the last."""
        choices: Iterable[int] = [rank]
        if not self._has_exact_rank:
            choices = itertools.chain([rank], itertools.count(size))
        for choice in choices:
            place = RankPlace(run, choice, max(size, choice + 1))
            if self._claim(place):
                return place
        return None

    def _claim(self, place: RankPlace) -> bool:
        claim = _claim_of(place)
        if not self._is_bucket:
            return claim.create()
        if claim.create(self._token.encode()):
            return True
        with contextlib.suppress(FileNotFoundError):  # an earlier attempt may have arrived, though it got no answer
            return claim.read() == self._token.encode()
        return False

    def _now(self, run: Location) -> float:
        """The time on the storage's clock. A bucket is asked once, with an object that no other process writes."""
        if not self._is_bucket:
            return Noticeboard(run).now()
        if self._clock_offset is None:
            stamp = self._out / f".now-{self._token}"
            stamp.put()
            self._clock_offset = stamp.info().modified - time.monotonic()
            with tolerate("delete the time stamp", OSError):
                stamp.delete()
        return time.monotonic() + self._clock_offset

    def _is_current(self, run: Location, own: RankPlace) -> bool:
        """Whether a run was written to since this process began. Both times are the storage's own."""
        most = _SAMPLED_IN_BUCKET if self._is_bucket else _SAMPLED_RANKS
        written = dict(itertools.islice(_last_writes(run), most))
        if not written:
            return True
        age = time.monotonic() - self._began
        if self._has_exact_rank:
            age += _SAME_LAUNCH_SECONDS
        latest = max(written, key=written.__getitem__)
        lead = self._now(own.folder) - age - written[latest]
        if self._is_bucket and 0 < lead <= PERIOD:  # a rank that waits for us writes no more often than that
            return not has_entry(_status_in(latest), Death)
        return lead <= 0

    def _is_of_earlier_job(self, run: Location, seconds_ago: float) -> bool:
        """Whether a run is older than our call of MPI_Init, which no peer leaves before all have entered it."""
        try:
            created = (run / layout.MANIFEST).info().modified
            now = self._now(run)
        except FileNotFoundError:
            return False
        except PermissionError:  # another user's, unless all is forbidden
            if run.name in self._out.list(run.name).folders:
                return True
            raise
        entered = math.floor(now - seconds_ago)  # some file systems count whole seconds
        if created >= entered:
            return False
        # Lustre stamps a file by its writer's clock, which may be behind ours. So a small lead needs more evidence.
        return created < entered - _SAME_LAUNCH_SECONDS or _has_ended(run)


def vacate(place: RankPlace) -> None:
    """Remove a rank's files from a provisional folder, and the folder with its last rank."""
    with contextlib.suppress(OSError):
        _clear(place.rank_folder)
    with contextlib.suppress(OSError):  # another rank may be doing the same
        if place.folder.list(layout.RANK_PREFIX).folders:
            return
        (place.folder / layout.MANIFEST).delete()
        for name in place.folder.list(".").folders:  # where the agents meet in a bucket
            _clear(place.folder / name)
        place.board.clear()


def _clear(folder: Location) -> None:
    listing = folder.list()
    for name in listing.folders:
        _clear(folder / name)
    for name in listing.files:
        (folder / name).delete()


def _claim_of(place: RankPlace) -> Location:
    """The file that says that a place is taken. Among plain files, it stays empty until the others are written."""
    if place.folder.storage.changes_in_place:
        return place.rank_folder / CHECKSUMS
    return place.rank_folder / _CLAIM


def _has_ended(run: Location) -> bool:
    """Whether the process of some rank, whichever is found first, has ended."""
    for folder, _ in _last_writes(run):
        return has_entry(_status_in(folder), Death)
    return False


def _last_writes(run: Location) -> Iterator[tuple[Location, float]]:
    """Yield the folder of each rank that has a trace, and when that was last written."""
    for name in run.list(layout.RANK_PREFIX).folders:
        folder = run / name
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if run.storage.changes_in_place:
                yield folder, (folder / records.CLOCK).info().modified
            elif snapshots := folder.list(layout.SNAPSHOT).files:
                yield folder, max(info.modified for info in snapshots.values())


def _status_in(folder: Location) -> list[Change]:
    """The status journal in a rank's folder."""
    if folder.storage.changes_in_place:
        data = (folder / records.STATUS).read()
    else:
        data = LatestSnapshot(folder, folder.list()).read(records.STATUS)
    return [Change(records.STATUS, 0, data)]


def _joins_of_rank_0(run: Location) -> Iterator[Join]:
    """Yield each entry in which rank 0 has completed JAX's start-up."""
    with contextlib.suppress(OSError):
        for join in entries_in(_status_in(layout.rank_folder(run, 0)), Join):
            if (join.call, join.state) == (JAX_INIT, "done"):
                yield join
