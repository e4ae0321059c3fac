"""Take apart what several processes wrote at the same time, as they do when all fail alike or all get a signal."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from allranks.trace.entries.base import Frame
from allranks.trace.logged import LoggedLine

# MPICH and Open MPI label each write, and an unbuffered Python needs several writes for one line of a stack.
_LABEL = r"\[[0-9]{1,6}\] (?![-+*/=<>] )|\[[^\[\],]*,[0-9]{1,6}\]<stderr>: ?"
_LABELS = re.compile(f"({_LABEL})")
_TORN = re.compile(rf"^(?:{_LABEL}).*(?:\[[0-9]{{1,6}}\] $|,[0-9]{{1,6}}\]<stderr>:)", re.MULTILINE)
# These begin with fixed characters, and so are much faster to search for.
_SIGNS_OF_TEARING = (re.compile(r"\[(?<=.\[)[0-9]+\] $", re.MULTILINE), re.compile(r"<stderr>:.*<stderr>:"))


def with_whole_lines(text: str) -> str:
    """Join the labelled parts of each rank's lines. A line keeps the number of the one in which it ends."""
    if "[" not in text or not _is_torn(text):
        return text
    begun: dict[str, str] = defaultdict(str)  # by label
    lines = []
    for line in text.split("\n"):
        before, *parts = _LABELS.split(line)
        if before or not parts:
            lines.append(line)
            continue
        for label, part in zip(parts[::2], parts[1::2]):
            begun[label] += part
        last_label = parts[-2]
        lines.append(last_label + begun.pop(last_label))
    return "\n".join(lines)


def _is_torn(text: str) -> bool:
    if "most recent call" not in text:
        return False
    return any(sign.search(text) for sign in _SIGNS_OF_TEARING) and bool(_TORN.search(text))


class LoggedFrame(NamedTuple):
    frame: Frame
    line: LoggedLine


# How well a frame follows another in a stack, or begins one: 0 if nothing speaks for it, and less if it cannot.
Fit = Callable[[Frame | None, Frame], int]


@dataclass
class Strand:
    """The frames of one process."""

    frames: list[LoggedFrame]
    last: int  # the index of the last among all that were untangled


@dataclass(eq=False)
class _Node:
    """A frame in the tree of all stacks so far. The root has none."""

    path: tuple[LoggedFrame, ...] = ()
    children: dict[Frame, _Node] = field(default_factory=dict)


def untangle(written: Sequence[LoggedFrame | None], fit: Fit) -> list[Strand]:
    """Deal frames out to the stacks that they belong to, in the order in which those end. None begins a stack.

    Mostly all are alike. Only if they are not is a stack allowed to branch off from another, since a function that
    calls itself looks the same.
    """
    if written.count(None) == 1:
        return [Strand([each for each in written if each], len(written) - 1)]
    tips = _deal(written, fit, may_branch=False)
    if len(tips) > 1:
        tips = _deal(written, fit, may_branch=True)
    strands = []
    for node, ends in tips.items():
        strands += [Strand(list(node.path), end) for end in ends]
    return sorted(strands, key=lambda strand: strand.last)


def _deal(written: Sequence[LoggedFrame | None], fit: Fit, *, may_branch: bool) -> dict[_Node, list[int]]:
    """Return the nodes at which stacks end, each with the index of the last frame of every such stack."""
    root = _Node()
    counts = Counter(logged.frame for logged in written if logged)
    tips: dict[_Node, list[int]] = {}  # the one that grew last comes last
    for index, logged in enumerate(written):
        node = root
        if logged is not None:
            tip = max(reversed(tips), key=lambda tip: _claim(tip, logged.frame, fit, counts, may_branch))
            tips[tip].pop(0)
            if not tips[tip]:
                del tips[tip]
            if logged.frame not in tip.children:
                tip.children[logged.frame] = _Node((*tip.path, logged))
            node = tip.children[logged.frame]
        tips[node] = [*tips.pop(node, []), index]
    return tips


def _claim(tip: _Node, frame: Frame, fit: Fit, counts: Counter[Frame], may_branch: bool) -> tuple[int, ...]:
    """Return how strongly a stack that has come to `tip` claims a frame. The reasons are in order of weight."""
    last = tip.path[-1].frame if tip.path else None
    score = fit(last, frame)
    follows_another = frame in tip.children
    branches = (frame.file, frame.function) in [(other.file, other.function) for other in tip.children]
    if last is None and score > 0:
        branches = True
    leads = not tip.children
    is_written_as_often = last is not None and counts[last] == counts[frame]
    return follows_another, score >= 0, may_branch and branches, leads, is_written_as_often, score


def doubtful(strands: Sequence[Strand]) -> list[bool]:
    """Say of each stack whether it may hold another's frames. It does not if a second one took the same way."""
    if len(strands) == 1:
        return [False]
    ways = [tuple(each.frame for each in strand.frames if each.frame.user) for strand in strands]
    counts = Counter(ways)
    return [counts[way] == 1 for way in ways]
