"""The verdict as plain text."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterable, Sequence

from allranks.diagnosis.divergence.why import Reason
from allranks.diagnosis.findings import Finding, Verdict, Waiting
from allranks.diagnosis.forks import Callers
from allranks.diagnosis.state.pace import usual_wait
from allranks.diagnosis.state.stacks import MergedStack
from allranks.english import counted, in_columns, joined, label, subject
from allranks.ranges import alike
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame, at_line

MAX_ROWS = 12
_UNUSUAL_SECONDS = 5.0  # a first step or compilation may take this long, before the trace shows the job's pace
_MAX_VERSIONS = 4
_MAX_WIDTH = 400
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def left_out(total: int, shown: int, noun: str) -> str:
    """Write a footer such as `and 3 more ranks`, or nothing if all are shown."""
    if total <= shown:
        return ""
    return "and " + counted(total - shown, f"more {noun}")


def place_of(frame: Frame | None) -> str:
    """Write a frame's file and line, or nothing without one."""
    if frame is None:
        return ""
    return str(frame)


def code_of(frame: Frame | None) -> str:
    """Return a frame's line of code, or nothing without one."""
    if frame is None:
        return ""
    return frame.code.strip()


def quiet_line(cell: Cell, verdict: Verdict) -> str:
    """Write the one line of a verdict without findings. It claims no more than the evidence shows."""
    if verdict.loose_end:
        return f"no finding, but {verdict.loose_end}"
    if cell.pair:
        return f"the runs agree: {verdict.evidence.comparison.agreement}"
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
    if any(seen.numbers and seen.numbers.calls for seen in cell.ranks.values()):
        counts.append("numbers kept")
    return f"{words}: {', '.join(counts)}"


def _communication(cell: Cell, verdict: Verdict) -> list[str]:
    """Count the collectives and the messages."""
    bound = ""
    # Of a large trace, the line already says that only some records were read.
    if not cell.read_whole and any(seen.overwritten for seen in cell.ranks.values()):
        bound = "at least "
    remarks = []
    if verdict.local_collectives:
        remarks.append(f"and {verdict.local_collectives:,} within a rank")
    if verdict.has_open_loops:
        remarks.append("a loop of unknown length counts once")
    if verdict.has_branches:
        remarks.append("every branch counts")

    counts = []
    collectives = bound + counted(verdict.collectives, "collective")
    if remarks:
        counts.append(f"{collectives} ({'; '.join(remarks)})")
    elif verdict.collectives or not verdict.messages:
        counts.append(collectives)
    if verdict.messages:
        counts.append(bound + counted(verdict.messages, "message"))
    return counts


def heading(finding: Finding) -> str:
    if finding.position:
        return f"{finding.summary}  ({finding.cause}, at collective {finding.position})"
    return f"{finding.summary}  ({finding.cause})"


def verdict_text(cell: Cell, verdict: Verdict) -> str:
    """Write the findings, or the line that says that there are none, and then the notes."""
    notes = "".join(f"\nnote: {printable(note)}" for note in verdict.notes)
    if not verdict.findings:
        return quiet_line(cell, verdict) + notes
    findings = "\n\n".join(finding_text(finding) for finding in verdict.findings[:MAX_ROWS])
    if notes:
        return f"{findings}\n{notes}"
    return findings


def finding_text(finding: Finding) -> str:
    """Write a finding whole: its heading, what each side did, why, the stacks and the advice."""
    sides = finding.sides[:MAX_ROWS]
    rows = []
    sequences = []
    for side in sides:
        rows.append([label(side.ranks), side.what, side.name, place_of(side.frame), code_of(side.frame)])
        if side.sequence:
            sequences.append([label(side.ranks), *side.sequence])
    blocks = [
        heading(finding),
        table(rows) + _rest(finding.sides, "group"),
        table(itertools.zip_longest(*sequences, fillvalue="")),
        _callers_text(finding.callers),
        _reason_text(finding.reason),
        "\n".join(finding.details),
        stacks_text(finding.stacks),
        finding.advice,
    ]
    return printable(joined("\n\n", blocks))


