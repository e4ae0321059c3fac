"""`error`: an exception, unless it only follows from something on another rank."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace

from allranks.diagnosis.causes.crash import first_deaths, held_up_by, seconds_to_failure
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, OwnFailure, Side, sides_of
from allranks.diagnosis.state.activity import lost_its_peer
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.trace.entries import Error, Frame, innermost_of_user


def nan_replays(evidence: Evidence) -> Iterator[Fault]:
    """Under jax_debug_nans a rank that finds a NaN runs the step again, with collectives that its peers never issue."""
    for each in evidence.differences:
        depths = {rank: len(call.site.replays) for rank, call in each.calls.items()} | dict.fromkeys(each.others, 0)
        deepest = max(depths.values())
        if deepest > min(depths.values()):
            culprits = tuple(rank for rank in sorted(depths) if depths[rank] == deepest)
            yield replace(each, culprits=culprits, site=None)


def before_cleanup(evidence: Evidence) -> Iterator[Fault]:
    """An exception on some ranks, whose `finally` or handler then made a call that the others did not."""
    ranks = evidence.cell.ranks
    handling = [rank for rank, seen in ranks.items() if seen.stopped and seen.error]
    return _fault(evidence, handling if 2 * len(handling) <= len(ranks) else [])


def first_errors(evidence: Evidence) -> Iterator[Fault]:
    ranks = evidence.cell.ranks
    own = [rank for rank in _raised(evidence) if rank not in evidence.diverged and not lost_its_peer(ranks[rank])]
    failed = [*own, *(rank for fault in first_deaths(evidence) for rank in fault.culprits)] if own else []
    first = min(failed, key=lambda rank: seconds_to_failure(ranks[rank]), default=None)
    return _fault(evidence, own if first in own else [], OwnFailure)


def any_errors(evidence: Evidence) -> Iterator[Fault]:
    """Ranks that gave up on a peer which is merely late are left to `blocked`."""
    gave_up = (rank for rank in _raised(evidence) if lost_its_peer(evidence.cell.ranks[rank]))
    waiting = set(filter(evidence.graph.waits_for_a_peer, gave_up))
    return _fault(evidence, [rank for rank in _raised(evidence) if rank not in waiting])


def _raised(evidence: Evidence) -> list[int]:
    return [rank for rank, seen in evidence.cell.ranks.items() if seen.error and not seen.stopped]


def _errors(evidence: Evidence, ranks: Iterable[int]) -> dict[int, Error]:
    return {rank: error for rank in ranks if (error := evidence.cell.ranks[rank].error)}


def _kind(error: Error) -> tuple[str, str, Frame | None]:
    return f"raised {error.type}", "", innermost_of_user(error.frames)


def _fault(evidence: Evidence, ranks: list[int], kind: type[Fault] = Fault) -> Iterator[Fault]:
    if errors := _errors(evidence, ranks):
        cell = evidence.cell
        everywhere = len(alike(errors, _kind)) == 1 and len(ranks) == len(cell.ranks) and not cell.untraced
        site = innermost_of_user(errors[ranks[0]].frames)
        yield kind(
            culprits=() if everywhere else tuple(ranks), calls=held_up_by(evidence, ranks), others=ranks, site=site
        )


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    errors = _errors(evidence, fault.others)
    first, kinds = errors[fault.others[0]], alike(errors, _kind)
    headline = f"{first.type}: {_first_words(first)}".removesuffix(": ") if len(kinds) == 1 else "different errors"
    details = [f"On {label(ranks)}:\n{errors[ranks[0]].traceback.rstrip()}" for ranks in kinds[:4]]
    for ranks in kinds:
        if len(messages := alike({rank: errors[rank].message for rank in ranks})) > 1:
            details += [f"The message on {label(same)}: {_first_words(errors[same[0]])}" for same in messages[:4]]
    sides = [*(Side(tuple(ranks), *_kind(errors[ranks[0]])) for ranks in kinds), *sides_of(fault.calls)]
    if len(sides) == 1 and not fault.culprits and first.traceback:  # all ranks agree, and the traceback has the line
        sides = []
    advice = "The other ranks cannot go on without it. Fix this error first." if fault.calls else ""
    return Explanation(f"{label(errors)} raised {headline}", sides, details, advice)


def _first_words(error: Error) -> str:
    line = error.message.strip().partition("\n")[0]
    return line if len(line) <= 120 else f"{textwrap.wrap(line, 120)[0]} ..."


def explain_replay(evidence: Evidence, fault: Fault) -> Explanation:
    call = fault.calls[fault.culprits[0]]
    others = {rank: each for rank, each in fault.calls.items() if rank not in fault.culprits}
    return Explanation(
        f"{subject(fault.culprits, 'has', 'have')} an {call.site.replays[-1]}",
        [Side(fault.culprits, "replays it alone", frame=call.frame), *sides_of(others)],
        ["jax_debug_nans checks each rank's own shards, and runs the step again where it finds one. That needs the "
         "other ranks, so the replay stopped at its first collective, before it could name the operation."],
        "Look at the inputs of that rank. To find the operation, run the function on them in a single process.",
    )  # fmt: skip
