"""Bound the folded output of all ranks together, and put one notice at each cut."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from allranks.cluster.output.colours import colourless
from allranks.cluster.output.folding import DISPLAYS_GAP, LINES_GAP, Folded, Item, Part, as_text
from allranks.english import label
from allranks.views.text import counted

MOST_CHARACTERS = 40_000
MOST_RICH_DISPLAYS = 100
_MOST_COUNTS = 3  # in one notice


def shorten(
    folded: Iterable[Folded], left_out: Mapping[Item, Counter[int]], *, lost_ends: bool, whereabouts: Callable[[], str]
) -> list[Part]:
    """`left_out` has, for each kind of gap, how much each rank has lost there already. More is added to it."""
    items = _fewer_displays(list(_line_by_line(folded)), left_out[DISPLAYS_GAP])
    items = _fewer_lines(items, left_out[LINES_GAP])
    parts: list[Part] = []
    notices: dict[int, str] = {}  # by place
    due = {LINES_GAP, DISPLAYS_GAP}
    for each in items:
        if each.item in due:
            due.remove(each.item)
            notices[len(parts)] = _amounts(left_out[each.item], each.item.text)
            parts.append("")
        elif each.item.stream != "gap":
            parts.append(each)
    if lost_ends and notices:
        notices[max(notices)] += ", and the ends of long lines"
    elif lost_ends:
        notices[len(parts)] = "the ends of long lines"
        parts.append("")
    for place, what in notices.items():
        parts[place] = f"... Left out: {what}.{' ' + whereabouts() if place == max(notices) else ''}\n"
    return parts


def _line_by_line(folded: Iterable[Folded]) -> Iterator[Folded]:
    """A value that is only text folds as a whole, but is cut like prints."""
    for ranks, item in folded:
        if item.stream == "display" and not item.bundle:
            yield from (Folded(ranks, Item("stdout", line)) for line in item.text.split("\n"))
        else:
            yield Folded(ranks, item)


def _fewer_displays(items: list[Folded], left_out: Counter[int]) -> list[Folded]:
    rich = [place for place, each in enumerate(items) if each.item.bundle]
    for place in rich[:-MOST_RICH_DISPLAYS]:
        left_out.update(items[place].ranks)
        items[place] = Folded([], DISPLAYS_GAP)
    return items


def _fewer_lines(items: list[Folded], left_out: Counter[int]) -> list[Folded]:
    """The cut takes in the ranks' own gaps, so that there is only one. Displays inside it stay."""
    sizes = [len(colourless(as_text([each]))) if _is_line(each) else 0 for each in items]
    if sum(sizes) <= MOST_CHARACTERS:
        return items
    gaps = [place for place, each in enumerate(items) if each.item == LINES_GAP]
    start = min([_how_many_fit(sizes, MOST_CHARACTERS // 2), *gaps])
    end = max([len(items) - _how_many_fit(reversed(sizes), MOST_CHARACTERS - sum(sizes[:start])), *gaps])
    left_out.update(rank for each in items[start:end] if _is_line(each) for rank in each.ranks)
    staying = (each for each in items[start:end] if not _is_line(each))
    return [*items[:start], Folded([], LINES_GAP), *staying, *items[end:]]


def _is_line(folded: Folded) -> bool:
    return folded.item.stream in ("stdout", "stderr")


def _how_many_fit(sizes: Iterable[int], budget: int) -> int:
    return sum(1 for _ in itertools.takewhile(lambda total: total <= budget, itertools.accumulate(sizes)))


def _amounts(by_rank: Counter[int], noun: str) -> str:
    groups: dict[int, list[int]] = {}
    for rank, count in sorted((+by_rank).items()):
        groups.setdefault(count, []).append(rank)
    if len(groups) > _MOST_COUNTS:
        return f"{min(groups):,} to {counted(max(groups), noun)} of each of {label(sorted(+by_rank))}"
    return ", ".join(f"{counted(count, noun)} of {label(ranks)}" for count, ranks in groups.items())
