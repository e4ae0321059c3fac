"""Put leaks into words, for a verdict and for the log of a recorded job."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from allranks.diagnosis.faults import MOST_NOTES, sentence
from allranks.diagnosis.grouping import without
from allranks.diagnosis.hosts import hosts_of, label_with_hosts
from allranks.diagnosis.memory.figures import holder_text, use_text
from allranks.diagnosis.memory.leaks import Leak
from allranks.diagnosis.memory.limits import Limits
from allranks.english import joined, label, size_text
from allranks.trace.cell import Cell

_ALIKE = 2.0  # rates that differ by less are told together
_UNITS_OF_RATE = {"a second": 1, "a minute": 60, "an hour": 3600}
_UNITS_OF_TIME = {"days": 86_400, "h": 3600, "min": 60}

# A process grows where it takes new pages. The allocator may pass them on to a later line, whose result then stays.
_AT_LINE = "Look for what keeps the results of this line, or of one near it: a list, a cache, or a slice of an array."
_MAY_BE_HARMLESS = "A buffer that is still filling looks the same, and is harmless if it stops below the limit."
_IN_CHILDREN = "It grows in child processes, such as a loader's workers."
_NO_LINE = "Its line could not be told. Look for a list or a cache that each step adds to"


def alike_leaks(fastest_first: Sequence[Leak]) -> list[list[Leak]]:
    """Group the leaks that have the same place and about the same rate. Each of the first few groups gets a note."""
    groups: list[list[Leak]] = []
    for leak in fastest_first:
        for group in groups:
            if _are_alike(group[0], leak):
                group.append(leak)
                break
        else:
            groups.append([leak])
    return groups[:MOST_NOTES]


def _are_alike(faster: Leak, slower: Leak) -> bool:
    if (faster.on_device, faster.is_in_children) != (slower.on_device, slower.is_in_children):
        return False
    if faster.site and slower.site and str(faster.site) != str(slower.site):
        return False
    return faster.growth.per_second <= _ALIKE * slower.growth.per_second


def leak_note(cell: Cell, alike: Sequence[Leak]) -> str:
    """Say who grows by how much, then when that must end, and where it is."""
    first = alike[0]
    used = {leak.rank: leak.used for leak in alike}
    if len(alike) == 1:
        who = label_with_hosts(used, hosts_of(cell, cell.ranks))
    else:
        who = f"each of {label(used)}"
    memory = "device memory" if first.on_device else "memory"
    uses = use_text(used)
    if peers := without(Limits(cell, on_device=first.on_device).latest, used):
        uses += f"; {use_text({rank: sample.used for rank, sample in peers.items()})}"
    lines = [f"The {memory} of {who} grows steadily, by {_rate(alike)}.", f"In use: {uses}. {_outlook(alike)}".strip()]
    lines += _place(alike)
    if not any(leak.growth.is_running_out for leak in alike):
        lines.append(_MAY_BE_HARMLESS)
    return "\n  ".join(lines)


def _rate(alike: Sequence[Leak]) -> str:
    per_second = statistics.median(leak.growth.per_second for leak in alike)
    for unit, seconds in _UNITS_OF_RATE.items():
        in_time = f"{size_text(round(per_second * seconds))} {unit}"
        if per_second * seconds >= 1e6:
            break
    in_steps = ""
    if steps := alike[0].step_rate:
        noun = "launch" if steps.step.is_launch else "call"
        per_step = round(alike[0].growth.per_second / steps.per_second)
        in_steps = f"{size_text(per_step)} a {noun} of {steps.step.function}"
    return joined(", or ", [in_steps, in_time])


def _outlook(alike: Sequence[Leak]) -> str:
    soonest = min(alike, key=lambda leak: leak.seconds_left)
    if soonest.limit is None:
        return ""
    holder, size = holder_text(soonest.limit), size_text(soonest.limit.size)
    if soonest.seconds_left < 1:
        return sentence(f"{holder} is at its limit of {size}")
    return f"At this rate, {holder} reaches its limit of {size} in {time_left_text(soonest.seconds_left)}."


def time_left_text(seconds: float) -> str:
    for unit, length in _UNITS_OF_TIME.items():
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"


def _place(alike: Sequence[Leak]) -> list[str]:
    if alike[0].is_in_children:
        return [_IN_CHILDREN]
    for leak in alike:
        if leak.site:
            return [f"It grows at {leak.site.with_code()}", _AT_LINE]
    if alike[0].on_device:
        return [f"{_NO_LINE}; jax.live_arrays() has all arrays."]
    return [f"{_NO_LINE}; memray shows what allocates."]
