"""What each rank is doing right now."""

from __future__ import annotations

from allranks.cluster.session import Session
from allranks.cluster.variables.tables import RankTable
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.state.stacks import merge_stacks
from allranks.english import label
from allranks.protocol.agent import Sync, TakeStacks
from allranks.trace.entries import Death, Stack, at_line
from allranks.views.text import stacks_text


def status(session: Session) -> RankTable:
    ranks = session.ranks
    ranks.agents.order(ranks.everyone, Sync())
    evidence = Evidence(ranks.agents.cell(session.number, past_cut=True))
    rows = [
        [str(rank), survey.host, str(survey.pid), ranks.devices[rank], _state(session, evidence, rank)]
        for rank, survey in ranks.surveys.items()
    ]
    return RankTable(
        ["rank", "host", "pid", "devices", "state"], rows, range(0), "" if session.supervisor else session.trouble()
    )


def _state(session: Session, evidence: Evidence, rank: int) -> str:
    ranks = session.ranks
    if death := ranks.agents.run.ranks[rank].last(Death):
        return f"dead: {death.how}" if death.how else "dead"
    if rank in ranks.agents.silent:
        return "frozen or unreachable"
    waits = (wait for wait in evidence.graph.live if wait.rank == rank and not wait.call.end and not wait.background)
    if wait := next(waits, None):
        whom = f" for {label(wait.missing)}" if wait.missing else ""
        return f"waiting{whom} in {wait.call.describe()}{at_line(wait.call.frame)}"
    if rank in ranks.free:
        return "idle"
    compiling = evidence.graph.activities[rank].compiling if rank in evidence.graph.activities else None
    return f"compiling {compiling.operation.name}" if compiling else "running"


def stacks(session: Session) -> str:
    ranks = session.ranks
    busy = set(ranks.everyone) - set(ranks.free) - ranks.agents.dead
    ranks.agents.order(busy, TakeStacks(), seconds=8)
    cell = ranks.agents.cell(session.number, past_cut=True)
    for rank, seen in cell.ranks.items():
        seen.stack = ranks.agents.run.ranks[rank].last(Stack)
    merged = merge_stacks(cell, busy)
    unread = busy.difference(*(stack.ranks for stack in merged))
    states = {"idle": ranks.free, "dead": ranks.agents.dead, "not in Python code of the cell": unread}
    lines = [f"{label(members)}: {state}" for state, members in states.items() if members]
    return "\n".join(filter(None, [stacks_text(merged), *lines]))
