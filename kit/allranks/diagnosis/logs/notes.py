"""What a verdict on a log says besides its finding: what it assumes, what it passed over, and what is left open."""

from __future__ import annotations

from pathlib import PurePath

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Fault
from allranks.diagnosis.findings import Finding
from allranks.diagnosis.grouping import variants
from allranks.diagnosis.logs import hangs
from allranks.diagnosis.logs.first_cause import is_same
from allranks.diagnosis.logs.quoting import quote_failure, quote_lines
from allranks.diagnosis.logs.rules import LoggedFault
from allranks.diagnosis.logs.standing import standing
from allranks.diagnosis.rule import Remarks
from allranks.english import counted, label, subject
from allranks.ranges import alike
from allranks.runtimes.messages import Role
from allranks.trace.cause import Cause
from allranks.trace.logged import Log, LoggedCalls, LoggedFailure, LoggedSteps

_MAX_GROUPS = 3
_MAX_FILES_NAMED = 5

_LIMITS = (
    "A log shows only the calls of mpi4jax, without their communicators, and cannot tell whether a silent rank "
    "ended, died, compiles or waits in mpi4py. This verdict assumes one communicator, and that the job hung where "
    "the log ends. `allranks record` needs neither assumption."
)
_NO_LABELS = (
    "The log does not say which rank that was. `srun --label`, MPICH's `-prepend-rank` and Open MPI's `--tag-output` "
    "put the rank on each line."
)
_TORN_DUMPS = (
    "Several processes dumped their stacks into each other's lines, which cannot be told apart. Give each rank a file "
    "of its own, or have the launcher label the lines."
)


def remarks_on_log(
    evidence: Evidence, *, root: Fault | None, finding: Finding | None, if_hung: Finding | None
) -> Remarks:
    """Return the notes on a cell's log.

    `root` is the fault behind the verdict's first `finding`. `if_hung` is what the calls would show, where the log
    does not decide whether the job stands in them.
    """
    log, remarks = evidence.cell.log, Remarks()
    assert log
    if not log.calls.are_comparable:
        remarks.add(_why_not_compared(log.calls), loose_end="the calls in the log could not be compared")
    elif hangs.are_waits_undecided(evidence):
        loose_end = f"the log ends while {_waits_in_words(evidence, log.calls)}"
        remarks.add(_whether_it_hung(evidence, log, if_hung), loose_end=loose_end)
        _on_the_start(remarks, log.calls)
    else:
        _on_the_start(remarks, log.calls)
        if not evidence.graph.all and not hangs.has_faulty_calls(evidence, log):
            _on_uneven_ends(remarks, log.calls)

    if isinstance(root, LoggedFault):
        _on_first_cause(remarks, evidence, log, root.failure)
    else:
        if finding:
            remarks.add(f"The deciding lines:\n{_deciding_lines(log, finding)}")
            remarks.add(_LIMITS)
        _on_other_lines(remarks, log, evidence.logged_failures.first)
        if evidence.cell.dumped is None:
            _on_what_is_unwritten(remarks, log, evidence.logged_failures.first)
    if log.fallbacks:
        remarks.leave_open("JAX fell back to CPUs")
    if log.torn_dump:
        quote = quote_lines(log, [(log.torn_dump.file, log.torn_dump.number, log.torn_dump.whole)])
        remarks.add(f"{_TORN_DUMPS}\n{quote}")
    _on_attempts(remarks, log)
    _on_files(remarks, log)
    return remarks


# Calls


def _why_not_compared(calls: LoggedCalls) -> str:
    if calls.shared_ranks:
        why = (
            f"several processes or threads write as {label(calls.shared_ranks)}. That happens with sub-communicators, "
            "which a log does not name, and with the logs of several runs. `allranks record` tells them apart."
        )
    else:
        why = (
            "the ranks' lines may begin at different calls, and a log does not number them. Pass the whole log, from "
            "the start of the job. If this is all of it, the job may use sub-communicators, which only "
            "`allranks record` tells apart."
        )
    signatures = {rank: call.signature for rank, call in calls.open().items()}
    if groups := variants(signatures, str)[:_MAX_GROUPS]:
        inside = [f"{subject(ranks, 'is', 'are')} in {signature}" for ranks, signature in groups]
        why += f" At its end, {' and '.join(inside)}."
    return f"The calls were not compared: {why}"


def _waits_in_words(evidence: Evidence, calls: LoggedCalls) -> str:
    """Say who waits for whom, such as `ranks 0,2 wait for rank 1 in MPI_Barrier`."""
    open_calls = calls.open()
    awaited = {wait.rank: wait.missing for wait in evidence.graph.all if wait.missing}
    groups = alike({rank: (str(call.signature), awaited.get(rank)) for rank, call in open_calls.items()})
    clauses = []
    for ranks in groups[:_MAX_GROUPS]:
        signature = open_calls[ranks[0]].signature
        if others := awaited.get(ranks[0], frozenset()).difference(ranks):
            clauses.append(f"{subject(ranks, 'waits', 'wait')} for {label(others)} in {signature}")
        else:
            clauses.append(f"{subject(ranks, 'is', 'are')} in {signature}")
    if len(groups) > _MAX_GROUPS:
        clauses.append("so on")
    return ", and ".join(clauses)


