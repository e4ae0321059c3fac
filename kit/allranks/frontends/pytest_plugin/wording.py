"""Put a verdict, and the ranks' own failures, into the words of a test's report."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from allranks.cluster.output.folding import Item, as_text, fold
from allranks.diagnosis.findings import Finding
from allranks.diagnosis.state.stacks import MergedStack, merge_stacks
from allranks.english import label
from allranks.frontends.pytest_plugin.exchange import Outcome
from allranks.ranges import alike
from allranks.report import Report, evidence_of
from allranks.views.text import finding_text, printable, stacks_text, verdict_text

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_OTHER_FLAGS = re.compile(r"[^.]*--(no-guard|deep)[^.]*\.")  # a sentence about a flag that the mark does not have


def verdict(report: Report, expired_after: float | None = None) -> str:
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


def around_an_error(report: Report) -> str:
    """What the verdict adds to pytest's own explanation, such as where the other ranks waited."""
    findings = evidence_of(report)[1].findings
    if not findings:
        return ""
    first, *others = map(_for_a_test, findings)
    blocks = [finding_text(dataclasses.replace(first, details=[]))] if first.advice else []
    return "\n\n".join([*blocks, *map(finding_text, others)])


def explanation(failures: Mapping[int, Outcome], remark: str) -> Any:
    """pytest's explanation of the lowest rank's failure. Sections below it give the ranks, and failures that differ."""
    groups = alike(failures, _likeness)
    first = failures[groups[0][0]]
    sections = [(f"failed on {label(groups[0])}", "")]
    for ranks in groups[1:]:
        other = failures[ranks[0]]
        same_line = _place(other) and _place(other) == _place(first)
        sections.append((f"failed on {label(ranks)}", other.message if same_line else str(other.explanation)))
    if remark:
        sections.append(("allranks", remark))
    if isinstance(first.explanation, str):
        return "\n\n".join([first.explanation, *(f"--- {title} ---\n{text}".strip() for title, text in sections)])
    first.explanation.reprcrash.message = f"[{label(groups[0])}] {first.message}"
    for title, text in sections:
        first.explanation.addsection(title, text)
    return first.explanation


def by_rank(outcomes: Mapping[int, Outcome]) -> str:
    """How these ranks ended, in plain text."""
    blocks = []
    for ranks in alike(outcomes, _likeness):
        outcome = outcomes[ranks[0]]
        text = f"\n{outcome.explanation}" if outcome.kind == "failed" else f" {printable(outcome.message)}"
        blocks.append(f"The test {outcome.kind} on {label(ranks)}:{text}")
    return "\n\n".join(blocks)


def unequal_parameters(outcomes: Mapping[int, Outcome]) -> str:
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


def log(outcomes: Mapping[int, Outcome]) -> str:
    lines = {rank: [Item("stdout", line) for line in outcome.log.splitlines()] for rank, outcome in outcomes.items()}
    return as_text(fold(lines)).rstrip()


def _for_a_test(finding: Finding) -> Finding:
    advice = _OTHER_FLAGS.sub("", finding.advice).replace("--timeout", "the mark's timeout").strip()
    return dataclasses.replace(finding, advice=advice, stacks=tuple(map(_without_pytest, finding.stacks)))


def _without_pytest(stack: MergedStack) -> MergedStack:
    """Up to the outermost of the user's frames."""
    users = [depth for depth, frame in enumerate(stack.frames) if frame.user]
    return dataclasses.replace(stack, frames=stack.frames[: users[-1] + 1]) if users else stack


def _place(outcome: Outcome) -> tuple[str, int] | None:
    crash = getattr(outcome.explanation, "reprcrash", None)
    return (crash.path, crash.lineno) if crash else None


def _likeness(outcome: Outcome) -> tuple[object, ...]:
    return outcome.kind, _place(outcome), _ADDRESS.sub("", outcome.message)
