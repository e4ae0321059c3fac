"""Compare the ranks' whole stacks: what they share, and each side from the frame at which they diverge.

Frames are compared by the name of their file, and not by its path, since hosts install a package in different places.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allranks.diagnosis.grouping import differ, variants
from allranks.english import label
from allranks.source.structure import position
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.stacks import Frames, outline_name, plain_function, telling_frames

Sources = Mapping[str, str]  # as in `Tables`
Place = tuple[tuple[str, str, int], ...]  # the file's name, function and first line of each statement on a stack

_MOST_WAYS = 4


class Way(NamedTuple):
    """Some ranks, and frames that they have in common, innermost first."""

    ranks: tuple[int, ...]
    frames: Frames


@dataclass(frozen=True)
class Callers:
    """How some ranks came to where they are."""

    shared: Way
    ways: tuple[Way, ...]  # each from the frame at which they diverge; none if all have one stack
    position: int | None = None  # of their collective, if that is not the one at which the finding shows

    def add_to(self, shown: Iterable[Frame]) -> bool:
        """Whether they say more than these frames do. One frame of a library that all ranks are in says nothing."""
        lines = set(map(str, shown))
        frames = _without_wrappers(self.shared.frames)
        for way in self.ways:
            frames += way.frames
        unshown = [frame for frame in frames if str(frame) not in lines]
        if not self.ways and len(unshown) == 1:
            return unshown[0].user
        return bool(unshown)

    @property
    def heading(self) -> str:
        if self.position:
            return f"Callers at collective {self.position}, outermost first:"
        return "Callers, outermost first:"

    def rows(self) -> list[list[str]]:
        """A table of ranks, place, function and code. Of a deep stack it has the frames next to the divergence."""
        rows = _rows(self.shared, head=1, tail=5)
        for way in self.ways[:_MOST_WAYS]:
            rows += _rows(way, head=4, tail=1) or [[label(way.ranks), "", "(no further frames)", ""]]
        return rows


def compare_stacks(stacks: Mapping[int, Sequence[Frame]], sources: Sources) -> Callers:
    """Compare the stacks of one or more ranks, each innermost first. Plumbing, such as JAX's dispatch, is left out."""
    ways, places = {}, {}
    for ranks, frames in variants(stacks, tuple):
        telling = telling_frames(frames)
        place = place_of_frames(telling, sources)
        for rank in ranks:
            ways[rank], places[rank] = telling, place
    sides = variants(places)
    depth = shared_depth([place for _, place in sides])

    first = ways[sides[0].ranks[0]]
    shared = Way(tuple(sorted(stacks)), first[len(first) - depth :])
    if len(sides) == 1:
        return Callers(shared, ())
    return Callers(shared, tuple(Way(ranks, ways[ranks[0]][: len(place) - depth]) for ranks, place in sides))


def shared_depth(places: Sequence[Place]) -> int:
    """How many of their outermost frames all of these stacks have in common."""
    for depth, steps in enumerate(zip(*map(reversed, places))):
        if differ(steps):
            return depth
    return min(map(len, places))


def place_of_frames(frames: Sequence[Frame], sources: Sources) -> Place:
    """A stack in a form that depends neither on paths nor on how its statements are spread over lines."""
    steps = []
    for frame in frames:
        line = position(source_of(frame, sources), frame.line).line
        steps.append((frame.file_name, plain_function(frame), line))
    return tuple(steps)


def source_of(frame: Frame, sources: Sources) -> str:
    """The text of a frame's file or, for a library, the outline of its function. Empty if there is neither."""
    return sources.get(frame.file) or sources.get(outline_name(frame), "")


def first_copies(sources: Sources) -> dict[str, str]:
    """For each file, one path that stands for all its copies, as hosts have them in different places."""
    firsts: dict[tuple[str, str], str] = {}
    paths = {}
    for file in sorted(sources):
        name_and_text = file.rpartition("/")[2], sources[file]
        paths[file] = firsts.setdefault(name_and_text, file)
    return paths


def _rows(way: Way, head: int, tail: int) -> list[list[str]]:
    """Rows for the first and last frames of a way, and for the innermost of the user's."""
    frames = _without_wrappers(way.frames)[::-1]
    call_line = innermost_of_user(way.frames)
    rows: list[list[str]] = []
    hidden: list[Frame] = []
    for index, frame in enumerate(frames):
        if head <= index < len(frames) - tail and frame is not call_line:
            hidden.append(frame)
            continue
        if len(hidden) > 1:
            rows.append(["", "", f"({len(hidden)} more)", ""])
        else:
            rows += map(_row, hidden)
        hidden.clear()
        rows.append(_row(frame))
    if rows:
        rows[0][0] = label(way.ranks)
    return rows


def _row(frame: Frame) -> list[str]:
    return ["", str(frame), frame.function.replace("<locals>.", ""), frame.code.strip()]


def _without_wrappers(frames: Frames) -> list[Frame]:
    """Leave out the libraries' decorators and comprehensions, but for the outermost frame."""
    kept = []
    for index, frame in enumerate(frames):
        if frame.user or "<" not in frame.function or index == len(frames) - 1:
            kept.append(frame)
    return kept
