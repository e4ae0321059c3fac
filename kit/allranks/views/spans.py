"""Turn records into spans of time, and describe their calls, for the timeline and the Perfetto export.

A record gives a span for the call itself, and one before it if the rank had to wait at the guard.
"""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.records import Kind, State, digest
from allranks.trace.tables import Site
from allranks.views.palette import LOOKS

STYLES = tuple(LOOKS)  # a span's style is an index into these
WAIT = STYLES.index("wait")
LOST = STYLES.index("lost")
_OPEN = STYLES.index("open")
_STOPPED = STYLES.index("stopped")

# Times are nanoseconds from an origin, and `event` is an index into the rank's events.
SPAN = np.dtype([("start", "i8"), ("end", "i8"), ("style", "i1"), ("event", "i8")])
Spans = npt.NDArray[np.void]

# The style of a call that is done, indexed by its kind.
_STYLE_OF_KIND = np.full(256, STYLES.index("collective"))
_STYLE_OF_KIND[Kind.TRACE] = STYLES.index("trace")
_STYLE_OF_KIND[Kind.COMPILE] = STYLES.index("compile")
_STYLE_OF_KIND[[Kind.LOCAL, Kind.PROGRAM]] = STYLES.index("local")
_STYLE_OF_KIND[[Kind.SEND, Kind.RECEIVE]] = STYLES.index("message")
_STYLE_OF_KIND[Kind.UNTRACED] = STYLES.index("untraced")
_STYLE_OF_KIND[Kind.KEY] = WAIT

_STATUS = {
    State.HELD: "waits at the guard",
    State.ENTERED: "not finished",
    State.PENDING: "in flight",
    State.FAILED: "failed",
    State.REFUSED: "stopped",
}


def is_timed(cell: Cell) -> bool:
    """Whether the cell has real times. One that was read from logs has only the order of its records."""
    return cell.source.shows_times or not cell.source.shows_calls


def origins(cell: Cell) -> dict[int, int]:
    """Return time zero of each rank. Ranks on one host share a clock, so they all count from the earliest start."""
    earliest: dict[str, int] = {}
    for seen in cell.ranks.values():
        earliest[seen.host] = min(seen.origin, earliest.get(seen.host, seen.origin))
    origin_of = {}
    for rank, seen in cell.ranks.items():
        if seen.host:
            origin_of[rank] = earliest[seen.host]
        else:
            origin_of[rank] = seen.origin
    return origin_of


def is_over(states: np.ndarray) -> np.ndarray:
    """For each state, whether the call has ended in any way."""
    over: np.ndarray = (states == State.DONE) | (states == State.FAILED) | (states == State.REFUSED)
    return over


def spans_of(seen: RankCell, origin: int) -> Spans:
    """Return a rank's spans in order of their start. A call that is still open lasts until `seen.now`."""
    events = seen.events
    over = is_over(events["state"])
    # A clock may step back, and an inferred completion may have no time.
    start = np.maximum(events["start"] - origin, 0)
    end = np.maximum(np.where(over, events["end"], seen.now) - origin, start)
    entered = np.clip(events["entered"] - origin, start, end)
    style = _STYLE_OF_KIND[events["kind"]]
    style[events["state"] != State.DONE] = _STOPPED
    style[~over] = _OPEN

    held = np.flatnonzero(entered > start)
    spans = np.zeros(len(held) + len(events), SPAN)
    spans["start"] = np.concatenate([start[held], entered])
    spans["end"] = np.concatenate([entered[held], end])
    spans["style"] = np.concatenate([np.full(len(held), WAIT), style])
    spans["event"] = np.concatenate([held, np.arange(len(events))])
    return spans[np.argsort(spans["start"], kind="stable")]


def title(call: Call) -> str:
    """Name a call, such as `compile step` or `all-reduce f32[4]`."""
    if call.kind == Kind.TRACE:
        return f"trace {call.operation.name}"
    if call.kind == Kind.COMPILE:
        return f"compile {call.operation.name}"
    return call.describe()


def status(call: Call) -> str:
    """Say what state the call is in, or nothing if it is done."""
    if call.kind == Kind.UNTRACED and call.state == State.ENTERED:
        return "not finished; the trace cannot say which ranks it waits for"
    return _STATUS.get(call.state, "")


def call_key(call: Call) -> str:
    """Return a short id that is equal for the same call on any rank. It links a span to the rows of the panels."""
    return f"{digest(call.signature or call.operation_id, place_key(call.site)):x}"[-10:]


def place_key(site: Site) -> int:
    """Return an id for a site without its operands' names, since only the first calls of a loop record those."""
    return digest(site.frame, site.label, site.shape)


def duration(seconds: float) -> str:
    """Write a time in the unit that suits it, such as `3.0 ms`."""
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds * 1e6:.0f} µs"
