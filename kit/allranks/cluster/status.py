"""What each rank is doing right now."""

from __future__ import annotations

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.session import Session
from allranks.cluster.variables.tables import RankTable
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.state.stacks import merge_stacks
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.english import label
from allranks.protocol.agent import Sync, TakeStacks
from allranks.trace.entries.base import at_line
from allranks.trace.entries.process import Death, Stack
from allranks.views.text import stacks_text


def status(session: Session) -> RankTable:
    """Make the table of `%ranks status`."""
    ranks = session.ranks
    ranks.agents.order(ranks.everyone, Sync())
    graph = Evidence(ranks.agents.cell(session.number, past_cut=True)).graph
    rows = []
    for rank, survey in ranks.surveys.items():
        rows.append([str(rank), survey.host, str(survey.pid), ranks.devices[rank], _state(ranks, graph, rank)])
    caption = ""
    if not session.is_running(session.number):
        caption = session.trouble()
    return RankTable(["rank", "host", "pid", "devices", "state"], rows, range(0), caption)


def _state(ranks: Ranks, graph: WaitGraph, rank: int) -> str:
    if death := ranks.agents.run.ranks[rank].last(Death):
        return f"dead: {death.how}" if death.how else "dead"
    if rank in ranks.agents.silent:
        return "frozen or unreachable"
    for wait in graph.by_rank.get(rank, []):
        if wait.call.end or wait.background:
            continue
        whom = f" for {label(wait.missing)}" if wait.missing else ""
        return f"waiting{whom} in {wait.call.describe()}{at_line(wait.call.frame)}"
    if rank in ranks.free:
        return "idle"
    now = graph.activities.get(rank)
    if now and now.compiling:
        return f"compiling {now.compiling.operation.name}"
    return "running"


def stacks(session: Session) -> str:
    """Make the text of `%ranks stacks`: those of the busy ranks, and a word on the others."""
    ranks = session.ranks
    busy = set(ranks.everyone) - set(ranks.free) - ranks.agents.dead
    ranks.agents.order(busy, TakeStacks(), seconds=8)
    cell = ranks.agents.cell(session.number, past_cut=True)
    for rank, seen in cell.ranks.items():
        seen.stack = ranks.agents.run.ranks[rank].last(Stack)
    merged = merge_stacks(cell, busy)

    lines = []
    if text := stacks_text(merged):
        lines.append(text)
    unread = set(busy)
    for stack in merged:
        unread.difference_update(stack.ranks)
    states = {"idle": ranks.free, "dead": ranks.agents.dead, "not in Python code of the cell": unread}
    for state, members in states.items():
        if members:
            lines.append(f"{label(members)}: {state}")
    return "\n".join(lines)
