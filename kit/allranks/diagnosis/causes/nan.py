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
from allranks.english import label
from allranks.ranges import alike
from allranks.trace.entries import Frame, Nan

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
    cell = evidence.cell
    entries = {rank: seen.nan for rank, seen in cell.ranks.items() if seen.nan and seen.nan.state != Nan.MEANT}
    # A replay that is still under way may yet find that all was meant, or name the operation behind a message.
    is_replaying = any(entry.state == Nan.REPLAYING for entry in entries.values())
    if cell.cut not in ("timeout", "interrupt"):
        entries = {rank: entry for rank, entry in entries.items() if entry.state == Nan.DONE}
    if message := nan_messages.first(cell):
        entries = {rank: entry for rank, entry in entries.items() if entry.operation and rank not in message.echoes}
        if not entries and (cell.cut or not is_replaying):
            yield message
    if not entries:
        return
    groups = alike(entries, lambda entry: (entry.function, entry.number, entry.operation, entry.argument, entry.origin))
    # Ranks that replay alone may have got their NaN from another, as an argument or in a message.
    first = min(groups, key=lambda ranks: (not entries[ranks[0]].operation, entries[ranks[0]].number))
    holders = [rank for rank in first if entries[rank].is_here]
    entry = entries[(holders or first)[0]]
    is_traced = bool(entry.operation or entry.argument) and not entry.obstacle
    is_everywhere = len(holders) == len(cell.ranks) > 1
    yield NanFault(
        entry=entry,
        culprits=tuple(holders) if is_traced and not is_everywhere else (),
        others=list(cell.ranks),
        site=entry.origin or _launch_line(entry),
    )


def _launch_line(entry: Nan) -> Frame | None:
    return entry.frames[0] if entry.frames else None


def explain(evidence: Evidence, fault: NanFault | MessageFault) -> Explanation:
    if isinstance(fault, MessageFault):
        return nan_messages.explain(evidence, fault)
    entry = fault.entry
    a_nan = "a NaN" if entry.kind == "NaN" else "an infinity"
    ranks = fault.culprits or tuple(rank for rank, seen in evidence.cell.ranks.items() if seen.nan and seen.nan.is_here)
    on = f"on {label(fault.culprits)}" if fault.culprits else "on all ranks"
    line = _launch_line(entry)
    launch = f"launch {entry.number:,} of {entry.function}" if entry.number else f"a call of {entry.function}"
    details = [f"It reached the results in {launch}" + (f", at {line}  {line.code.strip()}" if line else ".")]
    if entry.argument:
        sides = [Side(ranks, f"{entry.argument}: {entry.operands[0]}", entry.function, line)]
        summary = f"{entry.argument} brings {a_nan} into {entry.function}, {on}"
        if evidence.cell.in_notebook:
            details.append("In a notebook, `%ranks pull nan_inputs[0]` gives it.")
        return Explanation(summary, sides, details, _LEFTOVER if entry.is_leftover else _ARGUMENT)
    if not entry.operation:
        sides = [Side(ranks, f"{entry.kind} in the results", entry.function, line)]
        details = [_why_unknown(entry)]
        if evidence.cell.in_notebook:
            details.append(_PULL.format(what="the launch"))
        return Explanation(f"{launch} gives {a_nan}, from an unknown operation", sides, details, _UNKNOWN)
    operation = entry.operation
    if entry.within not in ("", entry.operation):
        operation += f" within {entry.within}"
    sides = [Side(ranks, f"{entry.operation}({', '.join(entry.operands)})", entry.within, fault.site)]
    details += nan_messages.sent_on(evidence.cell, ranks)
    if entry.passes:
        details.insert(0, f"It arose in {', '.join(entry.passes)}.")
    if entry.operands and evidence.cell.in_notebook:
        details.append(_PULL.format(what=entry.operation))
    if entry.obstacle:
        details.append(f"The replay could not enter it, so neither operation nor rank is known: {entry.obstacle}.")
        return Explanation(f"{a_nan} arises somewhere in {operation}", sides, details, _UNKNOWN)
    if entry.kind != "NaN":
        details.insert(0, "An infinity often turns into a NaN a few operations later, as in 0 * inf.")
    summary = f"{a_nan} arises {on}, in {operation}" + (", in the gradient" if entry.is_in_gradient else "")
    return Explanation(summary, sides, details, _IN_GRADIENT if entry.is_in_gradient else _FORWARD)


def _why_unknown(entry: Nan) -> str:
    if entry.state == Nan.REPLAYING:
        return "The replay was cut short. Run it again with a longer --timeout, and let it finish."
    if entry.obstacle:
        return f"The replay had to stop: {entry.obstacle}. Nothing that led there on this rank was NaN or infinite."
    return (
        "The replay could not reproduce it. XLA fuses and reorders operations, which changes how they round and "
        "overflow; and a callback may have given another answer."
    )