def _callers_text(callers: Callers | None) -> str:
    if callers is None:
        return ""
    return f"{callers.heading}\n{table(callers.rows())}"


def reason_heading(reason: Reason) -> str:
    if reason.frame is None:
        return "These variables differ:"
    where = f"{reason.frame}  {code_of(reason.frame)}"
    if reason.certain:
        return f"They diverge at {where}"
    return f"They may diverge at {where}"


def reason_rows(reason: Reason) -> list[tuple[str, str]]:
    """List each value's name, and what it is on which ranks."""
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


def _reason_text(reason: Reason | None) -> str:
    if reason is None:
        return ""
    return textwrap.indent(f"{reason_heading(reason)}\n{table(reason_rows(reason))}", "  ")


def stacks_text(stacks: Sequence[MergedStack]) -> str:
    lines = []
    for stack in stacks[:MAX_ROWS]:
        whose = label(stack.ranks)
        if stack.thread:
            whose += f", thread {stack.thread}"
        lines.append(f"Stack of {whose}, innermost first:")
        lines.append(table(frame_row(frame) for frame in frames_worth_showing(stack.frames)))
    return printable("\n".join(lines) + _rest(stacks, "stack"))


def frame_row(frame: Frame) -> list[str]:
    """Return a frame as a row of a stack's table."""
    return [str(frame), frame.function, code_of(frame)]


def frames_worth_showing(frames: Sequence[Frame]) -> list[Frame]:
    """Pick the two innermost frames, the user's own, and each library call that the user made."""
    kept = []
    for depth, frame in enumerate(frames):
        is_called_by_user = depth + 1 < len(frames) and frames[depth + 1].user
        if depth < 2 or frame.user or is_called_by_user:
            kept.append(frame)
    return list(dict.fromkeys(kept))[:MAX_ROWS]  # a recursion shows once


def notice_text(verdict: Verdict, way_out: str = "Interrupt") -> str:
    """Say who waits for whom and why, while the cell still runs. `way_out` names the key or button that ends it."""
    lines = []
    for waiting in verdict.waiting[:MAX_ROWS]:
        line = waiting_line(waiting)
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


def waiting_line(waiting: Waiting) -> str:
    whom = ""
    if waiting.awaited:
        whom = f" for {label(waiting.awaited)}"
    who = subject(waiting.ranks, "has waited", "have waited")
    return f"{who} {waiting.seconds:.0f} s{whom} in {waiting.what}{at_line(waiting.frame)}"


def so_far(verdict: Verdict) -> list[str]:
    """Return a line on the finding, or on a wait that is long for this job. A call that is merely open gets none."""
    finding = verdict.findings[0] if verdict.findings else long_wait(verdict)
    if finding is None:
        return []
    return [f"So far: {finding.summary}{_where(finding.site)}"]


def long_wait(verdict: Verdict) -> Finding | None:
    """Return the verdict's suspicion, if its wait is long for this job."""
    if verdict.suspicion is None:
        return None
    waited = verdict.suspicion.waited or 0
    if waited < max(_UNUSUAL_SECONDS, usual_wait(verdict.evidence.cell)):
        return None
    return verdict.suspicion


def _where(frame: Frame | None) -> str:
    if frame is None:
        return ""
    return f" ({frame}  {code_of(frame)})"


def table(rows: Iterable[Sequence[str]]) -> str:
    """Lay out rows in indented columns, each on one line of printable text."""
    cells = []
    for row in rows:
        cells.append([printable(text[:_MAX_WIDTH]).replace("\n", " ") for text in row])
    return in_columns(cells)


def _rest(items: Sequence[object], noun: str) -> str:
    """Write the line that ends a table with too many items, if it has."""
    if footer := left_out(len(items), MAX_ROWS, noun):
        return f"\n  {footer}"
    return ""
