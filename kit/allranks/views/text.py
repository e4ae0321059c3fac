"""The verdict as plain text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from allranks.diagnosis.divergence.why import Reason
from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.state.pace import usual_wait
from allranks.diagnosis.state.stacks import MergedStack
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.trace.cell import Cell
from allranks.trace.entries import Frame, at_line

MAX_ROWS = 12
_UNUSUAL_SECONDS = 5.0  # a first step or compilation may take this long, before the trace shows the job's pace
_MAX_VERSIONS = 4
_MAX_WIDTH = 400
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quiet_line(cell: Cell, verdict: Verdict) -> str:
    if cell.loose_end:
        return f"no finding, but {cell.loose_end}"
    if not cell.source.shows_calls:
        return f"no finding in the {cell.source.name} of {counted(len(cell.ranks), 'rank')}"
    if not cell.source.shows_ends and not (verdict.collectives or verdict.messages):
        return f"no finding in the {cell.source.name}"
    if cell.cut == "interrupt":
        words = "interrupted, with no finding until then"
    elif cell.gaps:
        words = "no finding, but evidence is missing"
    elif cell.read_whole:
        words = "no finding in the records that were read"
    elif cell.unfinished:
        words = "no finding so far"
    else:
        words = "no divergence"
    counts = [counted(len(cell.ranks), "rank"), *_communication(cell, verdict), counted(verdict.compiles, "compile")]
    return f"{words}: {', '.join(counts)}"


def _communication(cell: Cell, verdict: Verdict) -> Iterator[str]:
    """Of a large trace, the line already says that only some records were read."""
    bound = "at least " if not cell.read_whole and any(seen.overwritten for seen in cell.ranks.values()) else ""
    remarks = {
        f"and {verdict.local_collectives:,} within a rank": verdict.local_collectives,
        "a loop of unknown length counts once": verdict.has_open_loops,
        "every branch counts": verdict.has_branches,
    }
    aside = "; ".join(remark for remark, holds in remarks.items() if holds)
    if verdict.collectives or aside or not verdict.messages:
        yield bound + counted(verdict.collectives, "collective") + (f" ({aside})" if aside else "")
    if verdict.messages:
        yield bound + counted(verdict.messages, "message")


def heading(finding: Finding) -> str:
    where = f", at collective {finding.position}" if finding.position else ""
    return f"{finding.summary}  ({finding.cause}{where})"


def verdict_text(cell: Cell, verdict: Verdict) -> str:
    blocks = [finding_text(finding) for finding in verdict.findings[:MAX_ROWS]] or [quiet_line(cell, verdict)]
    notes = "".join(f"\nnote: {printable(note)}" for note in verdict.notes)
    return "\n\n".join(blocks) + ("\n" if notes and verdict.findings else "") + notes


def finding_text(finding: Finding) -> str:
    sides = finding.sides[:MAX_ROWS]
    rows = [
        [label(s.ranks), s.what, s.name, str(s.frame or ""), s.frame.code.strip() if s.frame else ""] for s in sides
    ]
    ordered = [side for side in sides if side.sequence]
    depth = max((len(side.sequence) for side in ordered), default=0)
    columns = [[label(side.ranks), *side.sequence, *[""] * (depth - len(side.sequence))] for side in ordered]
    blocks = [
        heading(finding),
        table(rows) + _rest(finding.sides, "group"),
        table(list(zip(*columns))),
        _reason_text(finding.reason) if finding.reason else "",
        "\n".join(finding.details),
        stacks_text(finding.stacks),
        finding.advice,
    ]
    return printable("\n\n".join(filter(None, blocks)))


def reason_heading(reason: Reason) -> str:
    if reason.frame is None:
        return "These variables differ:"
    return f"They {'part' if reason.certain else 'may part'} at {reason.frame}  {reason.frame.code.strip()}"


def reason_rows(reason: Reason) -> list[tuple[str, str]]:
    """Each value's name, and what it is on which ranks."""
    rows = []
    for value in reason.values:
        groups = alike(value.by_rank)
        if len(groups) == 1 and len(groups[0]) == len(reason.ranks):
            text = f"{value.by_rank[groups[0][0]]} on all"
        else:
            text = ", ".join(f"{value.by_rank[ranks[0]]} on {label(ranks)}" for ranks in groups[:_MAX_VERSIONS])
        if len(groups) > _MAX_VERSIONS:
            text += f", and {counted(len(groups) - _MAX_VERSIONS, 'more value')}"
        if unread := set(reason.ranks) - value.by_rank.keys():
            text += f"; not readable on {label(unread)}"
        if value.moved_on:
            text += f"  ({subject(value.moved_on, 'has', 'have')} moved on since)"
        rows.append((value.name, text))
    return rows


