"""Read a job's log files into a `Cell`, so that they are diagnosed and shown like a trace.

Every format sees every piece of every file. `job.as_cell` then makes records of the calls that they found.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from allranks.errors import AllranksError
from allranks.logs.calls import Calls
from allranks.logs.contents import LogContents
from allranks.logs.formats import FORMATS
from allranks.logs.job import as_cell
from allranks.logs.text import LogFile
from allranks.trace.cell import NO_EVENTS, Cell, RankCell
from allranks.trace.entries import Message
from allranks.trace.ranges import label

_MAX_FILES_EXPLAINED = 3
_MAX_FILES_NAMED = 5


def read_logs(paths: Sequence[Path]) -> Cell:
    """Read the files of one job: one for all ranks, one per host or one per rank."""
    files = [LogFile(path) for path in sorted(set(paths), key=_natural_order)]
    contents = LogContents()
    for index, file in enumerate(files):
        for text in file.pieces():
            for log_format in FORMATS:
                log_format.read(text, index, contents)
    if not contents.useful_files:
        raise _nothing_found(files)

    cell = as_cell(contents.calls, files)
    guessed_ranks = _add_messages(cell, contents)
    notes = (
        *cell.problems,
        *_notes_on_messages(contents, guessed_ranks, len(files)),
        *_notes_on_files(files, contents.useful_files),
    )
    name = files[0].path.name
    if len(files) > 1:
        name += f" and {len(files) - 1} more"
    return dataclasses.replace(cell, name=name, size=max(cell.size, max(cell.ranks) + 1), problems=notes)


def _natural_order(path: Path) -> str:
    """A sort key that puts `job.2.log` before `job.10.log`."""
    padded = re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(path))
    return padded + str(path)


def _nothing_found(files: Sequence[LogFile]) -> AllranksError:
    sentences = [_why_unusable(file) for file in files[:_MAX_FILES_EXPLAINED]]
    if not files:
        sentences.append("No log file was given.")
    if len(files) > _MAX_FILES_EXPLAINED:
        sentences.append("The other files hold nothing to read either.")
    looked_for = ", for ".join(log_format.LOOKS_FOR for log_format in FORMATS)
    sentences.append(f"Looked for {looked_for}.")
    sentences.append("Set MPI4JAX_DEBUG=1 and keep both stdout and stderr, or run the job under `allranks record`.")
    return AllranksError(" ".join(sentences))


def _why_unusable(file: LogFile) -> str:
    if file.damage:
        return f"{file.path} is a damaged archive ({file.damage}): copy it again."
    if file.empty:
        return f"{file.path} is empty."
    if file.binary:
        return f"{file.path} is a binary file, not a text log or one packed with gzip, bzip2 or xz."
    return f"There is nothing to read in {file.path}."


def _add_messages(cell: Cell, contents: LogContents) -> set[int]:
    """Give each rank the runtime's messages that were not withdrawn. Return the ranks that are only a guess."""
    guessed_ranks = set()
    for (file, rank), messages in contents.messages.items():
        if rank is None:
            rank, certain = _rank_of_file(file, contents.calls)
            if messages.standing and not certain:
                guessed_ranks.add(rank)
        seen = cell.ranks.setdefault(rank, RankCell(rank, NO_EVENTS, now=0))
        seen.messages += tuple(Message(seen.now, text) for text in messages.standing)
    return guessed_ranks


def _rank_of_file(file: int, calls: Calls) -> tuple[int, bool]:
    """Return the rank under which to show a file's unlabelled lines, and whether it surely wrote them."""
    ranks = [rank for rank, history in calls.ranks.items() if history.file == file]
    if ranks:
        return min(ranks), len(ranks) == 1
    if calls.ranks:
        return 0, False
    return file, False


def _notes_on_messages(contents: LogContents, guessed_ranks: set[int], file_count: int) -> list[str]:
    notes = []
    if guessed_ranks:
        how = "as a stand-in"
        if file_count > 1 and not contents.calls.ranks:
            how = "taking the files in order of their names"
        notes.append(
            f"The log does not say which rank wrote XLA's lines. They are shown under {label(guessed_ranks)}, {how}."
        )
    withdrawn = sum(messages.withdrawn for messages in contents.messages.values())
    if withdrawn:
        warnings = "a warning" if withdrawn == 1 else f"{withdrawn:,} warnings"
        notes.append(
            f"XLA withdrew {warnings} that a thread may be stuck: that wait ended. "
            "This does not show that the job is healthy, since XLA does not warn of most hangs."
        )
    return notes


def _notes_on_files(files: Sequence[LogFile], useful_files: set[int]) -> list[str]:
    notes = [f"{file.path.name} could be unpacked only in part: {file.damage}." for file in files if file.damage]
    unused = [file.path.name for index, file in enumerate(files) if index not in useful_files]
    if unused:
        names = ", ".join(unused[:_MAX_FILES_NAMED])
        if len(unused) > _MAX_FILES_NAMED:
            names += " and others"
        notes.append(f"There is no MPI call or XLA warning in {names}.")
    return notes
