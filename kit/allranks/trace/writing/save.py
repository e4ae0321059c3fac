"""Store a trace as whole files, which every storage can take."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from allranks.trace import checksums, layout
from allranks.trace.changes import Change
from allranks.trace.storage import Address, cannot_write, check_path_for_trace, locate
from allranks.trace.storage.interface import Location
from allranks.trace.writing.snapshot_writer import SnapshotWriter

if TYPE_CHECKING:
    from allranks.trace.reading.run import Run


def save(run: Run, address: Address) -> Location:
    """Store a run at `address`, or in a new folder there if that is not empty. Return the folder used."""
    folder = given = locate(address)
    if given.storage.changes_in_place:
        check_path_for_trace(str(given))
    try:
        if not _is_empty(given):
            folder = given / f"{layout.RUN_PREFIX}{os.urandom(6).hex()}"
        layout.write_manifest(folder, run.size)
        list(folder.storage.map(lambda rank: save_rank(folder, rank, run.files_of(rank)), run.ranks))
    except OSError as error:
        raise cannot_write(given, error) from None
    return folder


def save_rank(run: Location, rank: int, files: Mapping[str, bytes]) -> None:
    """Store a rank's files, given by name, in the folder of a run."""
    folder = layout.rank_folder(run, rank)
    if run.storage.changes_in_place:
        _save_plain_files(folder, files)
        return
    writer = SnapshotWriter(folder)
    writer.apply(Change(name, 0, data) for name, data in files.items())
    writer.write()


def _save_plain_files(folder: Location, files: Mapping[str, bytes]) -> None:
    """Store the files as they are. Their checksums come last."""
    sums = checksums.Sums()
    for name, data in files.items():
        stored = sums.add(Change(name, 0, data))
        (folder / name).put(stored.data)
    (folder / checksums.CHECKSUMS).put(checksums.WRITTEN + sums.encode())


def save_folder(source: Path, target: Location) -> None:
    """Store the files of a local folder beside a trace."""
    for file in sorted(source.rglob("*")):
        if file.is_file():
            (target / file.relative_to(source).as_posix()).put(file.read_bytes())


def _is_empty(folder: Location) -> bool:
    try:
        listing = folder.list()
    except FileNotFoundError:
        return True
    return not listing.files and not listing.folders
