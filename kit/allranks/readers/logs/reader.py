"""Read a job's log files into a `Cell`, so that they are diagnosed and shown like a trace.

Every format sees every piece of every file. `job.as_cell` then makes records of the calls that they found, and
`precedence` picks one of the failures. Where both have something to say, `_outranks` decides.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from allranks.diagnosis.faults import Cause
from allranks.diagnosis.findings import Finding
from allranks.diagnosis.verdict import diagnose
from allranks.readers.logs import job, wording
from allranks.readers.logs.attempts import keep_last_attempt
from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.failures import Failure, ranks_of
from allranks.readers.logs.first_cause import first_cause
from allranks.readers.logs.formats import FORMATS
from allranks.readers.logs.formats.slurm import without_blame_on_daemons
from allranks.readers.logs.formats.xla import standing_warnings
from allranks.readers.logs.lines import Piece
from allranks.readers.logs.precedence import standing
from allranks.readers.logs.starts import Starts
from allranks.readers.logs.text import BLOCK, LogFile
from allranks.runtimes.messages import Role
from allranks.trace.cell import NO_EVENTS, Cell, LoggedFailure, RankCell
from allranks.trace.entries import Message

_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_.]?([0-9]{1,6})(?![0-9])", re.IGNORECASE)


def read_logs(paths: Sequence[Path]) -> Cell:
    """Read the files of one job: one for all ranks, one per host or one per rank."""
    files = [LogFile(path) for path in sorted(set(paths), key=_natural_order)]
    contents = LogContents()
    for index, file in enumerate(files):
        _read_file(file, index, contents, _rank_by_name(file) if len(files) > 1 else None)
    if not contents.useful_files:
        raise wording.nothing_found(files)

    earlier = keep_last_attempt(contents)
    found = [*without_blame_on_daemons(contents), *standing_warnings(contents)]
    failures = standing(found, contents.progress)
    cell = job.as_cell(contents.calls, failures, files)
    findings = diagnose(cell).findings
    finding = findings[0] if findings else None
    ranks = _ranks_seen(contents, found) | set(range(cell.size) if cell.ranks else ())
    ranks = ranks or {0}  # the views need one

    notes = list(cell.problems)
    failure = first_cause(failures, ranks, contents.progress) if failures else None
    if failure and _outranks(failure, finding):
        failure = _with_silent_rank(failure, finding)
        cell.logged_failure = _as_logged(failure, files)
        notes += wording.notes_on_first_cause(failure, failures, files)
        notes += wording.notes_on_caught(failure, found, contents, files)
    else:
        if finding:
            lines = wording.quotation(job.deciding_lines(contents.calls, finding), files)
            notes += [f"The deciding lines:\n{lines}", job.LIMITS]
        notes += wording.notes_on_other_lines(failure, found, contents, files)
        cell.loose_end = cell.loose_end or wording.loose_end(failure, found, contents)
    notes += wording.notes_on_attempts(earlier, files)
    if earlier.doubtful:
        cell.loose_end = cell.loose_end or wording.DOUBTFUL_ATTEMPT
    notes += wording.notes_on_files(files, contents.useful_files)

    _add_ranks(cell, contents, ranks)
    name = Path(files[0].name).name
    if len(files) > 1:
        name += f" and {len(files) - 1} more"
    return replace(cell, name=name, size=max(ranks) + 1, problems=tuple(notes))


def _read_file(file: LogFile, index: int, contents: LogContents, rank: int | None) -> None:
    number = 1
    starts = contents.starts[index] = Starts()
    for text, next_text in itertools.pairwise(itertools.chain(file.pieces(), [""])):
        piece = Piece(text, next_text, index, number, rank)
        known = len(contents.failures)
        for log_format in FORMATS:
            log_format.read(piece, contents)
        for failure in contents.failures[known:]:
            _add_last_words(failure, piece)
        starts.read(piece, contents.failures[known:])
        if contents.failures or contents.warnings:
            has_first_failure = bool(contents.failures) and not known
            contents.progress.read(piece, whole=has_first_failure or len(next_text) < BLOCK // 2)
        number += text.count("\n")
    if starts.dated:
        contents.useful_files.add(index)


def _add_last_words(failure: Failure, piece: Piece) -> None:
    """A launcher says only that a rank has gone. The rank's own last line often says why, in words of any kind."""
    is_launchers = failure.role is Role.LOSS and failure.culprits and not failure.line.label
    if is_launchers and (last := piece.last_of(min(failure.culprits), before=failure.line)):
        failure.lines.append(last)


def _rank_by_name(file: LogFile) -> int | None:
    """Other numbers in a name may be those of jobs or hosts."""
    match = _RANK_IN_NAME.search("/".join(file.path.parts[-2:]))
    return min(ranks_of(match[1]), default=None) if match else None


def _outranks(failure: Failure, finding: Finding | None) -> bool:
    """Whether a failure that the log states comes before what its MPI calls show."""
    if finding is None:
        return failure.cause is not Cause.NONE
    if finding.cause in (Cause.MISMATCH, Cause.ORDER):
        return False
    if failure.cause is Cause.MISMATCH:  # the rank whose call failed only received the message
        return finding.cause is Cause.ERROR
    if failure.role is Role.LOSS:
        # A rank that crashed by itself may be any one, so the silent rank is not to blame.
        is_decisive = bool(failure.culprits) or (failure.own_doing and failure.cause is Cause.CRASH)
        return is_decisive and finding.cause in (Cause.BLOCKED, Cause.RUNTIME)
    return failure.role is Role.ORIGIN


def _with_silent_rank(failure: Failure, finding: Finding | None) -> Failure:
    """If all ranks but one wait in a call, then an exception without a label is that rank's."""
    is_unlabelled_exception = failure.cause is Cause.ERROR and not failure.culprits and "{ranks}" in failure.summary
    if is_unlabelled_exception and finding and finding.cause is Cause.BLOCKED and len(finding.culprits) == 1:
        return replace(failure, culprits=frozenset(finding.culprits))
    return failure


def _as_logged(failure: Failure, files: Sequence[LogFile]) -> LoggedFailure:
    culprits = tuple(sorted(failure.culprits))
    return LoggedFailure(
        failure.cause, failure.headline, culprits, failure.site, wording.quote(failure, files), failure.advice
    )


def _ranks_seen(contents: LogContents, failures: Sequence[Failure]) -> set[int]:
    ranks = contents.progress.ranks | ranks_of(*(warnings.rank for warnings in contents.warnings.values()))
    for failure in failures:
        ranks |= failure.culprits | ranks_of(failure.line.rank)
    return ranks


def _add_ranks(cell: Cell, contents: LogContents, ranks: set[int]) -> None:
    """Give the views the ranks that wrote no MPI call, and each rank's standing warnings."""
    if not cell.ranks:
        cell.ranks = {rank: RankCell(rank, NO_EVENTS, now=0) for rank in sorted(ranks)}
    for warnings in contents.warnings.values():
        for line in warnings.standing.values():
            if line.rank in cell.ranks:
                seen = cell.ranks[line.rank]
                seen.messages += (Message(seen.now, line.text),)


def _natural_order(path: Path) -> str:
    """A sort key that puts `job.2.log` before `job.10.log`."""
    padded = re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(path))
    return padded + str(path)
