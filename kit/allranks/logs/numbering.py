"""Number the ranks' collectives alike, although a pasted log may begin at another call on each rank.

Every rank is slid along the one with most calls. The evidence, strongest first: which calls overlap in a
shared file, which have the same arguments, and where the logs begin and end.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allranks.logs.calls import COLLECTIVES, SYNCHRONISING, History, LoggedCall

REACH = 64  # how many calls apart two ranks' logs may end
_NEVER = 2**62

_STARTS = "their first calls"
_LINES = "the order of their lines"
_CONTENT = "the sizes and kinds of their calls"
_ENDS = "the last call that each completed, which is an assumption"
_BASES = ("", _STARTS, _LINES, _CONTENT, _ENDS)


@dataclass
class Numbering:
    positions: dict[int, dict[int, LoggedCall]]  # by rank, then by position from 1
    shifted: bool = False  # the logs do not all begin with the same call
    basis: str = ""  # the weakest evidence that was needed
    doubt: str = ""  # why the calls seem not to be those of one communicator


class _Fit(NamedTuple):
    offset: int  # the index, in the reference, of the other rank's first call
    agreeing: int
    differing: int  # only calls that both completed, since a difference in the others is what we look for
    meetings: int  # pairs that must have overlapped in time
    apart: int  # those of them that do not overlap in the file


class _Row:
    """One rank's collectives, as columns."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.calls = calls = [call for call in history.calls if call.signature.name in COLLECTIVES]
        self.name = np.array([COLLECTIVES.index(call.signature.name) for call in calls])
        self.known = np.array([call.signature.items is not None for call in calls])
        self.items = np.array([call.signature.items or 0 for call in calls])
        self.root = np.array([call.signature.root for call in calls])
        self.start = np.array([call.start for call in calls])
        self.end = np.array([call.end or _NEVER for call in calls])
        self.done = np.array([call.finished and not call.code for call in calls], bool)
        self.synchronising = self.name < len(SYNCHRONISING)
        self.last_done = int(np.flatnonzero(self.done).max(initial=-1))
        self.last_met = int(np.flatnonzero(self.done & self.synchronising).max(initial=-1))


def number_collectives(histories: Mapping[int, History]) -> Numbering:
    rows = {rank: row for rank, history in sorted(histories.items()) if (row := _Row(history)).calls}
    if not rows:
        return Numbering({})
    leader = max(rows, key=lambda rank: len(rows[rank].calls))
    reference = rows[leader]
    numbering, offsets = Numbering({}), {leader: 0}
    for rank in sorted(rows.keys() - {leader}):
        fit, basis = _choose(reference, rows[rank])
        offsets[rank] = fit.offset
        numbering.shifted |= fit.offset != rows[rank].history.forgotten - reference.history.forgotten
        numbering.basis = max(numbering.basis, basis, key=_BASES.index)
        # MPI hardly lets calls complete that disagree, so many such pairs mean that they are not pairs.
        if basis == _ENDS and fit.differing > min(2, fit.agreeing // 4):
            numbering.doubt = f"ranks {leader} and {rank} completed calls that do not pair up"
    first = max(reference.history.forgotten, -min(offsets.values())) + 1
    numbering.positions = {rank: dict(enumerate(row.calls, first + offsets[rank])) for rank, row in rows.items()}
    _restore_lost_arguments(numbering.positions)
    return numbering


def _choose(a: _Row, b: _Row) -> tuple[_Fit, str]:
    def is_possible(offset: int) -> bool:
        """Neither has completed a synchronising call that the other has yet to enter."""
        return a.last_met < len(b.calls) + offset and b.last_met + offset < len(a.calls)

    by_start = b.history.forgotten - a.history.forgotten
    by_end = a.last_met - b.last_met if min(a.last_met, b.last_met) >= 0 else a.last_done - b.last_done
    whole = not (a.history.cut or b.history.cut) and is_possible(by_start)
    near = range(max(by_end - REACH, -len(b.calls)), min(by_end + REACH, len(a.calls)) + 1)
    offsets = sorted(
        {by_start, *near}, key=lambda o: (not (whole and o == by_start), not is_possible(o), abs(o - by_end))
    )
    likeliest = _fit(a, b, offsets[0])
    if whole and not likeliest.differing and not likeliest.apart:
        return likeliest, _STARTS
    fits = [likeliest, *(_fit(a, b, offset) for offset in offsets[1:])]
    if a.history.file == b.history.file:
        # Launchers reorder some lines as they merge them, so a few prove nothing against a whole log.
        enough = max(4 if whole else 1, max(fit.meetings for fit in fits) / 2)
        if in_step := [fit for fit in fits if fit.meetings >= enough and fit.apart <= fit.meetings / 4]:
            return min(in_step, key=lambda fit: (fit.differing, fit.apart)), _LINES
    if likeliest.differing:
        for fit in fits:
            if not fit.differing and fit.agreeing > likeliest.agreeing + (2 if whole else 0):
                return fit, _CONTENT
    return likeliest, _STARTS if whole else _ENDS


def _fit(a: _Row, b: _Row, offset: int) -> _Fit:
    start = max(0, offset)
    stop = max(start, min(len(a.calls), len(b.calls) + offset))
    ours, theirs = slice(start, stop), slice(start - offset, stop - offset)
    same_arguments = (a.items[ours] == b.items[theirs]) & (a.root[ours] == b.root[theirs])
    same = (a.name[ours] == b.name[theirs]) & (same_arguments | ~(a.known[ours] & b.known[theirs]))
    meetings = a.synchronising[ours] & b.synchronising[theirs]
    apart = meetings & ((a.end[ours] < b.start[theirs]) | (b.end[theirs] < a.start[ours]))
    counted = same, ~same & a.done[ours] & b.done[theirs], meetings, apart
    return _Fit(offset, *(int(np.count_nonzero(which)) for which in counted))


def _restore_lost_arguments(positions: dict[int, dict[int, LoggedCall]]) -> None:
    """A call whose first line is lost is taken to agree with its peers."""
    known = {
        (position, call.signature.name): call.signature
        for calls in positions.values()
        for position, call in calls.items()
        if call.signature.items is not None
    }
    for calls in positions.values():
        for position, call in calls.items():
            if call.signature.items is None:
                call.signature = known.get((position, call.signature.name), call.signature)
