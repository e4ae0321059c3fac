"""How a run lies in a storage: a manifest, and a `rank-N` folder with the files of each rank.

See docs/reference/trace-format.md.
"""

from __future__ import annotations

import json
import re
from time import time_ns
from typing import NamedTuple

from allranks import ranges
from allranks.errors import AllranksError
from allranks.trace.storage.interface import FolderListing, Location

MANIFEST = "trace.json"
RUN_PREFIX = "run-"  # of the folders in one that holds several runs
RANK_PREFIX = "rank-"
MAX_FILE_SIZE = 512 << 20

PLAIN_FORMAT = 1  # a rank's folder has its files as they are
SNAPSHOT_FORMAT = 2  # it has them in `snapshots`
SNAPSHOT = "snapshot"
SEGMENTS = "segments"  # a folder of their own keeps the listing short that every reader needs

_RANK = re.compile(RANK_PREFIX + r"(0|[1-9][0-9]*)")
_SNAPSHOT = re.compile(SNAPSHOT + r"-([1-9][0-9]{0,17})")
_RESTART = re.compile(r"restart-([0-9]{1,9})-of-rank-([0-9]{1,9})")


class Manifest(NamedTuple):
    size: int  # the number of ranks
    created: int  # in nanoseconds; of several runs, a reader opens the newest
    format: int = PLAIN_FORMAT


def rank_folder(run: Location, rank: int) -> Location:
    return run / f"{RANK_PREFIX}{rank}"


def snapshot_in(folder: Location, number: int) -> Location:
    """Snapshots count from 1, and the one with the highest number holds."""
    return folder / f"{SNAPSHOT}-{number}"


def segment_in(folder: Location, number: int) -> Location:
    return folder / SEGMENTS / str(number)


def snapshots_in(listing: FolderListing) -> list[int]:
    """The numbers of the snapshots in a rank's folder, newest first."""
    numbers = []
    for name in listing.files:
        if match := _SNAPSHOT.fullmatch(name):
            numbers.append(int(match[1]))
    return sorted(numbers, reverse=True)


def restart_folder(run: Location, rank: int, number: int) -> Location:
    """Where a run keeps the trace of a later process of a rank. It is laid out like a run."""
    return run / f"restart-{number}-of-rank-{rank}"


def ranks_in(listing: FolderListing) -> list[int]:
    """The ranks that have a folder in a run, in order."""
    ranks = []
    for name in listing.folders:
        match = _RANK.fullmatch(name)
        if match and int(match[1]) < ranges.MAX_RANKS:
            ranks.append(int(match[1]))
    return sorted(ranks)


def restarts_in(listing: FolderListing) -> dict[int, str]:
    """For each rank of a run that was restarted, the name of the folder of its latest process."""
    latest: dict[int, tuple[int, str]] = {}
    for name in listing.folders:
        if match := _RESTART.fullmatch(name):
            rank, restart = int(match[2]), (int(match[1]), name)
            latest[rank] = max(restart, latest.get(rank, restart))
    return {rank: name for rank, (_, name) in latest.items()}


def write_manifest(run: Location, size: int) -> None:
    """Declare a run of `size` ranks that begins now."""
    version = PLAIN_FORMAT if run.storage.changes_in_place else SNAPSHOT_FORMAT
    fields = {"format": version, "size": size, "created": time_ns()}
    (run / MANIFEST).put(json.dumps(fields).encode())


def ensure_manifest(run: Location, size: int) -> None:
    """Give a run a manifest for at least `size` ranks, unless it has one. Several ranks may do this at once."""
    if not has_manifest(run, size):
        write_manifest(run, size)


def has_manifest(run: Location, size: int) -> bool:
    """Whether a run has a manifest for at least `size` ranks."""
    try:
        return read_manifest(run).size >= size
    except FileNotFoundError:
        return False
    except AllranksError:
        if run.storage.changes_in_place:
            raise
        return False  # in a mounted bucket, another rank may be in the middle of writing it


def read_manifest(run: Location) -> Manifest:
    """Raises OSError if it cannot be read, and AllranksError if it cannot be used."""
    try:
        fields = json.loads((run / MANIFEST).read())
        _check_format(run, int(fields["format"]))  # first, since a newer format may have other fields
        manifest = Manifest(int(fields["size"]), int(fields["created"]), int(fields["format"]))
        if manifest.size < 1:
            raise ValueError(manifest.size)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise AllranksError(f"{run / MANIFEST} is damaged. Copy the trace again, or record it anew.") from None
    if manifest.size > ranges.MAX_RANKS:
        raise AllranksError(f"The trace in {run} has {manifest.size} ranks; the limit is {ranges.MAX_RANKS:,}.")
    return manifest


def _check_format(run: Location, version: int) -> None:
    if version < 1:
        raise ValueError(version)
    if version > SNAPSHOT_FORMAT:
        raise AllranksError(
            f"The trace in {run} has format {version}, and this allranks reads up to format {SNAPSHOT_FORMAT}. "
            "Upgrade allranks."
        )
