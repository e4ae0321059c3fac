"""Read a job's log files into a `Cell`, so that they are diagnosed and shown like a trace."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from allranks.errors import AllranksError
from allranks.readers.logs.attempts import keep_last_attempt
from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.events import transcribe
from allranks.readers.logs.formats import FORMATS, python
from allranks.readers.logs.formats.calls import is_torn
from allranks.readers.logs.formats.slurm import without_blame_on_daemons
from allranks.readers.logs.formats.xla import standing_warnings
from allranks.readers.logs.lines import Piece, ranks_of
from allranks.readers.logs.recorded_job import recorded_job
from allranks.readers.logs.sightings import dumped_cell
from allranks.readers.logs.starts import Starts
from allranks.readers.logs.steps import read_steps
from allranks.readers.logs.text import LogFile
from allranks.runtimes.messages import Role
from allranks.trace.cell import NO_EVENTS, Cell, RankCell
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.process import Message
from allranks.trace.logged import Log, LoggedFailure, LoggedFile

_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_.]?([0-9]{1,6})(?![0-9])", re.IGNORECASE)
_SUBMITIT_NAME = re.compile(r"[0-9]+(?:_[0-9]+)?_([0-9]{1,6})_log\.(?:err|out)$")  # the job, and then the task
_MAX_FILES_EXPLAINED = 3
_LOGGED_ERROR = re.compile(r"E[0-9]{4} |E (?:external|tensorflow|xla)/")  # as glog writes it


def read_logs(paths: Sequence[Path], urls: Mapping[Path, str] = {}) -> Cell:
    """Read the files of one job: one for all ranks, one per host or one per rank. Downloads go by their `urls`."""
    files = [LogFile(path, urls.get(path, "")) for path in sorted(set(paths), key=_natural_order)]
    contents = LogContents()
    for index, file in enumerate(files):
        rank = _rank_by_name(file) if len(files) > 1 else None
        _read_file(file, index, contents, rank)
    if not contents.useful_files:
        raise _nothing_found(files)

    earlier = keep_last_attempt(contents)
    cell, calls = transcribe(contents.calls)
    cell.name = Path(files[0].name).name
    if len(files) > 1:
        cell.name += f" and {len(files) - 1} more"
    cell.log = Log(
        files=_describe_files(files, contents),
        failures=[*without_blame_on_daemons(contents), *standing_warnings(contents)],
        steps=contents.steps,
        calls=calls,
        withdrawn_warnings=sum(warnings.messages.withdrawn for warnings in contents.warnings.values()),
        earlier=earlier,
        recorded=recorded_job(contents.state_parts),
        fallbacks=contents.fallbacks,
        torn_dump=contents.dumps.torn,
    )
    _add_ranks(cell, _ranks_seen(contents, cell.log.failures))
    _add_warnings(cell, contents)
    cell.dumped = dumped_cell(contents.dumps, cell.log, cell.size)
    return cell


def _read_file(file: LogFile, index: int, contents: LogContents, rank: int | None) -> None:
    """Show each piece of a file to every format. `rank` is that of the lines without a label."""
    number, lead_in = 1, None
    starts = contents.starts[index] = Starts()
    for text, next_text in itertools.pairwise(itertools.chain(file.pieces(), [""])):
        piece = Piece(text, next_text, file=index, first_number=number, rank=rank, lead_in=lead_in)
        known = len(contents.failures)
        _show_to_formats(piece, contents)
        found = contents.failures[known:]
        for failure in found:
            _add_last_words(failure, piece)
            _add_last_errors(failure, piece)
        _share_tracebacks(found)
        contents.dumps.end_piece()
        starts.read(piece, found)
        if contents.failures or contents.flood.is_holding or contents.warnings or contents.dumps.series:
            has_first_failure = bool(found) and not known
            read_steps(piece, contents.steps, whole=has_first_failure or piece.is_near_the_end)
        contents.trim()
        number += text.count("\n")
        if text:
            lead_in = piece.tail()
    if passed_over := python.end_file(contents):
        _share_tracebacks([*contents.failures, *passed_over])
    if starts.dated:
        contents.useful_files.add(index)


def _show_to_formats(piece: Piece, contents: LogContents) -> None:
    """A flood of Python's exceptions comes last, since how it is read depends on what else has failed."""
    is_flooded = python.is_flooded(piece)
    known = len(contents.failures)
    for log_format in FORMATS:
        if not (is_flooded and log_format is python):
            log_format.read(piece, contents)
    if is_flooded:
        python.skim(piece, contents, others=contents.failures[known:])


