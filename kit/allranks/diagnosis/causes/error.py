"""`error`: an exception, unless it only follows from something on another rank."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace

from allranks.diagnosis.causes.crash import first_deaths, seconds_to_failure
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Doing, Explanation, Fault, OwnFailure, Side, sides_doing, sides_of
from allranks.diagnosis.grouping import differ, first_value, only, variants, without
from allranks.diagnosis.memory.figures import last_figures
from allranks.diagnosis.state.activity import lost_its_peer
from allranks.english import label, subject
from allranks.runtimes.known_errors import recognise
from allranks.runtimes.known_errors.entry import KnownError
from allranks.runtimes.known_errors.starting import EARLY_BACKEND
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import at_line, innermost_of_user
from allranks.trace.entries.cells import Error
from allranks.trace.entries.startup import Backend

_MOST_SHOWN = 4  # tracebacks, or messages of one kind of error
_LONGEST_HEADLINE = 120
_MPICH_STACK = ", error stack:"
_ALL_ALIKE = "All ranks raised this on the same line. So look at what they share: the code, its input and its setup."
_REPLAY = (
    "jax_debug_nans checks each rank's own shards, and runs the step again where it finds one. That needs the "
    "other ranks, so the replay stopped at its first collective, before it could name the operation."
)


def nan_replays(evidence: Evidence) -> Iterator[Fault]:
    """Under jax_debug_nans a rank that finds a NaN runs the step again, with collectives that its peers never issue."""
    for difference in evidence.differences:
        depths = {rank: len(call.site.replays) for rank, call in difference.calls.items()}
        depths.update(dict.fromkeys(difference.others, 0))
        if differ(depths.values()):
            deepest = max(variants(depths), key=lambda variant: variant.value)
            yield replace(difference, culprits=deepest.ranks, site=None)


def before_cleanup(evidence: Evidence) -> Iterator[Fault]:
    """An exception on some ranks, whose `finally` or handler then made a call that the others did not."""
    ranks = evidence.cell.ranks
    handling = [rank for rank, seen in ranks.items() if seen.stopped and seen.error]
    if 0 < len(handling) <= len(ranks) / 2:
        yield _fault(evidence, handling, Fault)


def first_errors(evidence: Evidence) -> Iterator[Fault]:
    """Exceptions that follow from no divergence and no lost peer, unless a rank had died before them."""
    ranks = evidence.cell.ranks
    own = [rank for rank in _raised(evidence) if rank not in evidence.diverged and not lost_its_peer(ranks[rank])]
    if not own:
        return
    failed = list(own)
    for fault in first_deaths(evidence):
        failed += fault.culprits
    if min(failed, key=lambda rank: seconds_to_failure(ranks[rank])) in own:
        yield _fault(evidence, own, OwnFailure)


def any_errors(evidence: Evidence) -> Iterator[Fault]:
    """All exceptions, but those of ranks that gave up on a peer which is merely late. They are left to `blocked`."""
    ranks = []
    for rank in _raised(evidence):
        gave_up = lost_its_peer(evidence.cell.ranks[rank]) and evidence.graph.waits_for_a_peer(rank)
        if not gave_up:
            ranks.append(rank)
    if ranks:
        yield _fault(evidence, ranks, Fault)


def _raised(evidence: Evidence) -> list[int]:
    return [rank for rank, seen in evidence.cell.ranks.items() if seen.error and not seen.stopped]


def _errors(evidence: Evidence, ranks: Iterable[int]) -> dict[int, Error]:
    return {rank: error for rank in ranks if (error := evidence.cell.ranks[rank].error)}


def known_error(error: Error) -> KnownError | None:
    return recognise(f"{error.message} {error.remark}".strip(), raised_as=error.type, frames=error.frames)


def early_backends(cell: Cell) -> dict[int, Backend]:
    """The starts of JAX's backend after which a rank's call of `initialize` has raised."""
    found = {}
    for rank, seen in cell.ranks.items():
        if seen.backend and seen.error and known_error(seen.error) is EARLY_BACKEND:
            found[rank] = seen.backend
    return found


def _raising(error: Error) -> Doing:
    return Doing(f"raised {error.type}", frame=innermost_of_user(error.frames))


def _fault(evidence: Evidence, ranks: list[int], kind: type[Fault]) -> Fault:
    cell = evidence.cell
    errors = _errors(evidence, ranks)
    fault = kind(calls=evidence.graph.held_up_by(ranks), others=ranks, site=innermost_of_user(errors[ranks[0]].frames))
    if backend := early_backends(cell).get(ranks[0]):
        fault.site = innermost_of_user(backend.frames) or fault.site
    all_raised = len(ranks) == len(cell.ranks) and not cell.untraced
    if not all_raised or differ(map(_raising, errors.values())):  # else the ranks do not diverge
        fault.culprits = tuple(ranks)
    return fault


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    errors = _errors(evidence, fault.others)
    first = errors[fault.others[0]]
    kinds = variants(errors, _raising)
    headline = "different errors"
    if len(kinds) == 1:
        headline = f"{first.type}: {_first_words(first)}".removesuffix(": ")

    sides = _starts_of_backend(only(early_backends(evidence.cell), errors))
    sides += [Side(ranks, *_raising(error)) for ranks, error in kinds] + sides_of(fault.calls)
    if len(sides) == 1 and not fault.culprits and first.traceback:  # all ranks agree, and the traceback has the line
        sides = []

    details = []
    for ranks, error in kinds[:_MOST_SHOWN]:
        details.append(f"On {label(ranks)}:\n{error.traceback.rstrip()}")
        if error.remark:
            details.append(error.remark)
    for ranks, _ in kinds:
        details += _other_messages(only(errors, ranks))
    if figures := _figures_on_memory(evidence.cell, errors):
        details.append(figures)
    is_explained = known_error(first) or lost_its_peer(evidence.cell.ranks[fault.others[0]])
    if len(errors) > 1 and not fault.culprits and not is_explained:
        details.append(_ALL_ALIKE)
    return Explanation(f"{label(errors)} raised {headline}", sides, details, _where_to_look(evidence, fault))


def _figures_on_memory(cell: Cell, errors: dict[int, Error]) -> str:
    """For the ranks that could not allocate memory: how much they had. A CPU's device memory is the host's."""
    on_device = [rank for rank, error in errors.items() if "RESOURCE_EXHAUSTED" in error.message]
    on_host = [rank for rank, error in errors.items() if error.type.endswith("MemoryError")]
    if on_device and cell.ranks[on_device[0]].device_memory:
        return last_figures(cell, on_device, on_device=True).text
    if on_device or on_host:
        return last_figures(cell, on_device + on_host).text
    return ""


def _starts_of_backend(backends: dict[int, Backend]) -> list[Side]:
    doings = {}
    for rank, backend in backends.items():
        library = ""
        if backend.frames and not backend.frames[0].user:
            library = f"in {backend.frames[0]}"
        doings[rank] = Doing("started JAX's backend", library, innermost_of_user(backend.frames))
    return sides_doing(doings)


def _where_to_look(evidence: Evidence, fault: Fault) -> str:
    """What follows from who has raised, and from what the others do. A known error's remedy takes its place."""
    cell, errors = evidence.cell, _errors(evidence, fault.others)
    if all(lost_its_peer(cell.ranks[rank]) for rank in errors):
        return "This only follows from the loss of a peer, or from a wait for one. The trace does not show why."
    if not fault.culprits:
        return ""
    others = without(cell.ranks, errors)
    if not others and not cell.untraced:
        return "The ranks did not fail alike. Look at what differs between them, such as their data or a branch."

    who, it = label(errors), "it" if len(errors) == 1 else "them"
    advice = f"Look at what is different on {who}: data, files, or a branch on the rank."
    if unknown := _may_yet_raise(others, fault) | cell.untraced.difference(errors):
        advice += f" The trace does not show whether {label(unknown)} would have raised it too."
    if fault.calls:
        waiting = subject(fault.calls, "waits", "wait").capitalize()
        where = ""
        if not differ(str(call.frame) for call in fault.calls.values()):  # else the rows say where each waits
            where = at_line(first_value(fault.calls).frame)
        advice += f" {waiting} for {it}{where}. That only follows from this error."
    return advice


