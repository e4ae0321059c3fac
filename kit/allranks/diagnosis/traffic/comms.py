"""What a cell communicated: one row for each collective or message, with its line, size and number of calls."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.traffic.tally import communicating, is_alone, participants, repeats, stays_within, takes_part
from allranks.english import label
from allranks.runtimes.calls import Layout, Purpose, find, has_purpose, is_form_of
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries.base import Frame
from allranks.trace.masks import is_numbered
from allranks.trace.records import NOBODY, Flag, Kind, State
from allranks.trace.shapes import bits_of, bytes_of
from allranks.trace.tables import MOST_COLLECTIVES, PAIRWISE, Collective

LARGE = 1_000_000  # bytes; to gather less is no cause for concern

_MOST_NAMES = 4
_DIRECTIONS = {Kind.SEND: "to", Kind.RECEIVE: "from"}
_DISTINCTIVE = ("operation", "site", "group", "count", "peer", "device", "kind", "state", "flags")
_NONBLOCKING = re.compile(r"i|persistent ", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Communication:
    """What a collective or message is, however often it was made. Calls that agree in all of this share a row."""

    frame: Frame | None
    kind: str  # XLA's name for it, or the MPI function
    reduction: str = ""
    program: str = ""  # the jitted function that holds it
    axes: tuple[str, ...] = ()  # of the mesh; empty where unknown
    shape: str = ""
    bytes: int | None = None  # of one call's result on one device, or of a message; None where unknown
    flagged: bool = False  # it rebuilds a large sharded array in full
    direction: str = ""  # of a message: "to" or "from"
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CommsRow(Communication):
    """A collective or message, and how often some ranks made it."""

    ranks: tuple[int, ...]
    calls: int  # on each of those ranks
    waited: float | None  # seconds over all calls, on the rank that waited longest; None where unknown
    shares_wait: bool  # `waited` is that of launches which hold other rows too

    @property
    def total(self) -> int | None:
        if self.bytes is None:
            return None
        return self.bytes * self.calls

    @property
    def note(self) -> str:
        return "; ".join(self.remarks)


@dataclass
class _Usage:
    """One rank's calls of one transfer."""

    calls: int = 0
    waited: float | None = None
    shares_wait: bool = False
    is_unfinished: bool = False
    peers: set[int] = field(default_factory=set)


class _LikeCalls(NamedTuple):
    """One rank's calls that agree in all `_DISTINCTIVE` fields."""

    first: Call
    number: int
    waited: float  # seconds, over all of them


def rows(cell: Cell) -> list[CommsRow]:
    """The rows of a cell, the largest total first. Ranks share a row if they made the same number of calls."""
    alike: dict[tuple[Communication, int], dict[int, _Usage]] = defaultdict(dict)
    for rank, seen in cell.ranks.items():
        for transfer, usage in _usages(cell, seen).items():
            alike[transfer, usage.calls][rank] = usage
    found = []
    for (transfer, calls), by_rank in alike.items():
        if calls:
            found.append(_row(transfer, calls, by_rank))
    return sorted(found, key=lambda row: -(row.total or 0))


def caveats(cell: Cell) -> Iterator[str]:
    """Sentences on what the rows lack."""
    unread, lost = [], []
    for rank, seen in cell.ranks.items():
        if seen.unread:
            unread.append(rank)
        elif seen.overwritten:
            lost.append(rank)
    if unread:
        yield f"Only the last records of {label(unread)} were read, so calls and totals are lower bounds."
    if lost:
        yield f"The first records of {label(lost)} were overwritten, so calls and totals are lower bounds."
    yield from cell.gaps
    yield from unseen_calls(cell)
    if any((seen.events["kind"] == Kind.UNTRACED).any() for seen in cell.ranks.values()):
        yield "Some MPI calls, such as those on windows and intercommunicators, are not listed."
    for key, operation in cell.tables.operations.items():
        is_cut = len(operation.collectives) >= MOST_COLLECTIVES
        if is_cut and _was_called(cell, key):
            yield f"Only the first {MOST_COLLECTIVES:,} collectives of {operation.name} are listed."


