"""Where the ranks were stopped, and which statements only some of them have run since their last collective."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from allranks.english import label, subject
from allranks.ranges import alike
from allranks.source import progress
from allranks.source.effects import has_jump
from allranks.source.structure import LOOPS, Position, parse
from allranks.trace import records
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame

Stack = tuple[Frame, ...]  # the user's frames, outermost first


@dataclass
class _Side:
    """Ranks that were stopped on one line."""

    ranks: list[int]
    position: Position | None  # None if they have left the function
    run: set[ast.stmt] = field(default_factory=set)
    loop: ast.stmt | None = None

    def arms(self) -> list[list[ast.stmt]]:
        if self.position is None:
            return []
        return list(progress.arms_around(self.position))


class Stops:
    """Compares the places where the ranks' cell was stopped. The stack of a rank that has ended is empty.

    All statements here are those of the cell's top level.
    """

    def __init__(self, cell: Cell, stacks: Mapping[int, Stack]) -> None:
        self.tree = parse(cell.tables.sources.get(cell.name, ""))
        self.begun: set[ast.stmt] = set()  # ranks stand at these
        self.loops: set[ast.stmt] = set()  # and inside these
        for stack in stacks.values():
            if stack:
                top = _locate(cell, stack[0])
                self.begun.update(top.statements[-1:])
                self.loops.update(top.around(*LOOPS))
        # Some ranks may have run these more often than others. Ranks at one statement may be in different passes.
        self.uneven = _passes(self.loops)
        self.description = ""  # of how the places differ; empty if all ranks stand on the same lines
        self._compare(cell, stacks)
        self.are_level = not (self.description or _may_skip_passes(cell, next(iter(stacks.values()))))

    def _compare(self, cell: Cell, stacks: Mapping[int, Stack]) -> None:
        """Go down the stacks together, to the first depth at which they differ."""
        for depth in range(max(map(len, stacks.values()))):
            frames = {rank: stack[depth] for rank, stack in stacks.items() if len(stack) > depth}
            functions = {_function_of(frame) for frame in frames.values()}
            if len(functions) > 1:
                self.description = "they were stopped in different functions"
                return
            sides = _sides(cell, stacks.keys(), frames)
            if len(sides) > 1:
                frame = next(iter(frames.values()))
                uneven = _uneven(cell, frame, sides)
                self.description = _describe(frame, sides)
                if depth == 0:
                    self.uneven = uneven
                return


def _function_of(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function


def _locate(cell: Cell, frame: Frame) -> Position:
    """Make a new position. Statements are compared by identity here, and a cached one may be of an earlier parse."""
    return Position(cell.tables.sources.get(frame.file, ""), frame.line)


def _sides(cell: Cell, ranks: Iterable[int], frames: Mapping[int, Frame]) -> list[_Side]:
    """Group the ranks by their statement in one function. Those without a frame have left it."""
    positions = {rank: _locate(cell, frame) for rank, frame in frames.items()}
    lines: dict[int, int | None] = dict.fromkeys(ranks)
    for rank, position in positions.items():
        lines[rank] = position.line
    return [_Side(same, positions.get(same[0])) for same in alike(lines)]


def _may_skip_passes(cell: Cell, stack: Stack) -> bool:
    """Whether the call at the end of a stack is in a loop that need not reach it in every pass."""
    is_in_loop = False
    for frame in stack:
        for statement in _locate(cell, frame).statements[:-1]:
            is_in_loop |= isinstance(statement, LOOPS)
            if not is_in_loop:
                continue
            if isinstance(statement, ast.If | ast.Match) or has_jump(statement):
                return True
    return False


def _passes(loops: Iterable[ast.stmt]) -> set[ast.stmt]:
    """These loops, and all statements in them."""
    statements = set()
    for loop in loops:
        statements.add(loop)
        statements.update(progress.statements(loop))
    return statements


def _uneven(cell: Cell, frame: Frame, sides: Sequence[_Side]) -> set[ast.stmt]:
    """The statements of a function that not all sides have run equally often. This fills in what each side ran."""
    scope = _locate(cell, frame).scope
    start = _last_common_line(cell, frame)
    for side in sides:
        side.run, side.loop = progress.passage(scope, start, side.position)
        side.run -= set(_arms_of_others(side, sides))
    runs = [side.run for side in sides]
    run_by_some = set.union(*runs) - set.intersection(*runs)
    return run_by_some | _uncounted_passes(start, sides)


def _last_common_line(cell: Cell, within: Frame) -> Position | None:
    """The line of a function at which all ranks made their last collective, if there is one."""
    found = {_line_of_last_collective(cell, rank, within) for rank in cell.ranks}
    if len(found) != 1:
        return None
    frame = found.pop()
    if frame is None:
        return None
    return _locate(cell, frame)


def _line_of_last_collective(cell: Cell, rank: int, within: Frame) -> Frame | None:
    events = cell.ranks[rank].events
    made = events[(events["kind"] == records.Kind.COLLECTIVE) & (events["state"] == records.State.DONE)]
    if not len(made):
        return None
    for frame in cell.call(rank, made[-1]).site.frames:
        if _function_of(frame) == _function_of(within):
            return frame
    return None


def _arms_of_others(side: _Side, sides: Sequence[_Side]) -> Iterator[ast.stmt]:
    """Yield the statements of the arms in which only other sides were stopped.

    Had this side entered such an arm, it would have been stopped there too.
    """
    own = [arm[0] for arm in side.arms()]
    for other in sides:
        for arm in other.arms():
            if arm[0] not in own:
                yield from progress.statements(ast.Module(arm, []))


def _uncounted_passes(start: Position | None, sides: Sequence[_Side]) -> set[ast.stmt]:
    """The statements of loops that do not communicate in every pass, and so may have run any number of times."""
    loops: set[ast.stmt] = set()
    for side in sides:
        if side.position:
            loops.update(node for node in side.position.statements if isinstance(node, LOOPS))
    if start and not any(progress.arms_around(start)):
        loops.difference_update(start.statements)
    return _passes(loops)


def _describe(frame: Frame, sides: Sequence[_Side]) -> str:
    ahead: list[int] = []
    loops = []
    for side in sides:
        if side.loop:
            ahead += side.ranks
            loops.append(side.loop)
    if 0 < len(loops) < len(sides):
        loop = Frame(frame.file, loops[0].lineno)
        return f"{subject(ahead, 'is', 'are')} ahead, in a further pass of the loop at {loop}"

    lines = []
    for side in sides:
        if side.position is None:
            where = "the cell" if frame.function == "<module>" else frame.function
            return f"{subject(side.ranks, 'is', 'are')} ahead, at the end of {where}"
        lines.append(f"{label(side.ranks)} at {Frame(frame.file, side.position.line)}")
    return "they were stopped on different lines: " + ", ".join(lines)
