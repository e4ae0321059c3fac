"""The panel of the ranks' Python stacks."""

from __future__ import annotations

import dataclasses

from allranks.diagnosis.findings import Finding
from allranks.diagnosis.state.stacks import MergedStack, merge_stacks
from allranks.english import joined
from allranks.trace.cell import Cell, RankCell
from allranks.views.folds import short_label
from allranks.views.panels.parts import Panel, PanelLine, PanelTable
from allranks.views.text import MAX_ROWS, frame_row, frames_worth_showing, left_out

_FRESH_SECONDS = 2.0  # a running cell's stacks are taken anew about once a second


def stacks_panel(cell: Cell, finding: Finding | None, *, live: bool) -> Panel:
    """Make one table for each stack. `live` says that the cell still runs."""
    if live:
        fresh = {rank: _with_fresh_stack(seen) for rank, seen in cell.ranks.items()}
        cell = dataclasses.replace(cell, ranks=fresh)
    if finding and finding.stacks and not live:
        stacks = finding.stacks
    else:
        stacks = merge_stacks(cell)
    tables = [_stack_table(stack, _age(cell, stack, live=live)) for stack in stacks[:MAX_ROWS]]
    if tables:
        tables[-1].footer = left_out(len(stacks), MAX_ROWS, "stack")
    return Panel("stacks", "Stacks", tables)


def _with_fresh_stack(seen: RankCell) -> RankCell:
    """Give a rank the stack that it has just left. In a busy loop it leaves each one before that arrives."""
    passed = seen.passed_stack
    if passed and seen.now - passed.time <= _FRESH_SECONDS * 1e9:
        return dataclasses.replace(seen, stack=passed)
    return seen


def _age(cell: Cell, stack: MergedStack, *, live: bool) -> str:
    """Say when the oldest of the merged stacks was taken."""
    ages = []
    has_a_death = False
    for rank in stack.ranks:
        seen = cell.ranks[rank]
        if seen.stack:
            ages.append(max(0, seen.now - seen.stack.time) / 1e9)
        if seen.death:
            has_a_death = True
    if not ages or not cell.source.shows_times:
        return ""
    if live and not has_a_death:
        return f"taken {max(ages):,.1f} s ago"
    return f"taken {max(ages):,.1f} s before the trace ends"


def _stack_table(stack: MergedStack, age: str) -> PanelTable:
    lines = []
    for frame in frames_worth_showing(stack.frames):
        line = PanelLine(frame_row(frame), stack.ranks, frame)
        if not frame.user:
            line.look = "muted"
        lines.append(line)
    whose = short_label(stack.ranks, 60)
    if stack.thread:
        whose += f", thread {stack.thread}"
    return PanelTable([], lines, caption=joined(", ", [whose, age, "innermost first"]))
