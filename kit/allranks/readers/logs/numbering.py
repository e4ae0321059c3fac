"""Give the ranks' collectives common numbers, although a pasted log may begin at a different call on each rank.

The rank with the most calls is the reference, and each other rank gets the offset at which it fits that best. The
evidence is, strongest first: which calls overlap in a shared file, which have the same arguments, and where the logs
begin and end.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allranks.readers.logs.calls import COLLECTIVES, SYNCHRONISING, CallSignature, History, LoggedCall

_MAX_END_DISTANCE = 64  # how many calls apart two ranks' logs may end
_MIN_PAIRS = 4  # launchers reorder some lines as they merge them, so fewer overlapping calls prove little
_NEVER = 2**62

# These complete "The ranks were lined up by ...".
_BY_STARTS = "their first calls"
_BY_LINES = "the order of their lines"
_BY_CONTENT = "the sizes and kinds of their calls"
_BY_ENDS = "the last call that each completed, which is an assumption"
_STRONGEST_FIRST = ("", _BY_STARTS, _BY_LINES, _BY_CONTENT, _BY_ENDS)


@dataclass
class Numbering:
    """The position of each logged collective, and how far that can be trusted."""

    positions: dict[int, dict[int, LoggedCall]]  # by rank, then by position from 1
    shifted: bool = False  # the logs do not all begin with the same call
    basis: str = ""  # the weakest evidence that was needed
    doubt: str = ""  # why the calls seem not to be those of one communicator


class _Fit(NamedTuple):
    """How well a rank's calls match those of the reference at one offset. The other fields count pairs of calls."""

    offset: int  # the index, in the reference, of the rank's first call
    agreeing: int
    differing: int  # only calls that both completed, since a difference in an open call is what we look for
    open_differing: int  # the others that differ
    synchronising: int  # these must have overlapped in time
    not_overlapping: int  # synchronising, yet they do not overlap in the file

    @property
    def is_clean(self) -> bool:
        return self.agreeing > 0 and not self.differing and not self.open_differing


class _Collectives:
    """One rank's collectives as NumPy columns, so that many offsets are quick to try."""

    def __init__(self, history: History) -> None:
        calls = [call for call in history.calls if call.signature.name in COLLECTIVES]
        self.history = history
        self.calls = calls
        self.name = np.array([COLLECTIVES.index(call.signature.name) for call in calls])
        self.has_arguments = np.array([call.signature.items is not None for call in calls])
        self.items = np.array([call.signature.items or 0 for call in calls])
        self.root = np.array([call.signature.root for call in calls])
        self.start = np.array([call.start for call in calls])
        self.end = np.array([call.end or _NEVER for call in calls])
        self.done = np.array([call.finished and not call.code for call in calls], bool)
        self.synchronising = np.array([call.signature.name in SYNCHRONISING for call in calls], bool)
        # Indices, or -1 if there is no such call.
        self.last_done = int(np.flatnonzero(self.done).max(initial=-1))
        self.last_synchronised = int(np.flatnonzero(self.done & self.synchronising).max(initial=-1))


