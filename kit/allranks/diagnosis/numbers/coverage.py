"""Notice that two runs of a script agree only because they do not compare one device with many, or not for long."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from allranks.diagnosis.numbers.outcome import Ruling
from allranks.diagnosis.numbers.pairs import CallPair, Pairing, a_few_of
from allranks.diagnosis.numbers.runs import Run, SketchedCall
from allranks.english import counted
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame, at_line
from allranks.trace.records import Kind


def shortfall(first: Run, second: Run, pairing: Pairing) -> Ruling | None:
    """Why the agreement of the paired launches says less than it seems to."""
    found = _on_many_at_first(first) or _early_end(first, second, pairing.pairs) or _unsharded(second, pairing.pairs)
    if found is None and pairing.uneven:
        return Ruling(loose_end=str(pairing.uneven[0]))
    return found


def _shortfall(loose_end: str, advice: str) -> Ruling:
    return Ruling(loose_end=loose_end, notes=[advice])


def _on_many_at_first(first: Run) -> Ruling | None:
    if first.devices > 1:
        return _shortfall(
            f"the first run used {first.devices:,} devices and not one, so that was not compared",
            "Let the script take its devices from jax.devices(), without choosing their number or kind itself.",
        )
    return None


def _unsharded(second: Run, pairs: Sequence[CallPair]) -> Ruling | None:
    if not second.calls or _uses_mpi(second) or any(pair.second.function.devices > 1 for pair in pairs):
        return None
    if second.devices > 1:
        return _shortfall(
            "no launch on more than one device has a like in the first run, so no sharding was compared",
            "Have the script launch the same functions on one device as on many.",
        )
    return _shortfall(
        "no launch used more than one device, so no sharding was compared",
        "The script must shard its arrays over jax.devices(), of which -n and --devices give the number.",
    )


def _uses_mpi(run: Run) -> bool:
    """Its ranks then communicate though no launch spans them."""
    if any(call.function.is_global for call in run.calls):
        return False
    kinds = (Kind.COLLECTIVE, Kind.SEND, Kind.RECEIVE)
    return any(np.isin(seen.events["kind"], kinds).any() for seen in run.cell.ranks.values())


def _early_end(first: Run, second: Run, pairs: Sequence[CallPair]) -> Ruling | None:
    compared = {call for pair in pairs for call in (pair.first, pair.second)}
    for which, run, other in (("first", first, second), ("second", second, first)):
        rest = _launches_after(other, compared)
        if not rest or _launches_after(run, compared):
            continue
        exit_at = _exit_at(run.cell)
        if exit_at == _exit_at(other.cell):
            exit_at = None
        if exit_at or len(rest) > a_few_of(len(pairs)):
            further = f"{len(rest):,} further launch{'es' * (len(rest) > 1)}"
            return _shortfall(
                f"the {which} run ends early{at_line(exit_at)}, so the other's {further} could not be compared",
                f"The runs agree in the {counted(len(pairs), 'call')} that both make. Have them do the same work.",
            )
    return None


def _launches_after(run: Run, compared: set[SketchedCall]) -> list[SketchedCall]:
    """Those of the user's functions, after the last of them that was compared."""
    rest: list[SketchedCall] = []
    for call in run.calls:
        if call.function.is_of_jax or call.function.is_mpi:
            continue
        if call in compared:
            rest.clear()
        else:
            rest.append(call)
    return rest


def _exit_at(cell: Cell) -> Frame | None:
    for seen in cell.ranks.values():
        if seen.returned and seen.returned.exit_at:
            return seen.returned.exit_at
    return None


def own_launches(cell: Cell) -> int:
    """How much work a run has done. JAX's own functions count only if there are no others: they also move shards."""
    calls = Run(cell).calls
    return sum(not call.function.is_of_jax for call in calls) or len(calls)
