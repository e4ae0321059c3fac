"""What each rank sends and receives in an MPI collective, for the rows of a mismatch.

The array that a call was given does not tell: in a Gather, it is the root's other buffer that may be wrong.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

import msgspec

from allranks.diagnosis.faults import Side, sides_of
from allranks.diagnosis.grouping import only, variants
from allranks.english import label, listed
from allranks.runtimes.calls import Layout, MpiCall, Purpose, find
from allranks.trace.cell import Call, Cell
from allranks.trace.shapes import bits_of, bytes_of

_MOST_SIZES = 3  # in one row


def with_parts(call: Call) -> MpiCall | None:
    """The call's function, if it moves a part of a buffer for each rank, as Gather and Alltoallv do."""
    function = find(call.operation.name)
    if call.is_launch or function is None or function.purpose is not Purpose.COLLECTIVE:
        return None
    if function.reduces or function.is_among_neighbours:
        return None
    if {function.sends, function.receives}.isdisjoint((Layout.EQUAL, Layout.UNEVEN)):
        return None
    return function


def sides_with_parts(cell: Cell, calls: Mapping[int, Call], disputed: Collection[int] = ()) -> list[Side]:
    """Group ranks by what they send and receive. The `disputed` ranks come first, among both rows and peers."""
    own_parts = _own_parts(cell)
    words = {rank: _describe(cell, call, own_parts, disputed) for rank, call in calls.items()}
    sides = []
    for ranks, what in variants(words):
        sides += [dataclasses.replace(side, what=what) for side in sides_of(only(calls, ranks))]
    return sorted(sides, key=lambda side: set(side.ranks).isdisjoint(disputed))


def spell_size(size: int, dtype: str) -> str:
    """Write a size in bytes as a shape, where the type allows."""
    if not size:
        return "nothing"
    bits = dtype[1:]
    if bits.isdigit() and int(bits):
        return f"{dtype}[{8 * size // int(bits)}]"
    return f"{size:,} bytes"


_OwnParts = dict[tuple[int, int], tuple[str, str]]  # by rank and site: what it sends to itself, and what it expects


def _own_parts(cell: Cell) -> _OwnParts:
    """Those that do not fit. Each is a shape, or a bare dtype where the sizes agree."""
    found: _OwnParts = {}
    for kind in ("types", "sizes"):
        for misuse in cell.tables.misuses:
            if (misuse.cell, misuse.kind) == (cell.number, kind):
                found[misuse.rank, misuse.site] = misuse.given, misuse.other
    return found


def _describe(cell: Cell, call: Call, own_parts: _OwnParts, disputed: Collection[int]) -> str:
    function = with_parts(call)
    if function is None:
        return _as_counted(call).describe()
    if Layout.UNEVEN in (function.sends, function.receives):
        sent, received = _uneven_parts(cell, call, function, disputed)
    else:
        sent, received = _equal_parts(call, function, own_parts.get((call.rank, call.site_id)))
    sides = []
    if sent:
        sides.append(f"sends {sent}")
    if received:
        sides.append(f"receives {received}")
    if not sides:
        return _as_counted(call).describe()
    root = f" root {call.peer}" if function.is_rooted else ""
    return f"{call.operation.name}{root}: {', '.join(sides)}"


def _as_counted(call: Call) -> Call:
    """The call without the shape of its array, if it has passed only some of that."""
    dtype = call.operation.dtype
    if not dtype or bytes_of(call.site.shape) == _size(call):
        return call
    return dataclasses.replace(call, site=msgspec.structs.replace(call.site, shape=""))


def _size(call: Call) -> int:
    return call.count * bits_of(call.operation.dtype) // 8


def _equal_parts(call: Call, function: MpiCall, own_part: tuple[str, str] | None) -> tuple[str, str]:
    """What a rank sends and what it receives. A root's part for itself is left out, unless it does not fit."""
    if not call.operation.dtype:  # Python objects
        return "", ""
    sent = received = spell_size(_size(call), call.operation.dtype)
    if own_part:
        sent, received = (_as_shape(text, call) for text in own_part)
    is_gather = function.sends is Layout.WHOLE
    if function.is_rooted and call.rank != call.peer:
        return (sent, "") if is_gather else ("", received)
    if function.sends is Layout.EQUAL:
        sent += " to each"
    if function.receives is Layout.EQUAL:
        received += " from each"
    if function.is_rooted and not own_part:
        return ("", received) if is_gather else (sent, "")
    return sent, received


def _as_shape(shape_or_dtype: str, call: Call) -> str:
    if "[" in shape_or_dtype:
        return shape_or_dtype
    return spell_size(_size(call), shape_or_dtype)


def _uneven_parts(cell: Cell, call: Call, function: MpiCall, disputed: Collection[int]) -> tuple[str, str]:
    """The same from the counts, if the trace has them."""
    counts = cell.tables.counts.get((call.group_id, call.rank, call.device))
    if counts is None:
        return "", ""
    sent_type, expected_type = counts.sent_type, counts.expected_type
    # The table has one entry for all calls with these sizes, which may be of an earlier one with other types.
    is_sender = _is_sender(call, function)
    if call.operation.dtype not in ("", sent_type if is_sender else expected_type):
        sent_type = expected_type = call.operation.dtype
    sent = _by_peer(call, counts.sent, sent_type, "to", disputed)
    received = _by_peer(call, counts.expected, expected_type, "from", disputed)
    if not function.is_rooted:
        return sent or "nothing", received or "nothing"
    if is_sender:
        return sent or "nothing", received
    return sent, received or "nothing"


def _is_sender(call: Call, function: MpiCall) -> bool:
    """Whether the rank is the root of a Scatterv, or another than the root of a Gatherv."""
    if not function.is_rooted:
        return False
    is_root = call.rank == call.peer
    if function.sends is Layout.WHOLE:
        return not is_root
    return is_root


def _by_peer(call: Call, sizes: Mapping[int, int], dtype: str, direction: str, disputed: Collection[int]) -> str:
    """Such as `f64[6] from rank 2, f64[4] from ranks 0-1`."""
    words = []
    for peers, size in sorted(variants(sizes), key=lambda same: set(same.ranks).isdisjoint(disputed)):
        if peers == (call.peer,) and len(sizes) == 1:  # the root
            words.append(spell_size(size, dtype))
        elif len(peers) == len(call.group.members):
            words.append(f"{spell_size(size, dtype)} {direction} each")
        else:
            words.append(f"{spell_size(size, dtype)} {direction} {label(peers)}")
    return listed(words, _MOST_SIZES)
