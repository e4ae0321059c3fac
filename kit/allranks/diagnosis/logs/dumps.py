"""What the stacks in a log add to its verdict. The rules of `peek` have judged them as if the ranks had stood still.

A healthy job may be caught with some ranks in a collective and one at work. So that judgement is a finding only where
`peek` would not take the suspects for healthy, and nothing shows that the job went on. Otherwise it is a note.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.logs.quoting import quote_failure
from allranks.diagnosis.rule import Remarks
from allranks.diagnosis.sightings.notes import overview
from allranks.diagnosis.sightings.wording import callers_seen, sides_seen
from allranks.english import in_columns, label, subject
from allranks.runtimes.messages import Role
from allranks.trace.cause import Cause
from allranks.trace.entries.base import at_line
from allranks.trace.logged import LoggedFailure
from allranks.trace.sightings import IN_A_PROGRAM, Sighting, Sightings, ThreadState

_MAX_GROUPS = 3

_DEAF = (
    "Python does not react to Ctrl-C while it waits inside a collective, so ranks that are silent may be waiting for "
    "those that are not."
)


def with_dumps(
    evidence: Evidence, judged: Verdict, findings: list[Finding], remarks: Remarks
) -> tuple[list[Finding], Remarks]:
    """Add the verdict on a log's stacks, `judged`, to the findings and remarks on its other lines."""
    log, first = evidence.cell.log, evidence.logged_failures.first
    assert log
    if first and _explains_any_wait(first):
        return findings, remarks

    job, added = _job(judged), Remarks()
    has_better_evidence = bool(log.calls.by_rank) or (first is not None and first.role < Role.ECHO)
    if findings and not _have_stayed(job):  # a time limit, for one, strikes at any moment
        has_better_evidence = True
    if _shows_a_hang(judged) and not has_better_evidence:
        if findings and first:
            added.add(f"The log also shows that {first.headline}:\n{quote_failure(log, first)}")
        findings = [_finding(judged)]
    else:
        added.notes += [_whether_it_stood(judged), overview(job), *_callers(judged)]
    added.notes += [*_on_the_evidence(job), *remarks.notes]
    if first is None or remarks.loose_end != first.headline:  # the stacks say more than how the job ended
        added.leave_open(remarks.loose_end)
    added.leave_open(_in_words(job))
    return findings, added


def _explains_any_wait(failure: LoggedFailure) -> bool:
    if failure.may_echo and not failure.culprits:  # all may have been aborted because they hung
        return False
    if failure.role is Role.LOSS:
        return failure.is_crash or failure.is_error
    return failure.role is Role.ORIGIN


def _shows_a_hang(judged: Verdict) -> bool:
    job = _job(judged)
    if not judged.findings or any(seen.is_mixed or seen.has_gone_on for seen in job.ranks.values()):
        return False
    if judged.cause == Cause.RUNTIME:  # healthy ranks spend most of their time at one line too, once they have started
        return _have_stayed(job) and all(place.state is ThreadState.STARTING for place in job.places.values())
    suspects = [job.ranks[rank] for rank in judged.findings[0].culprits or job.ranks]
    if _have_stayed(job):
        return all(map(_is_at_a_known_call, suspects))
    if any(place.guessed for place in job.places.values()):
        return False
    if judged.cause == Cause.BLOCKED:
        return all(seen.is_idle for seen in suspects)
    # A healthy rank may be a call ahead. One that lost a peer may have gone on after the others' Ctrl-C.
    if any(seen.has_lost_peer or not seen.is_idle for seen in job.ranks.values()):
        return False
    return all(map(_awaits_all_ranks, suspects))


def _have_stayed(job: Sightings) -> bool:
    return all(seen.has_stayed for seen in job.ranks.values())


def _is_at_a_known_call(seen: Sighting) -> bool:
    """Whether it is in more than some program. Healthy ranks wait for one at different lines, if only some print."""
    assert seen.place
    return not seen.place.guessed and seen.place.what != IN_A_PROGRAM


def _awaits_all_ranks(seen: Sighting) -> bool:
    assert seen.place
    return _is_at_a_known_call(seen) and seen.place.state not in (ThreadState.HOST, ThreadState.MESSAGE)


def _finding(judged: Verdict) -> Finding:
    """The first finding. If we have numbered the ranks ourselves it names none, since it is read without its notes."""
    job, finding = _job(judged), judged.findings[0]
    if not job.numbering:
        return finding
    summary = _places(job)
    if finding.cause == Cause.BLOCKED:
        verb = "stays" if len(finding.culprits) == 1 else "stay"
        summary = f"{len(finding.culprits):,} of {job.size:,} processes {verb} in host code while the others wait"
    return replace(finding, summary=summary, culprits=())


def _callers(judged: Verdict) -> Iterator[str]:
    callers = callers_seen(judged.evidence.cell, _job(judged))
    if callers and len(callers.rows()) > 1:
        yield f"{callers.heading}\n{in_columns(callers.rows())}"


def _job(judged: Verdict) -> Sightings:
    job = judged.evidence.cell.sightings
    assert job
    return job


def _in_words(job: Sightings) -> str:
    if any(seen.was_interrupted for seen in job.ranks.values()):
        return f"the job was interrupted while {_places(job)}"
    return f"at the log's last stack dump {_places(job)}"


def _places(job: Sightings) -> str:
    """Say where the ranks were, such as `rank 1 was in host code at train.py:9`."""
    sides = [side for side in sides_seen(job) if side.ranks[0] in job.ranks]
    clauses = []
    for side in sides[:_MAX_GROUPS]:
        what = side.what.removeprefix("has ended, and is ")
        clauses.append(f"{_who_was(job, side.ranks)} {what}{at_line(side.frame)}")
    if len(sides) > _MAX_GROUPS:
        clauses.append("so on")
    elif job.unseen:
        clauses.append(f"{label(job.unseen)} left no stack")
    return ", and ".join(clauses)


def _who_was(job: Sightings, ranks: Sequence[int]) -> str:
    if not job.numbering:
        return subject(ranks, "was", "were")
    if len(ranks) == 1:
        return "one process was"
    return f"{len(ranks):,} processes were"


def _whether_it_stood(judged: Verdict) -> str:
    note = "One sample cannot show that a rank stood still: a healthy job may be caught in the same places."
    if max(seen.dumps for seen in _job(judged).ranks.values()) > 1:
        note = "These samples cannot show that the ranks stood still: a healthy job may be caught in the same places."
    if judged.findings:
        finding = _finding(judged)
        note += f" If the job did stand there, the cause is `{finding.cause}`: {finding.summary}. {finding.advice}"
    return f"{note}\nWhile a job hangs, `allranks peek` can watch it."


def _on_the_evidence(job: Sightings) -> Iterator[str]:
    if job.numbering and len(job.ranks) > 1:
        yield job.numbering
    elif job.numbering:
        yield "No label gives this stack its rank, so it is called rank 0 here."
    if mixed := [rank for rank, seen in job.ranks.items() if seen.is_mixed]:
        yield f"Different stacks are interleaved in the log, so that of {label(mixed)} may hold another's frames."
    if any(place.guessed for place in job.places.values()):
        yield "These stacks do not show native code. Where one ends in your own line, that may wait, read or compute."
    if not any(seen.was_interrupted for seen in job.ranks.values()):
        if job.unseen:
            yield f"The log ends without a stack of {label(job.unseen)}."
    elif job.unseen:
        yield f"{label(job.unseen).capitalize()} left no traceback. {_DEAF}"
    elif job.numbering:
        yield _DEAF
