"""What else may have led ranks to calls that differ: a recompilation, or other versions and settings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from allranks.diagnosis.divergence.differences import Difference
from allranks.diagnosis.grouping import all_of, differ, variants
from allranks.english import label
from allranks.trace.cell import Call, Cell
from allranks.trace.entries.process import RAS_PORT
from allranks.trace.records import Kind
from allranks.trace.tables import bare_name

_MOST_SETTINGS = 6
_MOST_RECORDS = 200  # that are searched for a compilation


def other_history(cell: Cell, difference: Difference) -> Iterator[str]:
    """Sentences on what else may have led to calls that differ, and on who has yet to make one."""
    reasons = {side[0]: recompiled_before(cell, difference.calls[side[0]]) for side in difference.sides[:8]}
    if differ(reasons.values()):
        for rank, reason in reasons.items():
            if reason:
                yield f"Rank {rank} {reason}."
    yield from other_settings(cell, sorted(difference.calls))
    if late := difference.pair[0].group.members - difference.calls.keys():
        yield f"The trace shows no call of {label(late)} at this position."


def recompiled_before(cell: Cell, call: Call) -> str:
    """Words on what the rank compiled again between its last collective and this call; empty if nothing."""
    events = cell.ranks[call.rank].events
    before = events[events["start"] < call.start]
    for event in reversed(before[-_MOST_RECORDS:]):
        if event["kind"] == Kind.COLLECTIVE:
            break
        operation = cell.call(call.rank, event).operation
        if not operation.reason:
            continue
        if operation.user or bare_name(operation.name) == bare_name(call.operation.name):
            return f"compiled {operation.name} again: {operation.reason}"
    return ""


def other_settings(cell: Cell, ranks: Sequence[int]) -> list[str]:
    """Sentences on the versions, jax.config options and XLA flags that are not the same on all of these ranks."""
    settings = {rank: cell.ranks[rank].settings for rank in ranks if cell.ranks[rank].settings}
    distinct = variants(settings, lambda own: tuple(own.items()))
    if len(distinct) < 2:
        return []
    lines = []
    for key in sorted(set(all_of(own for _, own in distinct)) - {RAS_PORT}):
        values = variants({rank: own.get(key, "unset") for rank, own in settings.items()})
        if len(values) > 1:
            where = "; ".join(f"{value} on {label(holders)}" for holders, value in values[:4])
            lines.append(f"{key} is {where}.")
    return lines[:_MOST_SETTINGS]
