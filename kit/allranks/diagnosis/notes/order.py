"""Notes on collectives whose order differs between ranks in a way that may be meant, or was not checked."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.divergence import races, swaps
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import MOST_NOTES, sides_of
from allranks.trace.entries.base import at_line


def other_orders(evidence: Evidence) -> Iterator[str]:
    for alignment in evidence.alignments.values():
        swap = swaps.silent_swap(alignment)
        if swap is None:
            continue
        sides = sides_of(swap.calls)
        names = " and ".join(side.name or str(side.frame) for side in sides[:2])
        if len(sides) == 1:
            names = "two ways to that line"
        yield (
            f"At collective {swap.position} ({sides[0].frame}), {names} meet, and the ranks use them in different "
            "orders. That is right for shuffled data or for taking turns, and wrong for the layers of a model."
        )


def racing_threads(evidence: Evidence) -> Iterator[str]:
    for swap in races.swaps_between_threads(evidence.cell):
        yield (
            f"Threads launch collectives in another order on each rank ({sides_of(swap.calls)[0].frame}). That runs "
            "here, but hangs or mixes results on GPUs and before jax 0.12. Issue all collectives from one thread."
        )


def unchecked_threads(evidence: Evidence) -> Iterator[str]:
    for call in races.equal_from_several_threads(evidence.cell)[:MOST_NOTES]:
        yield (
            f"Several threads issue the same {call.describe()}{at_line(call.frame)}, so their order was not checked. "
            "If they run at once, as in a pool, each rank may reach it with other data, and the results mix without "
            "an error. Issue all collectives from one thread."
        )
