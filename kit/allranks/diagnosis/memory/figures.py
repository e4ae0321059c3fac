"""Put into words how much memory ranks use, beside their peers and their limit."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from allranks.diagnosis.faults import sentence
from allranks.diagnosis.grouping import only, without
from allranks.diagnosis.memory.limits import Limits, SharedLimit
from allranks.english import label, size_text
from allranks.trace.cell import Cell
from allranks.trace.entries.memory import NEARLY_FULL, LimitOf

_FAR_BELOW = 0.75  # of a limit
_MARGIN = 0.03  # around it; Slurm may not enforce one that is exceeded by more
_ALIKE = 1.02


class LastFigures(NamedTuple):
    text: str = ""  # empty if the trace has none
    is_at_limit: bool = False
    is_near_limit: bool = False  # or at it, or beyond
    is_far_below: bool = False


def last_figures(cell: Cell, ranks: Collection[int], *, on_device: bool = False) -> LastFigures:
    """Say what these ranks and their peers last used, and how full the fullest of their limits was."""
    limits = Limits(cell, on_device=on_device)
    used = {rank: sample.used for rank, sample in limits.latest.items()}
    own = only(used, ranks)
    if not own:
        return LastFigures()
    memory = "device memory" if on_device else "memory"
    text = f"Last use of {memory}: {use_text(own)}"
    if peers := without(used, own):
        text += f"; {use_text(peers)}"
    candidates = []
    for rank in own:
        candidates += limits.of(rank)
    limit = max(candidates, key=_fullness, default=None)
    if limit is None:
        return LastFigures(f"{text}.")
    text += ". " + sentence(f"{holder_text(limit)} had {size_text(limit.used)} in use, of {size_text(limit.size)}")
    may_be_fuller = bool(cell.untraced) and any(each.of == LimitOf.JOB for each in candidates)  # it is a sum of ranks
    fullness = _fullness(limit)
    return LastFigures(
        text,
        is_at_limit=abs(fullness - 1) <= _MARGIN,
        is_near_limit=fullness >= NEARLY_FULL,
        is_far_below=fullness < _FAR_BELOW and not may_be_fuller,
    )


def _fullness(limit: SharedLimit) -> float:
    return limit.used / max(1, limit.size)


def use_text(used: Mapping[int, int]) -> str:
    """Such as `230.0 MB on rank 0`, or `210.0 MB to 1.2 GB on ranks 1-7`."""
    least, most = min(used.values()), max(used.values())
    if most <= _ALIKE * least:
        return f"{size_text(most)} on {label(used)}"
    return f"{size_text(least)} to {size_text(most)} on {label(used)}"


def holder_text(limit: SharedLimit) -> str:
    """Such as `the control group of ranks 0-1`."""
    if limit.of == LimitOf.JOB:
        return f"Slurm's allocation for {label(limit.ranks)}"
    if limit.of == LimitOf.GROUP:
        return f"the control group of {label(limit.ranks)}"
    return f"the {limit.of} of {label(limit.ranks)}"
