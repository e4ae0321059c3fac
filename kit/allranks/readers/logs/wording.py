"""What the reader says about a log: the quoted lines, the notes, and the error for a file that holds nothing of use."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from allranks.diagnosis.faults import Cause
from allranks.errors import AllranksError
from allranks.readers.logs.attempts import Earlier
from allranks.readers.logs.calls import Place
from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.failures import Failure
from allranks.readers.logs.first_cause import is_same
from allranks.readers.logs.formats import FORMATS
from allranks.readers.logs.precedence import standing
from allranks.readers.logs.progress import Progress
from allranks.readers.logs.text import LogFile
from allranks.runtimes.messages import Role

_MAX_FILES_EXPLAINED = 3
_MAX_FILES_NAMED = 5
_MAX_LINES_QUOTED = 12
_QUOTED_END = 200  # characters from each end of a long line

DOUBTFUL_ATTEMPT = "the log does not show which attempt of the job wrote its last errors"
_NO_LABELS = (
    "The log does not say which rank that was. `srun --label`, MPICH's `-prepend-rank` and Open MPI's `--tag-output` "
    "put the rank on each line."
)


def quote(failure: Failure, files: Sequence[LogFile]) -> str:
    places = [(line.file, line.number, line.whole) for line in sorted(failure.lines)]
    return quotation(places, files)


def quotation(places: Iterable[Place], files: Sequence[LogFile]) -> str:
    rows = []
    for file, number, text in itertools.islice(places, _MAX_LINES_QUOTED):
        where = f"{files[file].name}, line {number}" if len(files) > 1 else f"line {number}"
        if len(text) > 2 * _QUOTED_END:
            text = f"{text[:_QUOTED_END]} ... {text[-_QUOTED_END:]}"
        rows.append(f"  {where} | {text.strip()}")
    return "\n".join(rows)


def nothing_found(files: Sequence[LogFile]) -> AllranksError:
    sentences = [_why_unusable(file) for file in files[:_MAX_FILES_EXPLAINED]]
    if not files:
        sentences.append("No log file was given.")
    if len(files) > _MAX_FILES_EXPLAINED:
        sentences.append("The other files hold nothing to read either.")
    if any(not (file.damage or file.empty or file.script or file.binary) for file in files):
        sources = ", ".join(log_format.SOURCE for log_format in FORMATS)
        sentences.append(f"It reads the errors and warnings of {sources}.")
    sentences.append("Pass both the stdout and the stderr of the job, or run it under `allranks record`.")
    return AllranksError(" ".join(sentences))


def _why_unusable(file: LogFile) -> str:
    if file.damage:
        return f"{file.name} is a damaged archive ({file.damage}): copy it again."
    if file.empty:
        return f"{file.name} is empty."
    if file.script:
        return f"{file.name} is a Python script, not a log or a trace."
    if file.binary:
        return f"{file.name} is a binary file, not a text log or one packed with gzip, bzip2 or xz."
    return f"{file.name} is no trace, and holds no line that allranks knows."


def notes_on_first_cause(first: Failure, failures: Sequence[Failure], files: Sequence[LogFile]) -> list[str]:
    notes = []
    if not first.culprits and "{ranks}" in first.summary and not first.line.label and first.cause is Cause.ERROR:
        notes.append(_NO_LABELS)
    # Another origin is a fault of its own, and a time limit says how a wait ended.
    roles = (Role.ORIGIN, Role.ENDING) if first.role is Role.ECHO else (Role.ORIGIN,)
    for other in failures:
        is_new = not is_same(other, failures[0]) and not other.vague
        if is_new and other.role in roles and other.cause is not Cause.NONE:
            return [*notes, f"The log also shows that {other.headline}:\n{quote(other, files)}"]
    return notes


def notes_on_caught(
    first: Failure, found: Sequence[Failure], contents: LogContents, files: Sequence[LogFile]
) -> list[str]:
    """Where the log gives no reason for a wait, an exception that only ended a thread may be it."""
    if first.role > Role.LOSS and (caught := _last_caught(found, contents)):
        return [f"This exception was caught or ended a thread, and may be the reason:\n{quote(caught, files)}"]
    return []


def loose_end(first: Failure | None, found: Sequence[Failure], contents: LogContents) -> str:
    """Complete "no finding, but ...", where the last thing that the log tells of may or may not be the job's end."""
    if caught := _last_caught(found, contents):
        return f"the log ends after an exception that the program may have caught: {caught.headline}"
    return first.headline if first else ""


def _last_caught(found: Sequence[Failure], contents: LogContents) -> Failure | None:
    """Return an exception that the program printed, and that no step follows."""
    for failure in reversed(found):
        is_own = failure.caught and failure.role is Role.ORIGIN
        if is_own and not contents.progress.steps_after(failure.line, of_any_writer=True):
            return failure
    return None


def notes_on_other_lines(
    first: Failure | None, found: Sequence[Failure], contents: LogContents, files: Sequence[LogFile]
) -> list[str]:
    """Tell of the failures in a log whose verdict does not rest on them."""
    notes = []
    if first:
        notes.append(f"The log shows that {first.headline}:\n{quote(first, files)}")
    elif found:
        last = max(found, key=lambda failure: failure.line)
        notes.append(f"The job went on after this, or may have, so it is no finding:\n{quote(last, files)}")
    withdrawn = sum(warnings.messages.withdrawn for warnings in contents.warnings.values())
    if withdrawn:
        warnings = "a warning" if withdrawn == 1 else f"{withdrawn:,} warnings"
        notes.append(
            f"XLA withdrew {warnings} that a thread may be stuck: that wait ended. "
            "This does not show that the job is healthy, since XLA does not warn of most hangs."
        )
    elif first and not contents.calls.ranks:
        notes.append("The log does not show whether the job had hung: most hangs write nothing.")
    elif not contents.calls.ranks:
        notes.append("The log shows no failure. That does not show that the job is healthy: most hangs write nothing.")
    return notes


def notes_on_attempts(earlier: Earlier, files: Sequence[LogFile]) -> list[str]:
    if not earlier.exists:
        return []
    notes = ["The job started again, and only its last attempt is judged."]
    if failures := standing(earlier.failures, Progress()):
        first = failures[0]
        notes[0] += f" Before that, {first.headline}:\n{quote(first, files)}"
    if earlier.doubtful:
        lines = quote(earlier.doubtful[-1], files)
        notes.append(f"This was taken for an effect of an earlier attempt's end, but may be a later one's:\n{lines}")
    return notes


def notes_on_files(files: Sequence[LogFile], useful_files: set[int]) -> list[str]:
    notes = [f"{file.path.name} could be unpacked only in part: {file.damage}." for file in files if file.damage]
    unused = [file.path.name for index, file in enumerate(files) if index not in useful_files]
    if unused:
        names = ", ".join(unused[:_MAX_FILES_NAMED])
        if len(unused) > _MAX_FILES_NAMED:
            names += " and others"
        notes.append(f"There is no line that allranks knows in {names}.")
    return notes
