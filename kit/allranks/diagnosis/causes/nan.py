"""`nan`: under --nans, a launch gave a new NaN or infinity, or a rank sent a NaN through MPI.

The ranks have replayed the launch, and say where it arose. `nan_messages` judges what they say of their messages.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from allranks.diagnosis.causes import nan_messages
from allranks.diagnosis.causes.nan_messages import MessageFault
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, Side
from allranks.diagnosis.grouping import variants, without
from allranks.english import label
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame
from allranks.trace.entries.nans import Nan

_PULL = "In a notebook, `%ranks pull nan_inputs[0]` gives the first input of {what}, and so on."
_IN_GRADIENT = (
    "The forward pass stays finite, but its gradient does not. A `where` after the operation does not help, since the "
    "gradient multiplies the dropped branch by 0. Make the operand safe first, as in sqrt(where(x > 0, x, 1)), or add "
    "a small constant to it."
)
_FORWARD = "Keep the operands within the operation's range, for instance with a small constant or a `where` before it."
_ARGUMENT = (
    "If these are weights or other state, the run that saved them had already gone wrong: start from an earlier "
    "checkpoint, under --nans. If it is data, drop or replace its missing values before this call."
)
_LEFTOVER = (
    "It held the NaN before this cell began, so this launch did not make it. If an earlier run spoiled it, as a step "
    "does to weights, set it up again, and repeat that run under --nans to find the operation."
)
_UNKNOWN = "Try the function on these inputs in a single process, with jax_debug_nans."


@dataclass(kw_only=True)
class NanFault(Fault):
    entry: Nan


def first_nans(evidence: Evidence) -> Iterator[NanFault | MessageFault]:
    """The launch in which a NaN arose or, if no replay names an operation, the message that first held one."""
    cell = evidence.cell
    entries = _replays(cell)
    if message := nan_messages.first(cell):
        entries = {rank: entry for rank, entry in without(entries, message.echoes).items() if entry.operation}
        # A replay that is still under way may yet name the operation behind the message.
        is_too_early = not cell.cut and _is_replaying(cell)
        if not entries and not is_too_early:
            yield message
    if entries:
        yield _fault(cell, entries)


def _replays(cell: Cell) -> dict[int, Nan]:
    """What each rank's replay has found. One that is still under way may yet find that all was meant."""
    was_cut_short = cell.cut in ("timeout", "interrupt")
    entries = {}
    for rank, seen in cell.ranks.items():
        if seen.nan is None or seen.nan.state == Nan.MEANT:
            continue
        if seen.nan.state == Nan.DONE or was_cut_short:
            entries[rank] = seen.nan
    return entries


def _is_replaying(cell: Cell) -> bool:
    return any(seen.nan and seen.nan.state == Nan.REPLAYING for seen in cell.ranks.values())


def _fault(cell: Cell, entries: dict[int, Nan]) -> NanFault:
    groups = variants(entries, lambda each: (each.function, each.number, each.operation, each.argument, each.origin))
    # Ranks that replay alone may have got their NaN from another, as an argument or in a message.
    ranks, entry = min(groups, key=lambda group: (not group.value.operation, group.value.number))
    holders = tuple(rank for rank in ranks if entries[rank].is_here)
    if holders:
        entry = entries[holders[0]]
    fault = NanFault(entry=entry, others=list(cell.ranks), site=entry.origin or _launch_line(entry))
    has_a_source = bool(entry.operation or entry.argument)
    is_everywhere = len(holders) == len(cell.ranks) > 1
    if has_a_source and not entry.obstacle and not is_everywhere:
        fault.culprits = holders
    return fault


def _launch_line(entry: Nan) -> Frame | None:
    return next(iter(entry.frames), None)


def explain(evidence: Evidence, fault: NanFault | MessageFault) -> Explanation:
    if isinstance(fault, MessageFault):
        return nan_messages.explain(evidence, fault)
    if fault.entry.argument:
        return _explain_argument(evidence.cell, fault)
    if fault.entry.operation:
        return _explain_operation(evidence.cell, fault)
    return _explain_unknown(evidence.cell, fault)