def _reason_text(reason: Reason) -> str:
    return textwrap.indent(f"{reason_heading(reason)}\n{table(reason_rows(reason))}", "  ")


def stacks_text(stacks: Sequence[MergedStack]) -> str:
    lines = []
    for stack in stacks[:MAX_ROWS]:
        thread = f", thread {stack.thread}" if stack.thread else ""
        lines.append(f"Stack of {label(stack.ranks)}{thread}, innermost first:")
        lines.append(
            table([[str(frame), frame.function, frame.code.strip()] for frame in frames_worth_showing(stack.frames)])
        )
    return printable("\n".join(lines) + _rest(stacks, "stack"))


def frames_worth_showing(frames: Sequence[Frame]) -> list[Frame]:
    """The two innermost, the user's own, and each library call that the user made."""
    callers = [*frames[1:], None]
    kept = [f for i, (f, caller) in enumerate(zip(frames, callers)) if i < 2 or f.user or (caller and caller.user)]
    return list(dict.fromkeys(kept))[:MAX_ROWS]  # a recursion shows once


def notice_text(verdict: Verdict, way_out: str = "Interrupt") -> str:
    """Who waits for whom and why, while the cell still runs."""
    lines = []
    for waiting in verdict.waiting[:MAX_ROWS]:
        whom = f" for {label(waiting.awaited)}" if waiting.awaited else ""
        who = subject(waiting.ranks, "has waited", "have waited")
        line = f"{who} {waiting.seconds:.0f} s{whom} in {waiting.what}{at_line(waiting.frame)}"
        if waiting.stalled < waiting.seconds / 2:
            line += ". The others are making progress, so this does not count against the timeout."
        if waiting.seconds >= 1 or verdict.findings:
            lines.append(line)
    if not (verdict.waiting or verdict.findings):
        for ranks, frame in verdict.evidence.in_host_code():
            lines.append(f"{subject(ranks, 'has', 'have')} not ended yet{_where(frame)}")
    lines += so_far(verdict)
    what = "cell" if verdict.evidence.cell.in_notebook else "run"
    return printable("\n".join([*lines, f"Still waiting. {way_out} ends the {what} with the verdict so far."]))


def so_far(verdict: Verdict) -> list[str]:
    """A line on the finding, or on a wait that is long for this job. A call that is merely open gets none."""
    finding = verdict.findings[0] if verdict.findings else verdict.suspicion
    if finding is None:
        return []
    if not verdict.findings and (finding.waited or 0) < max(_UNUSUAL_SECONDS, usual_wait(verdict.evidence.cell)):
        return []
    return [f"So far: {finding.summary}{_where(finding.site)}"]


def _where(frame: Frame | None) -> str:
    return f" ({frame}  {frame.code.strip()})" if frame else ""


def table(rows: Iterable[Sequence[str]]) -> str:
    cells = [[printable(text[:_MAX_WIDTH]).replace("\n", " ") for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    padded = ("  ".join(text.ljust(width) for text, width in zip(row, widths) if width) for row in cells)
    return "\n".join(f"  {line}".rstrip() for line in padded)


def _rest(items: Sequence[object], noun: str) -> str:
    return f"\n  and {counted(len(items) - MAX_ROWS, 'more ' + noun)}" if len(items) > MAX_ROWS else ""
