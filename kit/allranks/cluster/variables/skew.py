"""After a verdict: which ranks have gone further than others, and what that did to their variables.

Ranks are stopped at different lines. The source says what only some of them have run since their last collective, and
the ranks say which of the variables in there now differ.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from allranks.cluster.control.ranks import Ranks
from allranks.diagnosis.alignment import locate
from allranks.protocol.variables import GetStates, State
from allranks.source import progress
from allranks.source.names import NOT_THE_USERS
from allranks.source.structure import LOOPS, Position, parse
from allranks.trace import records
from allranks.trace.cell import Cell
from allranks.trace.entries import Frame
from allranks.trace.ranges import alike, label, subject
from allranks.views.text import table

_MOST_BYTES = 64 << 20  # of one variable; a larger one is listed without being read
_MOST_LISTED = 8
_SECONDS = 20

Stack = tuple[Frame, ...]  # the user's frames, outermost first


@dataclass
class Skew:
    names: list[str]  # what `%ranks sync` takes by default
    text: str


@dataclass
class _Side:
    """Ranks that were stopped on one line."""

    ranks: list[int]
    position: Position | None  # None if they have left the function
    run: set[ast.stmt] = field(default_factory=set)
    loop: ast.stmt | None = None


def find_skew(ranks: Ranks, cell: Cell, stacks: Mapping[int, Stack]) -> Skew | None:
    """`stacks` say where each rank's cell was stopped; that of a rank which has ended is empty."""
    depth = _depth_of_parting(cell, stacks)
    if depth is None:
        return None
    frame = next(stack[depth] for stack in stacks.values() if len(stack) > depth)
    positions = {rank: locate(cell, stack[depth]) if len(stack) > depth else None for rank, stack in stacks.items()}
    sides = [_Side(same, positions[same[0]]) for same in alike(positions, lambda at: at and at.line)]
    scope, module = locate(cell, frame).scope, parse(cell.tables.sources.get(frame.file, ""))
    start = _last_common_line(cell, frame)
    for side in sides:
        side.run, side.loop = progress.way(scope, start, side.position)
        side.run -= set(_arms_of_others(side, sides))
    uneven = set.union(*(side.run for side in sides)) - set.intersection(*(side.run for side in sides))
    candidates = progress.changed_globals(scope, uneven | _uncounted_passes(start, sides), module)
    candidates = {name for name in candidates if not NOT_THE_USERS.fullmatch(name)}
    if not candidates:
        return None
    answers = ranks.call(GetStates(sorted(candidates), _MOST_BYTES), stacks, seconds=_SECONDS)
    assigned = progress.assigned_names(uneven) & candidates
    rows = {}
    for name in sorted(candidates):
        states = {rank: answer.by_path.get(name) for rank, answer in answers.items()}
        if described := _describe(states, sides, is_assigned=name in assigned):
            rows[name] = described
    return Skew(list(rows), _text(sides, frame, rows)) if rows else None


def _depth_of_parting(cell: Cell, stacks: Mapping[int, Stack]) -> int | None:
    """Of the outermost function in which the ranks stand at different statements."""
    for depth in range(max(map(len, stacks.values()), default=0)):
        frames = [stack[depth] for stack in stacks.values() if len(stack) > depth]
        if len({(frame.file, frame.function) for frame in frames}) > 1:
            return None
        if len(frames) < len(stacks) or len({locate(cell, frame).line for frame in frames}) > 1:
            return depth
    return None


def _last_common_line(cell: Cell, within: Frame) -> Position | None:
    """The line of a function at which all ranks made their last collective, if there is one."""
    found = set()
    for rank, seen in cell.ranks.items():
        events = seen.events
        made = events[(events["kind"] == records.Kind.COLLECTIVE) & (events["state"] == records.State.DONE)]
        frames = cell.call(rank, made[-1]).site.frames if len(made) else ()
        found.add(next((f for f in frames if (f.file, f.function) == (within.file, within.function)), None))
    frame = found.pop() if len(found) == 1 else None
    return locate(cell, frame) if frame else None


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
    return {statement for loop in loops for statement in (loop, *progress.statements(loop))}


def _describe(states: Mapping[int, State | None], sides: Sequence[_Side], *, is_assigned: bool) -> str:
    """Nothing for a variable that is equal, or that differs from rank to rank in any case."""
    known = [state for state in states.values() if state]
    if is_assigned and any(state.has_shards for state in known):
        return "sharded; some ranks may have updated their shards"
    if any(state.digest is None for state in known):
        return "assigned on some ranks, and not compared" if is_assigned else ""
    groups = alike(states)
    if len(groups) == 1 or any(len({states[rank] for rank in side.ranks}) > 1 for side in sides):
        return ""
    # Of two ranks, each is a side. Their own data differs as well, so only the source speaks against a variable.
    if len(states) == len(sides) and not is_assigned and all(state.is_array for state in known):
        return ""
    if all(state.shown for state in known):
        shown = {rank: state.shown if state else "not defined" for rank, state in states.items()}
        return ", ".join(f"{shown[same[0]]} on {label(same)}" for same in groups)
    return "differs between " + " and ".join(map(label, groups))


def _text(sides: Sequence[_Side], frame: Frame, rows: Mapping[str, str]) -> str:
    ahead = [side for side in sides if side.loop]
    ended = [side for side in sides if side.position is None]
    if ahead and len(ahead) < len(sides) and ahead[0].loop:
        who = subject((rank for side in ahead for rank in side.ranks), "is", "are")
        lead = f"{who} ahead, in a further pass of the loop at {Frame(frame.file, ahead[0].loop.lineno)}"
    elif ended:
        where = "the cell" if frame.function == "<module>" else frame.function
        lead = f"{subject(ended[0].ranks, 'is', 'are')} ahead, at the end of {where}"
    else:
        lines = (f"{label(side.ranks)} at {Frame(frame.file, side.position.line)}" for side in sides if side.position)
        lead = "they were stopped on different lines: " + ", ".join(lines)
    listed = table(list(rows.items())[:_MOST_LISTED])
    if len(rows) > _MOST_LISTED:
        listed += f"\n  and {len(rows) - _MOST_LISTED} more"
    return (
        f"All ranks are free, but {lead}. These variables are out of step:\n{listed}\n"
        "Set them up again, or give all ranks the host values of rank 0 with `%ranks sync`."
    )