def unseen_calls(cell: Cell) -> Iterator[str]:
    """A sentence on the custom calls that the cell's programs made, if they may have communicated."""
    targets: set[str] = set()
    programs = set()
    for key, operation in cell.tables.operations.items():
        if operation.unseen and _was_called(cell, key):
            targets.update(operation.unseen)
            programs.add(operation.name)
    if programs:
        yield (
            f"allranks cannot see into the custom calls to {_some(targets)} (in {_some(programs)}). "
            "If they communicate, that is neither traced nor guarded."
        )


def _was_called(cell: Cell, operation_id: int) -> bool:
    return any(operation_id in seen.events["operation"] for seen in cell.ranks.values())


def _some(names: set[str]) -> str:
    shown = ", ".join(sorted(names)[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        return f"{shown} and others"
    return shown


def _row(transfer: Communication, calls: int, by_rank: dict[int, _Usage]) -> CommsRow:
    peers: set[int] = set()
    waits = []
    is_unfinished = shares_wait = False
    for usage in by_rank.values():
        peers |= usage.peers
        is_unfinished |= usage.is_unfinished
        shares_wait |= usage.shares_wait
        if usage.waited is not None:
            waits.append(usage.waited)
    remarks = list(transfer.remarks)
    if peers:
        remarks.insert(0, f"{transfer.direction} {label(peers)}")
    if is_unfinished:
        remarks.append("not all calls have finished")
    return CommsRow(
        **vars(replace(transfer, remarks=tuple(remarks))),
        ranks=tuple(sorted(by_rank)),
        calls=calls,
        waited=max(waits, default=None),
        shares_wait=shares_wait,
    )


def _usages(cell: Cell, seen: RankCell) -> dict[Communication, _Usage]:
    usages: dict[Communication, _Usage] = defaultdict(_Usage)
    for call, count, waited in _distinct_calls(cell, seen):
        transfers = _transfers(cell, call)
        for transfer, times in transfers.items():
            usage = usages[transfer]
            usage.calls += count * times
            usage.is_unfinished |= not call.finished
            if transfer.direction and call.peer >= 0:
                usage.peers.add(call.peer)
            if _shows_wait(cell, call):
                usage.waited = (usage.waited or 0.0) + waited
                usage.shares_wait |= len(transfers) > 1
    return usages


def _distinct_calls(cell: Cell, seen: RankCell) -> Iterator[_LikeCalls]:
    """A rank's sets of like calls, in the order of their first ones."""
    events = seen.events[communicating(seen.events)]
    events["device"][is_numbered(events)] = NOBODY
    keys = np.zeros(len(events), np.uint64)
    for name in _DISTINCTIVE:
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + events[name].astype(np.uint64)
    _, firsts, which, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    # A launch ends when its computing does, so only its time at the guard is a wait.
    until = np.where(events["flags"] & Flag.LAUNCH, events["entered"], events["end"])
    seconds = np.bincount(which, np.maximum(until - events["start"], 0)) / 1e9
    for index in np.argsort(firsts):
        yield _LikeCalls(cell.call(seen.rank, events[firsts[index]]), int(counts[index]), float(seconds[index]))


def _shows_wait(cell: Cell, call: Call) -> bool:
    """Whether the times in a call's record say how long it waited."""
    if call.is_launch:
        return cell.guard and call.kind == Kind.COLLECTIVE and not call.is_background
    if call.state != State.DONE or _NONBLOCKING.match(call.operation.name):
        return False
    return cell.source.shows_times


def _transfers(cell: Cell, call: Call) -> Counter[Communication]:
    """What one call holds, and how many times."""
    transfers: Counter[Communication] = Counter()
    for collective in call.operation.collectives:
        if takes_part(call.rank, collective.groups):
            transfers[_of_program(cell, call, collective)] += repeats(collective.context).times
    is_half_of_exchange = call.kind == Kind.RECEIVE and has_purpose(call.operation.name, Purpose.EXCHANGE)
    if call.kind == Kind.BARRIER:
        transfers[Communication(frame=call.frame, kind="barrier", bytes=0)] = 1
    elif not (call.operation.collectives or is_half_of_exchange):
        transfers[_of_mpi(cell, call)] = 1
    return transfers


def _of_program(cell: Cell, call: Call, collective: Collective) -> Communication:
    size = None
    if not collective.kernel:
        size = bytes_of(collective.shape)
    flagged = (size or 0) >= LARGE and _gathers_whole_array(call, collective)
    repeated = repeats(collective.context)
    remarks = []
    if flagged:
        remarks.append("rebuilds the whole array")
    if collective.kernel:
        remarks.append(f"a kernel ({collective.kernel}) whose transfers are unknown, counted once")
    if stays_within(call.rank, collective.groups):
        remarks.append("within one rank")
    elif _is_among_some(cell, collective):
        remarks.append(f"among ranks {collective.groups}")
    if repeated.in_open_loop:
        remarks.append("in a loop whose trip count is unknown, counted once")
    if repeated.in_branch:
        remarks.append("in a branch, counted as taken")
    # No jitted function holds a module's line: older traces give one for JAX's own functions, that of their first call.
    frame = collective.frame
    if frame is None or frame.function == "<module>":
        frame = call.frame
    return Communication(
        frame=frame,
        kind=collective.kind,
        reduction=collective.reduction,
        program=call.operation.name,
        axes=collective.axes,
        shape=collective.shape,
        bytes=size,
        flagged=flagged,
        remarks=tuple(remarks),
    )


def _gathers_whole_array(call: Call, collective: Collective) -> bool:
    if collective.whole:
        return True
    # Older traces lack `whole`. With one device on each rank, their groups tell that all devices took part.
    if collective.kind != "all-gather" or "|" in collective.groups:
        return False
    known = participants(collective.groups)
    return known is not None and len(known.ranks) == len(call.operation.devices)


def _is_among_some(cell: Cell, collective: Collective) -> bool:
    """Whether a collective's groups are worth naming, since they are not one of all ranks."""
    known = participants(collective.groups)
    if known is None or collective.kind in PAIRWISE:
        return False
    return "|" in collective.groups or len(known.ranks) != cell.size


def _of_mpi(cell: Cell, call: Call) -> Communication:
    size = _mpi_bytes(cell, call)
    remarks = []
    if call.kind == Kind.RECEIVE:
        remarks.append("its size is listed at the sender")
    if is_alone(cell, call.group):
        remarks.append("within one rank")
    if not call.is_message and 1 < len(call.group.members) < cell.size:
        remarks.append(_among(call.group.members))
    return Communication(
        frame=call.frame,
        kind=call.operation.name,
        reduction=call.operation.reduction.lower(),
        shape=_mpi_shape(call, size),
        bytes=size,
        direction=_DIRECTIONS.get(call.kind, ""),
        remarks=tuple(remarks),
    )


def _mpi_shape(call: Call, size: int | None) -> str:
    """A shape of `size` bytes. The call's own is that of the first array that was passed, which may be another."""
    if size is None or size == bytes_of(call.shape):
        return call.shape
    dtype = call.operation.dtype
    if not dtype:
        return ""
    return f"{dtype}[{8 * size // max(1, bits_of(dtype))}]"


@functools.lru_cache(maxsize=1024)  # each member asks, and the answer takes a look at all members
def _among(members: frozenset[int]) -> str:
    return f"among {label(members)}"


def _mpi_bytes(cell: Cell, call: Call) -> int | None:
    """The size of an MPI call, where it is known. Logs and collectives of Python objects state no element type."""
    name, dtype = call.operation.name, call.operation.dtype
    if call.kind == Kind.RECEIVE:  # it states only the room that it has
        return None
    if is_form_of(name, "Barrier") or name.endswith("_init"):
        return 0
    if dtype and not is_form_of(name, "Alltoallv"):  # its count is only of what the rank receives
        count = call.count
        function = find(name)
        if function and function.receives is Layout.EQUAL:  # MPI is told one member's part, and gets one of each
            count *= len(call.group.members)
        return count * bits_of(dtype) // 8
    if not call.flags & Flag.UNEVEN:
        return None
    counts = cell.tables.counts.get((call.group_id, call.rank, call.device))
    if counts is None:
        return None
    return max(sum(counts.sent.values()), sum(counts.expected.values()))
