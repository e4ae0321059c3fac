"""Read log files into the cell that the diagnosis takes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from allranks.errors import AllranksError
from allranks.logs.formats.calls import Calls
from allranks.logs.formats.xla import Warnings
from allranks.logs.job import as_cell
from allranks.logs.text import LogFile
from allranks.trace.cell import NO_EVENTS, Cell, RankCell
from allranks.trace.entries import Message
from allranks.trace.ranges import label

_LOOKED_FOR = (
    "Looked for the lines of MPI4JAX_DEBUG=1, such as `r0 | Ab3dE6gH | MPI_Allreduce with 5 items` or "
    "`r0 | MPI_Allreduce START with 5 items`, for XLA's rendezvous warnings (`... and may be stuck`) and for GPU "
    "runtime errors. Set MPI4JAX_DEBUG=1 and keep both stdout and stderr, or run the job under `allranks record`."
)


def read_logs(paths: Sequence[Path]) -> Cell:
    """The files are those of one job: one for all ranks, one a host or one a rank."""
    files = [LogFile(path) for path in sorted(set(paths), key=_in_counting_order)]
    calls, warnings = Calls(), Warnings()
    for index, file in enumerate(files):
        for text in file.pieces():
            calls.read(text, index)
            warnings.read(text, index)
    useful = calls.files | {index for index, _ in warnings.writers}
    if not useful:
        reasons = [_why_nothing(file) for file in files[:3]] or ["No log file was given."]
        raise AllranksError(" ".join([*reasons, *["Nor is there in the others."] * (len(files) > 3), _LOOKED_FOR]))
    cell = as_cell(calls, files)
    notes = [*cell.problems, *_add_warnings(cell, warnings, calls, len(files))]
    notes += [f"{file.path.name} could be unpacked only in part: {file.damage}." for file in files if file.damage]
    if unused := [file.path.name for index, file in enumerate(files) if index not in useful]:
        notes.append(
            f"There is no MPI call or XLA warning in {', '.join(unused[:5])}{' and others' * (len(unused) > 5)}."
        )
    name = files[0].path.name + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    return dataclasses.replace(cell, name=name, size=max(cell.size, max(cell.ranks) + 1), problems=tuple(notes))


def _in_counting_order(path: Path) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(path)) + str(path)


def _why_nothing(file: LogFile) -> str:
    if file.damage:
        return f"{file.path} is a damaged archive ({file.damage}): copy it again."
    if file.empty:
        return f"{file.path} is empty."
    if file.binary:
        return f"{file.path} is a binary file, not a text log or one packed with gzip, bzip2 or xz."
    return f"There is nothing to read in {file.path}."


def _add_warnings(cell: Cell, warnings: Warnings, calls: Calls, files: int) -> Iterator[str]:
    """Give the standing messages to their ranks, and yield the notes on them."""
    guessed, withdrawn = set(), 0
    for (file, rank), messages in warnings.writers.items():
        if rank is None:
            writers = [number for number, history in calls.ranks.items() if history.file == file]
            rank = min(writers, default=0 if calls.ranks else file)
            guessed |= {rank} if messages.standing and (len(writers) > 1 or not writers) else set()
        seen = cell.ranks.setdefault(rank, RankCell(rank, NO_EVENTS, now=0))
        seen.messages += tuple(Message(seen.now, text) for text in messages.standing)
        withdrawn += messages.withdrawn
    if guessed:
        how = "taking the files in order of their names" if files > 1 and not calls.ranks else "as a stand-in"
        yield f"The log does not say which rank wrote XLA's lines. They are shown under {label(guessed)}, {how}."
    if withdrawn:
        count = "a warning" if withdrawn == 1 else f"{withdrawn:,} warnings"
        yield (
            f"XLA withdrew {count} that a thread may be stuck: that wait ended. "
            "This does not show that the job is healthy, since XLA does not warn of most hangs."
        )