def number_collectives(histories: Mapping[int, History], *, has_ended: bool) -> Numbering:
    """Number the collectives of all ranks. A call whose arguments are lost also gets those of its peers.

    Unless the job `has_ended`, each rank's lines may stop at another moment.
    """
    ranks = {rank: _Collectives(history) for rank, history in sorted(histories.items())}
    ranks = {rank: collectives for rank, collectives in ranks.items() if collectives.calls}
    numbering = Numbering({})
    if not ranks:
        return numbering

    reference_rank = max(ranks, key=lambda rank: len(ranks[rank].calls))
    reference = ranks[reference_rank]
    offsets = {reference_rank: 0}
    cut = any(history.cut for history in histories.values())
    for rank, other in ranks.items():
        if rank == reference_rank:
            continue
        fit, basis = _best_fit(reference, other, cut=cut)
        offsets[rank] = fit.offset
        if fit.offset != _offset_by_start(reference, other):
            numbering.shifted = True
        numbering.basis = max(numbering.basis, basis, key=_STRONGEST_FIRST.index)
        # MPI rarely completes calls that disagree, so many such pairs mean that the calls do not belong together.
        if basis == _BY_ENDS and fit.differing > min(2, fit.agreeing // 4):
            numbering.doubt = f"ranks {reference_rank} and {rank} completed calls that do not pair up"

    first_position = max(reference.history.forgotten, -min(offsets.values())) + 1
    for rank, collectives in ranks.items():
        numbering.positions[rank] = dict(enumerate(collectives.calls, first_position + offsets[rank]))
    _restore_lost_arguments(numbering.positions)
    if not numbering.doubt and _may_be_misaligned(numbering, ranks, has_ended=has_ended):
        numbering.doubt = "the ranks' lines can be lined up in several ways"
    return numbering


def _best_fit(reference: _Collectives, other: _Collectives, *, cut: bool) -> tuple[_Fit, str]:
    """Return the best fit, and the evidence that it rests on."""
    seems_whole = not cut and _is_possible(reference, other, _offset_by_start(reference, other))
    offsets = _candidate_offsets(reference, other, seems_whole)
    likeliest = _fit(reference, other, offsets[0])
    if seems_whole and not likeliest.differing and not likeliest.not_overlapping:
        return likeliest, _BY_STARTS

    fits = [_fit(reference, other, offset) for offset in offsets]
    by_start = fits[offsets.index(_offset_by_start(reference, other))]
    if reference.history.file == other.history.file:
        needed = max(_MIN_PAIRS if seems_whole else 1, max(fit.synchronising for fit in fits) / 2)
        in_step = [fit for fit in fits if fit.synchronising >= needed and fit.not_overlapping <= fit.synchronising / 4]
        if in_step:
            best = min(in_step, key=lambda fit: (fit.differing, fit.not_overlapping, fit.open_differing))
            # Output that comes in blocks is not in order.
            return (by_start, _BY_STARTS) if not cut and by_start.is_clean and not best.is_clean else (best, _BY_LINES)
    if likeliest.differing:
        # One odd call among others that agree is more likely a fault than the sign of a cut.
        margin = 2 if seems_whole and likeliest.agreeing and likeliest.differing == 1 else 0
        for fit in fits:
            if not fit.differing and fit.agreeing > likeliest.agreeing + margin:
                return fit, _BY_CONTENT
    if seems_whole:
        return likeliest, _BY_STARTS
    if likeliest.open_differing:
        # Where the start is unknown, calls differ only if no offset makes them all agree.
        for fit in fits:
            if fit.is_clean and _is_possible(reference, other, fit.offset):
                return fit, _BY_CONTENT
    return likeliest, _BY_ENDS


def _first_disagreement(positions: Mapping[int, Mapping[int, LoggedCall]]) -> tuple[int, int, int] | None:
    """Return the first position at which calls differ, and two ranks that differ there."""
    first_rank: dict[int, int] = {}  # by position
    found = []
    for rank, calls in positions.items():
        for position, call in calls.items():
            other = first_rank.setdefault(position, rank)
            if call.signature != positions[other][position].signature:
                found.append((position, other, rank))
                break
    return min(found, default=None)


def _may_be_misaligned(numbering: Numbering, ranks: Mapping[int, _Collectives], *, has_ended: bool) -> bool:
    """Whether the first calls that differ may do so only because an offset was guessed wrongly."""
    disagreement = _first_disagreement(numbering.positions)
    if not disagreement:
        return False
    position, one, other = disagreement
    ours, theirs = numbering.positions[one], numbering.positions[other]
    common = position - max(min(ours), min(theirs))  # the calls before it, on which the two agree
    went_well = [bool(call.end) and not call.code for call in (ours[position], theirs[position])]
    is_by_few_lines = numbering.basis == _BY_LINES and common < _MIN_PAIRS and any(went_well) and not has_ended
    if numbering.basis not in (_BY_CONTENT, _BY_ENDS) and not is_by_few_lines:
        # Where the start is unknown, first calls that differ and yet went well only seem to belong together.
        is_start_unknown = numbering.shifted or ranks[one].history.file != ranks[other].history.file
        return not common and all(went_well) and is_start_unknown
    if not common:
        calls = {rank: numbering.positions[rank][position] for rank in (one, other)}
        return any(call.finished or call is ranks[rank].history.calls[0] for rank, call in calls.items())
    if has_ended:
        return False
    offsets = _candidate_offsets(ranks[one], ranks[other], seems_whole=False)
    fits = (_fit(ranks[one], ranks[other], offset) for offset in offsets)
    needed = max(min(2, common), common / 2)  # one pair may agree only because a call's arguments are lost
    return any(fit.is_clean and fit.agreeing >= needed for fit in fits)


def _candidate_offsets(reference: _Collectives, other: _Collectives, seems_whole: bool) -> list[int]:
    """Return the offsets that are worth trying, the likeliest first."""
    by_start = _offset_by_start(reference, other)
    by_end = _offset_by_end(reference, other)
    lowest = max(by_end - _MAX_END_DISTANCE, -len(other.calls))
    highest = min(by_end + _MAX_END_DISTANCE, len(reference.calls))

    def likeliest_first(offset: int) -> tuple[bool, bool, int]:
        expected = seems_whole and offset == by_start
        return not expected, not _is_possible(reference, other, offset), abs(offset - by_end)

    return sorted({by_start, *range(lowest, highest + 1)}, key=likeliest_first)


def _offset_by_start(reference: _Collectives, other: _Collectives) -> int:
    """The offset if both logs begin with the same call."""
    return other.history.forgotten - reference.history.forgotten


def _offset_by_end(reference: _Collectives, other: _Collectives) -> int:
    """The offset if the last call that both ranks completed is the same one."""
    if reference.last_synchronised >= 0 and other.last_synchronised >= 0:
        return reference.last_synchronised - other.last_synchronised
    return reference.last_done - other.last_done


def _is_possible(reference: _Collectives, other: _Collectives, offset: int) -> bool:
    """Whether, at this offset, neither rank has completed a synchronising call that the other has not entered."""
    other_has_entered = reference.last_synchronised < len(other.calls) + offset
    reference_has_entered = other.last_synchronised + offset < len(reference.calls)
    return other_has_entered and reference_has_entered


def _fit(reference: _Collectives, other: _Collectives, offset: int) -> _Fit:
    start = max(0, offset)
    stop = max(start, min(len(reference.calls), len(other.calls) + offset))
    ours, theirs = slice(start, stop), slice(start - offset, stop - offset)

    same_name = reference.name[ours] == other.name[theirs]
    same_arguments = (reference.items[ours] == other.items[theirs]) & (reference.root[ours] == other.root[theirs])
    both_have_arguments = reference.has_arguments[ours] & other.has_arguments[theirs]
    agreeing = same_name & (same_arguments | ~both_have_arguments)
    both_done = reference.done[ours] & other.done[theirs]
    synchronising = reference.synchronising[ours] & other.synchronising[theirs]
    disjoint = (reference.end[ours] < other.start[theirs]) | (other.end[theirs] < reference.start[ours])
    return _Fit(
        offset,
        agreeing=int(np.count_nonzero(agreeing)),
        differing=int(np.count_nonzero(~agreeing & both_done)),
        open_differing=int(np.count_nonzero(~agreeing & ~both_done)),
        synchronising=int(np.count_nonzero(synchronising)),
        not_overlapping=int(np.count_nonzero(synchronising & disjoint)),
    )


def _restore_lost_arguments(positions: dict[int, dict[int, LoggedCall]]) -> None:
    """Assume that a call whose first line is lost agrees with its peers."""
    known: dict[tuple[int, str], CallSignature] = {}
    for calls in positions.values():
        for position, call in calls.items():
            if call.signature.items is not None:
                known[position, call.signature.name] = call.signature
    for calls in positions.values():
        for position, call in calls.items():
            if call.signature.items is None:
                call.signature = known.get((position, call.signature.name), call.signature)
