"""Where the ranks were stopped, and which statements only some of them have run since their last collective."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from allranks.english import label, subject
from allranks.ranges import alike
from allranks.source import progress
from allranks.source.effects import has_jump
from allranks.source.structure import LOOPS, Position, parse
from allranks.trace import records
from allranks.trace.cell import Cell
from allranks.trace.entries import Frame

Stack = tuple[Frame, ...]  # the user's frames, outermost first


@dataclass
class _Side:
    """Ranks that were stopped on one line."""

    ranks: list[int]
    position: Position | None  # None if they have left the function
    run: set[ast.stmt] = field(default_factory=set)
    loop: ast.stmt | None = None


class Stops:
    """`stacks` say where each rank's cell was stopped; that of a rank which has ended is empty.

    All statements here are those of the cell's top level.
    """

    def __init__(self, cell: Cell, stacks: Mapping[int, Stack]) -> None:
        self.cell = parse(cell.tables.sources.get(cell.name, ""))
        tops = [_locate(cell, stack[0]) for stack in stacks.values() if stack]
        self.begun = {top.statements[-1] for top in tops if top.statements}  # ranks stand at these
        self.loops = {loop for top in tops for loop in top.around(*LOOPS)}  # and inside these
        # Some ranks may have run these more often than others. Ranks at one statement may be in different passes.
        self.uneven = _passes(self.loops)
        self.parting = ""  # in words; empty if all stand on the same lines
        for depth in range(max(map(len, stacks.values()))):
            frames = {rank: stack[depth] for rank, stack in stacks.items() if len(stack) > depth}
            if len({(frame.file, frame.function) for frame in frames.values()}) > 1:
                self.parting = "they were stopped in different functions"
                break
            positions = {rank: _locate(cell, frames[rank]) if rank in frames else None for rank in stacks}
            sides = [_Side(same, positions[same[0]]) for same in alike(positions, lambda at: at and at.line)]
            if len(sides) > 1:
                frame = next(iter(frames.values()))
                uneven = _uneven(cell, frame, sides)
                self.parting = _describe(frame, sides)
                if depth == 0:
                    self.uneven = uneven
                break
        self.are_level = not (self.parting or _may_skip_passes(cell, next(iter(stacks.values()))))


def _locate(cell: Cell, frame: Frame) -> Position:
    """Statements are compared by identity here, and a cached position may be that of an earlier parse."""
    return Position(cell.tables.sources.get(frame.file, ""), frame.line)


def _may_skip_passes(cell: Cell, stack: Stack) -> bool:
    """Whether the call at the end of a stack is in a loop that need not reach it in every pass."""
    around = [statement for frame in stack for statement in _locate(cell, frame).statements[:-1]]
    in_loops = list(itertools.dropwhile(lambda statement: not isinstance(statement, LOOPS), around))
    return any(isinstance(statement, ast.If | ast.Match) or has_jump(statement) for statement in in_loops)


def _passes(loops: Iterable[ast.stmt]) -> set[ast.stmt]:
    return {statement for loop in loops for statement in (loop, *progress.statements(loop))}


def _uneven(cell: Cell, frame: Frame, sides: Sequence[_Side]) -> set[ast.stmt]:
    scope, start = _locate(cell, frame).scope, _last_common_line(cell, frame)
    for side in sides:
        side.run, side.loop = progress.way(scope, start, side.position)
        side.run -= set(_arms_of_others(side, sides))
    runs = [side.run for side in sides]
    return set.union(*runs) - set.intersection(*runs) | _uncounted_passes(start, sides)


def _last_common_line(cell: Cell, within: Frame) -> Position | None:
    """The line of a function at which all ranks made their last collective, if there is one."""
    found = set()
    for rank, seen in cell.ranks.items():
        events = seen.events
        made = events[(events["kind"] == records.Kind.COLLECTIVE) & (events["state"] == records.State.DONE)]
        frames = cell.call(rank, made[-1]).site.frames if len(made) else ()
        found.add(next((f for f in frames if (f.file, f.function) == (within.file, within.function)), None))
    frame = found.pop() if len(found) == 1 else None
    return _locate(cell, frame) if frame else None


def _arms_of_others(side: _Side, sides: Sequence[_Side]) -> Iterator[ast.stmt]:
    """Had this side entered the arm in which another was stopped, it would have been stopped there too."""
    own = [arm[0] for arm in progress.arms_around(side.position)] if side.position else []
    for other in sides:
        for arm in progress.arms_around(other.position) if other.position else ():
            if arm[0] not in own:
                yield from progress.statements(ast.Module(arm, []))


def _uncounted_passes(start: Position | None, sides: Sequence[_Side]) -> set[ast.stmt]:
    """A loop that does not communicate in every pass may have gone round any number of times."""
    around = [node for side in sides if side.position for node in side.position.statements]
    loops = [node for node in around if isinstance(node, LOOPS)]
    if start and not any(progress.arms_around(start)):
        loops = [loop for loop in loops if loop not in start.statements]
    return _passes(loops)


def _describe(frame: Frame, sides: Sequence[_Side]) -> str:
    ahead = [side for side in sides if side.loop]
    ended = [side for side in sides if side.position is None]
    if ahead and len(ahead) < len(sides) and ahead[0].loop:
        who = subject((rank for side in ahead for rank in side.ranks), "is", "are")
        return f"{who} ahead, in a further pass of the loop at {Frame(frame.file, ahead[0].loop.lineno)}"
    if ended:
        where = "the cell" if frame.function == "<module>" else frame.function
        return f"{subject(ended[0].ranks, 'is', 'are')} ahead, at the end of {where}"
    lines = (f"{label(side.ranks)} at {Frame(frame.file, side.position.line)}" for side in sides if side.position)
    return "they were stopped on different lines: " + ", ".join(lines)
