"""Store a run as a folder, and load it again. See docs/trace-format.md.

The folder holds a manifest, and a `rank-N` folder with the files of each rank.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from time import time_ns
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from allranks import ranges
from allranks.errors import AllranksError
from allranks.trace import checksums, records
from allranks.trace.changes import Change
from allranks.trace.disk import Disk

if TYPE_CHECKING:
    from allranks.trace.run import Run
    from allranks.trace.stored import StoredRun

MANIFEST = "trace.json"
MAX_FILE_SIZE = 512 << 20


class _Manifest(NamedTuple):
    size: int  # the number of ranks
    created: int


def create(folder: Path, size: int) -> None:
    """Make the folder and its manifest, for at least `size` ranks. Several ranks may do this at once."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (folder / MANIFEST).exists() or _read_manifest(folder).size < size:
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as scratch:
            json.dump({"format": records.FORMAT, "size": size, "created": time_ns()}, scratch)
        os.replace(scratch.name, folder / MANIFEST)


def of_restart(folder: Path, rank: int, number: int) -> Path:
    """Where a run keeps the trace of a later process of a rank."""
    return folder / f"restart-{number}-of-rank-{rank}"


def restarts(folder: Path) -> dict[int, Path]:
    """For each rank that was restarted, the trace of its latest process."""
    found = []
    for name in os.listdir(folder):
        if match := re.fullmatch(r"restart-([0-9]{1,9})-of-rank-([0-9]{1,9})", name):
            found.append((int(match[1]), int(match[2]), folder / name))
    return {rank: path for _, rank, path in sorted(found)}


class RankCopy:
    """Writes a rank's files and their checksums, from the first change on.

    Each file is written and closed at once. On NFS and Lustre, other hosts would not see writes to a memory map.
    """

    def __init__(self, rank_folder: Path) -> None:
        rank_folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = rank_folder
        self._sums = checksums.Sums()
        self._created: set[str] = set()

    def apply(self, changes: Iterable[Change]) -> None:
        """After an error the copy is of no further use."""
        by_file: dict[str, list[Change]] = {}
        for change in changes:
            if change.file == records.CLOCK:
                change = change._replace(data=checksums.checked_clock(change.data))
            else:
                self._sums.add(change)
            by_file.setdefault(change.file, []).append(change)
        sums_change = by_file.keys() != {records.CLOCK}
        if sums_change:
            with self._open(checksums.CHECKSUMS) as file:
                file.write(checksums.WRITING)
        for name, parts in by_file.items():
            with self._open(name) as file:
                for part in parts:
                    file.seek(part.offset)
                    file.write(part.data)
        if sums_change:
            with self._open(checksums.CHECKSUMS) as file:
                file.write(checksums.WRITING + self._sums.encode())
                file.truncate()
                file.seek(0)
                file.write(checksums.WRITTEN)

    def _open(self, name: str) -> BinaryIO:
        """A file that someone has removed is not made again, since it would lack its beginning."""
        flags = os.O_WRONLY if name in self._created else os.O_WRONLY | os.O_CREAT
        self._created.add(name)
        return open(os.open(self._folder / name, flags, 0o600), "wb")


def write(folder: Path, rank: int, changes: Iterable[Change]) -> RankCopy:
    copy = RankCopy(folder / f"rank-{rank}")
    copy.apply(changes)
    return copy


def save(run: Run, path: Path) -> Path:
    """Store a run in `path`, or beside the run that `path` already holds. Return the folder used."""
    try:
        folder = path
        if path.is_dir() and any(path.iterdir()):
            folder = Path(tempfile.mkdtemp(prefix="run-", dir=path))
        create(folder, run.size)
        for rank in run.ranks:
            write(folder, rank, run.files_of(rank))
    except OSError as error:
        raise AllranksError(f"Cannot write the trace to {path}: {error.strerror}. Choose another folder.") from None
    return folder


def load(path: Path) -> StoredRun:
    """Load the run in `path`, or the newest if it holds several. Its rings are read with each cell."""
    from allranks.trace.stored import StoredRun, all_damaged  # imports NumPy, which a writer does not need

    try:
        manifests = Disk().retry(lambda: _find_runs(path))
        folder = max(manifests, key=lambda folder: manifests[folder].created)
        run = StoredRun(folder, manifests[folder].size, MAX_FILE_SIZE, Disk().retry(lambda: restarts(folder)))
        if len(manifests) > 1:
            run.problems.append(f"{path} holds {len(manifests)} runs. This is the newest, {folder.name}.")
    except OSError as error:
        remedy = "Check its permissions." if isinstance(error, PermissionError) else "Try again, or copy the trace."
        raise AllranksError(f"Cannot read {error.filename or path}: {error.strerror}. {remedy}") from None
    if not run.cell_numbers():
        if run.has_damage:
            raise all_damaged(folder)
        raise AllranksError(f"The trace in {folder} holds no rank that ran any code. Was it copied whole?")
    return run


def _find_runs(path: Path) -> dict[Path, _Manifest]:
    """Return the manifest of each run in `path`, by the run's folder. There is at least one."""
    manifests = {path: _read_manifest(path)} if (path / MANIFEST).is_file() else {}
    # `glob` would hide a failed read, and an older run could then pass for the newest.
    for name in os.listdir(path) if path.is_dir() else ():
        if name.startswith("run-"):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                manifests[path / name] = _read_manifest(path / name)
    if manifests:
        return manifests
    remedy = "Give the folder that --out or `%ranks save` wrote."
    if not path.exists():
        raise AllranksError(f"{path} does not exist. {remedy}")
    raise AllranksError(f"{path} holds no trace: it has no {MANIFEST}. {remedy}")


def _read_manifest(folder: Path) -> _Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        _check_format(folder, int(fields["format"]))  # first, since a newer format may have other fields
        manifest = _Manifest(int(fields["size"]), int(fields["created"]))
        if manifest.size < 1:
            raise ValueError(manifest.size)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise AllranksError(f"{folder / MANIFEST} is damaged. Copy the trace again, or record it anew.") from None
    if manifest.size > ranges.MAX_RANKS:
        raise AllranksError(f"The trace in {folder} has {manifest.size} ranks; the limit is {ranges.MAX_RANKS:,}.")
    return manifest


def _check_format(folder: Path, version: int) -> None:
    if version < 1:
        raise ValueError(version)
    if version > records.FORMAT:
        raise AllranksError(
            f"The trace in {folder} has format {version}, and this allranks reads up to format {records.FORMAT}. "
            "Upgrade allranks."
        )