def _may_yet_raise(others: dict[int, RankCell], fault: Fault) -> set[int]:
    """The ranks that have neither come to their end, nor to a call in which they wait for those that raised."""
    return {rank for rank, seen in without(others, fault.calls).items() if seen.stopped or not seen.returned}


def _other_messages(errors: dict[int, Error]) -> Iterator[str]:
    """The messages of one kind of error, if their first words differ."""
    messages = variants(errors, _first_words)
    if len(messages) > 1:
        for ranks, error in messages[:_MOST_SHOWN]:
            yield f"The message on {label(ranks)}: {_first_words(error)}"


def _first_words(error: Error) -> str:
    lines = error.message.strip().split("\n")
    line = lines[0]
    if line.endswith(_MPICH_STACK):  # its last line has the reason
        line = f"{line.removesuffix(_MPICH_STACK)}: {lines[-1].partition(': ')[2].strip()}"
    if len(line) <= _LONGEST_HEADLINE:
        return line
    return f"{textwrap.wrap(line, _LONGEST_HEADLINE)[0]} ..."


def explain_replay(evidence: Evidence, fault: Fault) -> Explanation:
    call = fault.calls[fault.culprits[0]]
    replaying = Side(fault.culprits, "replays it alone", frame=call.frame)
    return Explanation(
        summary=f"{subject(fault.culprits, 'has', 'have')} an {call.site.replays[-1]}",
        sides=[replaying, *sides_of(without(fault.calls, fault.culprits))],
        details=[_REPLAY],
        advice="Look at the inputs of that rank. To find the operation, run the function on them in a single process.",
    )