def _whether_it_hung(evidence: Evidence, log: Log, if_hung: Finding | None) -> str:
    """Say why open calls do not decide and, where it can, what the verdict would be if the job stood in them."""
    if sign := hangs.sign_of_a_cut(evidence, log):
        return f"The log does not show whether the job hung: {sign}."
    note = "The log does not show whether the job hung: that of a healthy job may stop in the same way."
    if all(hangs.is_routine(log.calls.by_rank[rank]) for rank in log.calls.open()):
        note += " Such a wait has ended before in this log."
    if if_hung:
        note += f" If the job does stand there, the cause is `{if_hung.cause}`: {if_hung.summary}."
        if if_hung.cause != Cause.RUNTIME:
            note += f" {if_hung.advice}"
        note += f"\n{_deciding_lines(log, if_hung)}"
    return f"{note}\nA line that tells how the job ended, such as Slurm's or `^C`, would decide. Pass its stderr too."


def _deciding_lines(log: Log, finding: Finding) -> str:
    """Quote the line of one call from each side of a finding, and that of MPI's first error."""
    quotes = set(log.calls.errors[:1])
    for side in finding.sides:
        rank = side.ranks[0]
        calls = log.calls.by_rank.get(rank, [])
        marked = [call for call in calls if call.time == finding.marks.get(rank)]
        for call in marked or calls[-1:]:
            quotes.add(call.line)
    return quote_lines(log, sorted(quotes))


def _on_the_start(remarks: Remarks, calls: LoggedCalls) -> None:
    if calls.lacks_start:
        remarks.add("The start of the log is cut off, so collectives are counted from its first one.")
    if calls.trimmed:
        kept = max(map(len, calls.by_rank.values()))
        remarks.add(f"The log is long: only the last {kept:,} calls of each rank were compared.")


def _on_uneven_ends(remarks: Remarks, calls: LoggedCalls) -> None:
    furthest = max(map(calls.reached, calls.by_rank), default=0)
    behind = [rank for rank in calls.by_rank if 0 < calls.reached(rank) < furthest]
    if behind:
        remarks.add(
            f"The lines of {label(behind)} stop short of collective {furthest}, which others completed. "
            "Nobody waits: the output may be cut off, or those calls may be missing."
        )


# Failures


def _on_first_cause(remarks: Remarks, evidence: Evidence, log: Log, first: LoggedFailure) -> None:
    if first.lacks_its_rank and not first.line.label:
        remarks.add(_NO_LABELS)

    # Another origin is a fault of its own, and a time limit says how a wait ended.
    roles = [Role.ORIGIN]
    if first.role >= Role.ECHO:
        roles.append(Role.ENDING)
    failures = evidence.logged_failures.standing
    for other in failures:
        if other.vague or is_same(other, failures[0]):
            continue
        if other.role in roles and other.may_be_finding:
            remarks.add(f"The log also shows that {other.headline}:\n{quote_failure(log, other)}")
            break

    # Where the log gives no reason for a wait, an exception that only ended a thread may be it.
    if first.role > Role.LOSS and (caught := _last_caught(log)):
        lines = quote_failure(log, caught)
        remarks.add(f"This exception was caught or ended a thread, and may be the reason:\n{lines}")


def _on_other_lines(remarks: Remarks, log: Log, first: LoggedFailure | None) -> None:
    """Tell of the failures in a log whose verdict does not rest on them."""
    if caught := _last_caught(log):
        remarks.leave_open(f"the log ends after an exception that the program may have caught: {caught.headline}")
    if first:
        remarks.add(f"The log shows that {first.headline}:\n{quote_failure(log, first)}", loose_end=first.headline)
    elif log.failures:
        last = max(log.failures, key=lambda failure: failure.line)
        remarks.add(f"The job went on after this, or may have, so it is no finding:\n{quote_failure(log, last)}")


def _on_what_is_unwritten(remarks: Remarks, log: Log, first: LoggedFailure | None) -> None:
    if log.withdrawn_warnings:
        warnings = counted(log.withdrawn_warnings, "warning")
        remarks.add(
            f"XLA withdrew {warnings} that a thread may be stuck: that wait ended. "
            "This does not show that the job is healthy, since XLA does not warn of most hangs."
        )
    elif log.calls.by_rank:
        return
    elif first:
        remarks.add("The log does not show whether the job had hung: most hangs write nothing.")
    else:
        remarks.add("The log shows no failure. That does not show that the job is healthy: most hangs write nothing.")


def _last_caught(log: Log) -> LoggedFailure | None:
    """Return an exception that the program printed, and that no step follows."""
    for failure in reversed(log.failures):
        is_own = failure.caught and failure.role is Role.ORIGIN
        if is_own and not log.steps.after(failure.line, of_any_writer=True):
            return failure
    return None


def _on_attempts(remarks: Remarks, log: Log) -> None:
    if log.earlier is None:
        return
    note = "The job started again, and only its last attempt is judged."
    if failures := standing(log.earlier.failures, LoggedSteps()):
        note += f" Before that, {failures[0].headline}:\n{quote_failure(log, failures[0])}"
    remarks.add(note)
    if log.earlier.doubtful:
        lines = quote_failure(log, log.earlier.doubtful[-1])
        remarks.add(
            f"This was taken for an effect of an earlier attempt's end, but may be a later one's:\n{lines}",
            loose_end="the log does not show which attempt of the job wrote its last errors",
        )


def _on_files(remarks: Remarks, log: Log) -> None:
    unused = []
    for file in log.files:
        name = PurePath(file.name).name
        if file.damage:
            remarks.add(f"{name} could be unpacked only in part: {file.damage}.")
        if not file.is_useful:
            unused.append(name)
    if unused:
        names = ", ".join(unused[:_MAX_FILES_NAMED])
        if len(unused) > _MAX_FILES_NAMED:
            names += " and others"
        remarks.add(f"There is no line that allranks knows in {names}.")