def _add_last_words(failure: LoggedFailure, piece: Piece) -> None:
    """Where a launcher says only that a rank has gone, quote the rank's own last line too. It often says why."""
    if failure.role is not Role.LOSS or failure.line.label:
        return
    if failure.culprits and (last := piece.last_of(min(failure.culprits), before=failure.line)):
        failure.lines.append(last)


def _add_last_errors(failure: LoggedFailure, piece: Piece) -> None:
    """Where a job was ended while its runtime wrote one error after the other, quote the last two."""
    if not failure.ends_job:
        return
    errors = [line for line in piece.before(failure.line, 6) if _LOGGED_ERROR.match(line.text)]
    if len(errors) > 3:
        failure.lines += errors[:2]
        failure.summary += ", after repeated errors of its runtime"


def _share_tracebacks(failures: Sequence[LoggedFailure]) -> None:
    """Where another format knows more about an exception's line than Python's, give it the traceback too."""
    raised = {failure.line.place: failure for failure in failures if failure.error}
    for failure in failures:
        exception = raised.get(failure.line.place)
        if exception is None or failure.error:
            continue
        failure.error, failure.frame_line = exception.error, exception.frame_line
        if exception.error and failure.role is Role.ORIGIN:
            failure.site = innermost_of_user(exception.error.frames)


def _rank_by_name(file: LogFile) -> int | None:
    """Return submitit's task, or the number after `rank` in a file's name or its folder's. Others may be hosts'."""
    match = _SUBMITIT_NAME.match(file.path.name) or _RANK_IN_NAME.search("/".join(file.path.parts[-2:]))
    if match is None:
        return None
    return min(ranks_of(match[1]), default=None)


def _describe_files(files: Sequence[LogFile], contents: LogContents) -> list[LoggedFile]:
    described = []
    for index, file in enumerate(files):
        is_useful = index in contents.useful_files
        described.append(LoggedFile(file.name, is_useful, damage=file.damage, is_torn=is_torn(file.last_line)))
    return described


def _ranks_seen(contents: LogContents, failures: Sequence[LoggedFailure]) -> set[int]:
    """Return the ranks that lines other than those of MPI calls come from, or name."""
    ranks = set(contents.steps.ranks)
    for warnings in contents.warnings.values():
        ranks |= ranks_of(warnings.rank)
    for series in contents.dumps.series.values():
        ranks |= ranks_of(series.last.line.rank)
    for failure in failures:
        ranks |= failure.culprits | ranks_of(failure.line.rank)
    return ranks


def _add_ranks(cell: Cell, ranks: set[int]) -> None:
    """Widen the cell to these ranks. Where no rank has logged a call, they are all that it has."""
    cell.size = max(cell.size, max(ranks, default=0) + 1)
    if cell.ranks:
        return
    for rank in sorted(ranks or {0}):  # the views need one
        cell.ranks[rank] = RankCell(rank, NO_EVENTS, now=0)


def _add_warnings(cell: Cell, contents: LogContents) -> None:
    for warnings in contents.warnings.values():
        for line in warnings.standing.values():
            if line.rank in cell.ranks:
                seen = cell.ranks[line.rank]
                seen.messages += (Message(seen.now, line.text),)


def _natural_order(path: Path) -> str:
    """Return a sort key that puts `job.2.log` before `job.10.log`."""
    padded = re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(path))
    return padded + str(path)


def _nothing_found(files: Sequence[LogFile]) -> AllranksError:
    sentences = [_why_unusable(file) for file in files[:_MAX_FILES_EXPLAINED]]
    if not files:
        sentences.append("No log file was given.")
    if len(files) > _MAX_FILES_EXPLAINED:
        sentences.append("The other files hold nothing to read either.")
    if any(not file.damage and not file.empty for file in files):
        sources = ", ".join(dict.fromkeys(log_format.SOURCE for log_format in FORMATS))
        sentences.append(f"It reads the errors and warnings of {sources}.")
        sentences.append("A log must be text, saved as UTF-8, and may be packed with gzip, bzip2, xz or zstd.")
    sentences.append("Pass both the stdout and the stderr of the job, or run it under `allranks record`.")
    return AllranksError(" ".join(sentences))


def _why_unusable(file: LogFile) -> str:
    if file.damage:
        return f"{file.name} is a damaged archive ({file.damage}): copy it again, or rename it if it is not packed."
    if file.empty:
        return f"{file.name} is empty."
    return f"{file.name} is no trace, and holds no line that allranks knows."
