"""What a cell communicated: one row for each collective or message, with its line, size and number of calls."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from allranks.diagnosis.traffic.tally import communicating, is_alone, meetings, repeats, stays_within, takes_part
from allranks.english import label
from allranks.runtimes.calls import Layout, Purpose, find, has_purpose, is_form_of
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries import Frame
from allranks.trace.records import Flag, Kind, State
from allranks.trace.shapes import bits_of, bytes_of
from allranks.trace.tables import MOST_COLLECTIVES, PAIRWISE, Collective

LARGE = 1_000_000  # bytes; to gather less is no cause for concern

_MOST_NAMES = 4
_DISTINCTIVE = ("operation", "site", "group", "count", "peer", "device", "kind", "state", "flags")
# MPI is told the size of one member's part, and the result has a part for each.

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
    ranks: tuple[int, ...]
    calls: int  # on each of those ranks
    waited: float | None  # seconds over all calls, on the rank that waited longest; None where unknown
    shares_wait: bool  # `waited` is that of launches which hold other rows too

    @property
    def total(self) -> int | None:
        return None if self.bytes is None else self.bytes * self.calls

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


def rows(cell: Cell) -> list[CommsRow]:
    """Largest total first. Ranks share a row if they made the same number of calls."""
    alike: dict[tuple[Communication, int], dict[int, _Usage]] = defaultdict(dict)
    for rank, seen in cell.ranks.items():
        for transfer, usage in _usages(cell, seen).items():
            alike[transfer, usage.calls][rank] = usage
    found = [_row(transfer, calls, by_rank) for (transfer, calls), by_rank in alike.items() if calls]
    return sorted(found, key=lambda row: -(row.total or 0))


def caveats(cell: Cell) -> Iterator[str]:
    """Sentences on what the rows lack."""
    if unread := [rank for rank, seen in cell.ranks.items() if seen.unread]:
        yield f"Only the last records of {label(unread)} were read, so calls and totals are lower bounds."
    if lost := [rank for rank, seen in cell.ranks.items() if seen.overwritten and not seen.unread]:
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
    launched = [
        operation for key, operation in cell.tables.operations.items() if operation.unseen and _was_called(cell, key)
    ]
    if launched:
        targets = _some({target for operation in launched for target in operation.unseen})
        yield (
            f"allranks cannot see into the custom calls to {targets} (in {_some({each.name for each in launched})}). "
            "If they communicate, that is neither traced nor guarded."
        )


def _was_called(cell: Cell, operation_id: int) -> bool:
    return any(operation_id in seen.events["operation"] for seen in cell.ranks.values())


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:_MOST_NAMES]) + (" and others" if len(names) > _MOST_NAMES else "")


def _row(transfer: Communication, calls: int, by_rank: dict[int, _Usage]) -> CommsRow:
    usages, remarks = by_rank.values(), transfer.remarks
    if peers := {peer for usage in usages for peer in usage.peers}:
        remarks = f"{transfer.direction} {label(peers)}", *remarks
    if any(usage.is_unfinished for usage in usages):
        remarks += ("not all calls have finished",)
    return CommsRow(
        **vars(replace(transfer, remarks=remarks)),
        ranks=tuple(sorted(by_rank)),
        calls=calls,
        waited=max((usage.waited for usage in usages if usage.waited is not None), default=None),
        shares_wait=any(usage.shares_wait for usage in usages),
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


def _distinct_calls(cell: Cell, seen: RankCell) -> Iterator[tuple[Call, int, float]]:
    """The first of each set of like calls, in order, with their number and the seconds that they waited."""
    events = seen.events[communicating(seen.events)]
    keys = np.zeros(len(events), np.uint64)
    for name in _DISTINCTIVE:
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + events[name].astype(np.uint64)
    _, firsts, which, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    # A launch ends when its computing does, so only its time at the guard is a wait.
    until = np.where(events["flags"] & Flag.LAUNCH, events["entered"], events["end"])
    seconds = np.bincount(which, np.maximum(until - events["start"], 0)) / 1e9
    for index in np.argsort(firsts):
        yield cell.call(seen.rank, events[firsts[index]]), int(counts[index]), float(seconds[index])


def _shows_wait(cell: Cell, call: Call) -> bool:
    if call.flags & Flag.LAUNCH:
        return cell.guard and call.kind == Kind.COLLECTIVE and not call.flags & Flag.BACKGROUND
    return call.state == State.DONE and cell.source.shows_times and not _NONBLOCKING.match(call.operation.name)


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
    size = None if collective.kernel else bytes_of(collective.shape)
    repeated, met = repeats(collective.context), meetings(collective.groups)
    # Older traces lack `whole`. With one device on each rank, their groups tell that all devices took part.
    has_all_devices = met and "|" not in collective.groups and len(met.ranks) == len(call.operation.devices)
    is_whole = collective.whole or bool(collective.kind == "all-gather" and has_all_devices)
    is_local = stays_within(call.rank, collective.groups)
    is_apart = met and ("|" in collective.groups or len(met.ranks) != cell.size)
    flagged = is_whole and (size or 0) >= LARGE
    remarks = {
        "rebuilds the whole array": flagged,
        f"a kernel ({collective.kernel}) whose transfers are unknown, counted once": collective.kernel,
        "within one rank": is_local,
        f"among ranks {collective.groups}": is_apart and not is_local and collective.kind not in PAIRWISE,
        "in a loop whose trip count is unknown, counted once": repeated.in_open_loop,
        "in a branch, counted as taken": repeated.in_branch,
    }
    # No jitted function holds a module's line: older traces give one for JAX's own functions, that of their first call.
    has_line = collective.frame and collective.frame.function != "<module>"
    return Communication(
        frame=collective.frame if has_line else call.frame,
        kind=collective.kind,
        reduction=collective.reduction,
        program=call.operation.name,
        axes=collective.axes,
        shape=collective.shape,
        bytes=size,
        flagged=flagged,
        remarks=tuple(remark for remark, holds in remarks.items() if holds),
    )


def _of_mpi(cell: Cell, call: Call) -> Communication:
    operation, direction = call.operation, {Kind.SEND: "to", Kind.RECEIVE: "from"}.get(call.kind, "")
    size, shape = _mpi_bytes(cell, call), call.shape
    if size is not None and size != bytes_of(shape):  # which is that of the first array that was passed
        shape = f"{operation.dtype}[{8 * size // max(1, bits_of(operation.dtype))}]" if operation.dtype else ""
    members = call.group.members
    remarks = {
        "its size is listed at the sender": call.kind == Kind.RECEIVE,
        "within one rank": is_alone(cell, call.group),
        _among(members): not direction and 1 < len(members) < cell.size,
    }
    return Communication(
        frame=call.frame,
        kind=operation.name,
        reduction=operation.reduction.lower(),
        shape=shape,
        bytes=size,
        direction=direction,
        remarks=tuple(remark for remark, holds in remarks.items() if holds),
    )


@functools.lru_cache(maxsize=1024)  # each member asks, and the answer takes a look at all members
def _among(members: frozenset[int]) -> str:
    return f"among {label(members)}"


def _mpi_bytes(cell: Cell, call: Call) -> int | None:
    """A receive states only the room that it has. Logs and collectives of Python objects state no element type."""
    name, dtype = call.operation.name, call.operation.dtype
    if call.kind == Kind.RECEIVE:
        return None
    if is_form_of(name, "Barrier") or name.endswith("_init"):
        return 0
    if dtype and not is_form_of(name, "Alltoallv"):  # its count is only of what the rank receives
        function, parts = find(name), 1
        if function and function.receives is Layout.EQUAL:
            parts = len(call.group.members)
        return parts * call.count * bits_of(dtype) // 8
    counts = cell.tables.counts.get((call.group_id, call.rank, call.device)) if call.flags & Flag.UNEVEN else None
    return max(sum(counts.sent.values()), sum(counts.expected.values())) if counts else None
