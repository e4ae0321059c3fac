"""Bound the folded output of all ranks together, and put one notice at each cut."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from allranks.cluster.output.colours import colourless
from allranks.cluster.output.folding import DISPLAYS_GAP, LINES_GAP, Folded, Item, Part, as_text
from allranks.diagnosis.grouping import variants
from allranks.english import counted, label

MOST_CHARACTERS = 40_000
MOST_RICH_DISPLAYS = 100
_MOST_COUNTS = 3  # in one notice


def shorten(
    folded: Iterable[Folded], left_out: Mapping[Item, Counter[int]], *, lost_ends: bool, whereabouts: Callable[[], str]
) -> list[Part]:
    """Cut the output down to what a notebook can show.

    Args:
        folded: The output of all ranks.
        left_out: For each kind of gap, how much each rank has lost there already. More is added to it.
        lost_ends: Whether some long lines were cut.
        whereabouts: Says where the whole text is, for the last notice.
    """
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
        notice = f"... Left out: {what}."
        if place == max(notices):
            notice += f" {whereabouts()}"
        parts[place] = f"{notice}\n"
    return parts


def _line_by_line(folded: Iterable[Folded]) -> Iterator[Folded]:
    """Split the values that are only text into lines. They fold as a whole, but are cut like prints."""
    for ranks, item in folded:
        if item.stream == "display" and not item.bundle:
            for line in item.text.split("\n"):
                yield Folded(ranks, Item("stdout", line))
        else:
            yield Folded(ranks, item)


def _fewer_displays(items: list[Folded], left_out: Counter[int]) -> list[Folded]:
    rich = [place for place, each in enumerate(items) if each.item.bundle]
    for place in rich[:-MOST_RICH_DISPLAYS]:
        left_out.update(items[place].ranks)
        items[place] = Folded([], DISPLAYS_GAP)
    return items


def _fewer_lines(items: list[Folded], left_out: Counter[int]) -> list[Folded]:
    """Cut lines out of the middle. The cut takes in the ranks' own gaps, so that there is only one."""
    sizes = [_size(each) for each in items]
    if sum(sizes) <= MOST_CHARACTERS:
        return items
    gaps = [place for place, each in enumerate(items) if each.item == LINES_GAP]
    start = min([_how_many_fit(sizes, MOST_CHARACTERS // 2), *gaps])
    room = MOST_CHARACTERS - sum(sizes[:start])
    end = max([len(items) - _how_many_fit(reversed(sizes), room), *gaps])
    staying = []
    for each in items[start:end]:
        if _is_line(each):
            left_out.update(each.ranks)
        else:
            staying.append(each)
    return [*items[:start], Folded([], LINES_GAP), *staying, *items[end:]]


def _is_line(folded: Folded) -> bool:
    return folded.item.stream in ("stdout", "stderr")


def _size(folded: Folded) -> int:
    if not _is_line(folded):
        return 0
    return len(colourless(as_text([folded])))


def _how_many_fit(sizes: Iterable[int], budget: int) -> int:
    count = 0
    for size in sizes:
        budget -= size
        if budget < 0:
            break
        count += 1
    return count


def _amounts(by_rank: Counter[int], noun: str) -> str:
    counts = {rank: count for rank, count in by_rank.items() if count > 0}
    groups = variants(counts)
    if len(groups) > _MOST_COUNTS:
        return f"{min(counts.values()):,} to {counted(max(counts.values()), noun)} of each of {label(counts)}"
    return ", ".join(f"{counted(count, noun)} of {label(ranks)}" for ranks, count in groups)
