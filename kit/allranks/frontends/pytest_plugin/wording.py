"""Put a verdict, and the ranks' own failures, into the words of a test's report."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from allranks.cluster.output.folding import Item, as_text, fold
from allranks.diagnosis.findings import Finding
from allranks.diagnosis.notes.waits import holdups
from allranks.diagnosis.state.stacks import MergedStack, merge_stacks
from allranks.english import label
from allranks.protocol.testing import PhaseOutcome
from allranks.ranges import alike
from allranks.rank.pytest_session.outcomes import explanation_of
from allranks.report import Report, evidence_of
from allranks.views.text import finding_text, printable, stacks_text, verdict_text

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_OTHER_FLAGS = re.compile(r"[^.]*--(no-guard|deep)[^.]*\.")  # a sentence about a flag that the mark does not have


def verdict(report: Report, expired_after: float | None = None) -> str:
    """Write the verdict for a test's report. `expired_after` is the timeout, if no rank communicated for that long."""
    cell, found = evidence_of(report)
    findings = tuple(map(_for_a_test, found.findings))
    text = verdict_text(cell, dataclasses.replace(found, findings=findings))
    if findings or not cell.cut:
        return text
    stacks = stacks_text([_without_pytest(stack) for stack in merge_stacks(cell)])
    if expired_after is None:
        return f"{text}\n\n{stacks}".strip()
    headline = f"timeout: no rank communicated for {expired_after:g} s, and the test did not end"
    return f"{headline}\n\n{stacks}\n\nIf it is only slow, raise the mark's timeout."


def delay_notes(report: Report) -> list[str]:
    """Write the notes on ranks that held a test up, unless it has a finding."""
    if report.findings:
        return []
    return [printable(note) for note in holdups(evidence_of(report)[1].evidence)]


def around_an_error(report: Report) -> str:
    """Write what the verdict adds to pytest's own explanation, such as where the other ranks waited."""
    findings = evidence_of(report)[1].findings
    if not findings:
        return ""
    first, *others = map(_for_a_test, findings)
    blocks = []
    if first.advice:  # its details are the traceback, which pytest shows
        blocks.append(finding_text(dataclasses.replace(first, details=[])))
    return "\n\n".join([*blocks, *map(finding_text, others)])


def explanation(failures: Mapping[int, PhaseOutcome], remark: str) -> Any:
    """Return pytest's explanation of the lowest rank's failure, with sections for the other ranks and the `remark`."""
    first_ranks, *other_groups = alike(failures, _likeness)
    first = failures[first_ranks[0]]
    sections = [(f"failed on {label(first_ranks)}", "")]
    for ranks in other_groups:
        other = failures[ranks[0]]
        if other.place and other.place == first.place:
            sections.append((f"failed on {label(ranks)}", other.summary))
        else:
            sections.append((f"failed on {label(ranks)}", str(explanation_of(other))))
    if remark:
        sections.append(("allranks", remark))

    explained = explanation_of(first)
    if isinstance(explained, str):
        for title, text in sections:
            explained += f"\n\n--- {title} ---\n{text}".rstrip()
        return explained
    explained.reprcrash.message = f"[{label(first_ranks)}] {first.summary}"
    for title, text in sections:
        explained.addsection(title, text)
    return explained


def by_rank(outcomes: Mapping[int, PhaseOutcome]) -> str:
    """Say how these ranks ended, in plain text."""
    blocks = []
    for ranks in alike(outcomes, _likeness):
        outcome = outcomes[ranks[0]]
        heading = f"The test {outcome.kind} on {label(ranks)}:"
        if outcome.kind == "failed":
            blocks.append(f"{heading}\n{explanation_of(outcome)}")
        else:
            blocks.append(f"{heading} {printable(outcome.summary)}")
    return "\n\n".join(blocks)


def unequal_parameters(outcomes: Mapping[int, PhaseOutcome]) -> str:
    """Write a warning if the ranks have built different values of a test's parameters."""
    digests = defaultdict(set)
    for outcome in outcomes.values():
        for name, digest in outcome.parameters.items():
            digests[name].add(digest)
    names = ", ".join(name for name, versions in digests.items() if len(versions) > 1)
    if not names:
        return ""
    return (
        f"The ranks run this test with different values of {names}. Each rank builds its own parameters: seed those "
        "that are random, and make what must differ in a fixture."
    )


def log(outcomes: Mapping[int, PhaseOutcome]) -> str:
    """Fold the ranks' logs into one, as their output is folded."""
    lines = {}
    for rank, outcome in outcomes.items():
        lines[rank] = [Item("stdout", line) for line in outcome.log.splitlines()]
    return as_text(fold(lines)).rstrip()


def _for_a_test(finding: Finding) -> Finding:
    """Fit a finding's advice to the mark, and take pytest out of its stacks."""
    advice = _OTHER_FLAGS.sub("", finding.advice).replace("--timeout", "the mark's timeout").strip()
    return dataclasses.replace(finding, advice=advice, stacks=tuple(map(_without_pytest, finding.stacks)))


def _without_pytest(stack: MergedStack) -> MergedStack:
    """Cut a stack off at the outermost of the user's frames."""
    users = [depth for depth, frame in enumerate(stack.frames) if frame.user]
    if not users:
        return stack
    return dataclasses.replace(stack, frames=stack.frames[: users[-1] + 1])


def _likeness(outcome: PhaseOutcome) -> tuple[object, ...]:
    """Return a key that is equal for outcomes that are shown as one."""
    if outcome.kind != "failed":
        return outcome.kind, _ADDRESS.sub("", outcome.summary)
    return outcome.kind, outcome.place, _ADDRESS.sub("", outcome.summary)