def _explain_argument(cell: Cell, fault: NanFault) -> Explanation:
    entry = fault.entry
    side = Side(_holders(cell, fault), f"{entry.argument}: {entry.operands[0]}", entry.function, _launch_line(entry))
    details = [_where_it_showed(entry)]
    if cell.in_notebook:
        details.append("In a notebook, `%ranks pull nan_inputs[0]` gives it.")
    summary = f"{entry.argument} brings {_a_nan(entry)} into {entry.function}, {_on_ranks(fault)}"
    return Explanation(summary, [side], details, _LEFTOVER if entry.is_leftover else _ARGUMENT)


def _explain_operation(cell: Cell, fault: NanFault) -> Explanation:
    entry, ranks = fault.entry, _holders(cell, fault)
    operation = entry.operation
    if entry.within not in ("", entry.operation):
        operation += f" within {entry.within}"
    sides = [Side(ranks, f"{entry.operation}({', '.join(entry.operands)})", entry.within, fault.site)]

    details = []
    if entry.kind != "NaN" and not entry.obstacle:
        details.append("An infinity often turns into a NaN a few operations later, as in 0 * inf.")
    if entry.passes:
        details.append(f"It arose in {', '.join(entry.passes)}.")
    details.append(_where_it_showed(entry))
    details += nan_messages.sent_on(cell, ranks)
    if entry.operands and cell.in_notebook:
        details.append(_PULL.format(what=entry.operation))

    if entry.obstacle:
        details.append(f"The replay could not enter it, so neither operation nor rank is known: {entry.obstacle}.")
        return Explanation(f"{_a_nan(entry)} arises somewhere in {operation}", sides, details, _UNKNOWN)
    summary = f"{_a_nan(entry)} arises {_on_ranks(fault)}, in {operation}"
    if entry.is_in_gradient:
        return Explanation(f"{summary}, in the gradient", sides, details, _IN_GRADIENT)
    return Explanation(summary, sides, details, _FORWARD)


def _explain_unknown(cell: Cell, fault: NanFault) -> Explanation:
    entry = fault.entry
    side = Side(_holders(cell, fault), f"{entry.kind} in the results", entry.function, _launch_line(entry))
    details = [_why_unknown(entry)]
    if cell.in_notebook:
        details.append(_PULL.format(what="the launch"))
    summary = f"{_launch(entry)} gives {_a_nan(entry)}, from an unknown operation"
    return Explanation(summary, [side], details, _UNKNOWN)


def _holders(cell: Cell, fault: NanFault) -> tuple[int, ...]:
    if fault.culprits:
        return fault.culprits
    return tuple(rank for rank, seen in cell.ranks.items() if seen.nan and seen.nan.is_here)


def _a_nan(entry: Nan) -> str:
    return "a NaN" if entry.kind == "NaN" else "an infinity"


def _on_ranks(fault: NanFault) -> str:
    if fault.culprits:
        return f"on {label(fault.culprits)}"
    return "on all ranks"


def _launch(entry: Nan) -> str:
    if entry.number:
        return f"launch {entry.number:,} of {entry.function}"
    return f"a call of {entry.function}"


def _where_it_showed(entry: Nan) -> str:
    if line := _launch_line(entry):
        return f"It reached the results in {_launch(entry)}, at {line.with_code()}"
    return f"It reached the results in {_launch(entry)}."


def _why_unknown(entry: Nan) -> str:
    if entry.state == Nan.REPLAYING:
        return "The replay was cut short. Run it again with a longer --timeout, and let it finish."
    if entry.obstacle:
        return f"The replay had to stop: {entry.obstacle}. Nothing that led there on this rank was NaN or infinite."
    return (
        "The replay could not reproduce it. XLA fuses and reorders operations, which changes how they round and "
        "overflow; and a callback may have given another answer."
    )
