"""Put a holdup into words."""

from __future__ import annotations

from collections.abc import Mapping

from allranks.diagnosis.delays.table import Holdup
from allranks.diagnosis.hosts import label_with_hosts
from allranks.english import in_columns
from allranks.trace.entries.base import at_line
from allranks.trace.entries.timing import Spent, Spot, TimedCall

_MOST_LINES = 3
_LEAST_SHARE = 0.15  # of the loss, for a line of the note
_MOST_CODE = 100
_REASONS = {
    Spent.COMPUTING: "computing",
    Spent.WAITING: "waiting, not computing",
    Spent.COLLECTING: "garbage collection",
    Spent.COMPILING: "compiling",
    Spent.DESCHEDULED: "descheduled, without a CPU",
    Spent.THROTTLED: "throttled by its CPU quota",
    Spent.DEVICE: "the device's own work",
    Spent.UNKNOWN: "",
}


def seconds_text(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 600:
        return f"{seconds / 60:.0f} min"
    if seconds >= 100:
        return f"{seconds:.0f} s"
    if seconds >= 0.95:
        return f"{seconds:.1f} s"
    if 0 < seconds < 0.005:
        return f"{seconds * 1000:.2g} ms"
    return f"{seconds:.2f} s"


def headline(holdup: Holdup, hosts: Mapping[int, str]) -> str:
    """Such as `rank 1 (node-b) held the job up for 2.0 s of 7.1 s, in 10 of 50 steps`."""
    who = label_with_hosts(holdup.ranks, hosts)
    if holdup.is_in_turn:
        who += " paused in turn, and"
    return (
        f"{who} held the job up for {seconds_text(holdup.seconds)} of {seconds_text(holdup.run_seconds)}, "
        f"in {holdup.late_steps:,} of {holdup.steps:,} steps"
    )


def reason_of(holdup: Holdup, spot: Spot) -> str:
    """Say why time was lost at a spot. One without a line is placed between two calls."""
    reason = _REASONS[spot.spent]
    if spot.is_stopped:
        reason = "descheduled, stopped by a signal"
    elif spot.spent is Spent.DEVICE and spot.awaited:
        reason += f", in {spot.awaited}"
    elif spot.awaited or spot.awaited_at:
        thread = f"thread {spot.awaited}" if spot.awaited else "a thread"
        reason = f"waiting for {thread}{at_line(spot.awaited_at)}"
    if spot.frame or not holdup.between:
        return reason or "reason unknown"
    after, before = holdup.between
    between = f"between {_call_text(after)} and {_call_text(before)}"
    if after == before:
        between = f"between one {_call_text(after)} and the next"
    if reason:
        return f"{reason}, {between}"
    return between


def note_on(holdup: Holdup, hosts: Mapping[int, str]) -> str:
    """The headline, and a line for each spot that matters."""
    losses = holdup.losses
    shown = losses[:1] + [loss for loss in losses[1:_MOST_LINES] if loss.lost >= _LEAST_SHARE * holdup.seconds]
    rows = []
    for loss in shown:
        where = ["", "", ""]
        if frame := loss.spot.frame:
            where = [frame.function, str(frame), frame.code.strip()[:_MOST_CODE]]
        rows.append([seconds_text(loss.lost), *where, reason_of(holdup, loss.spot)])
    first_line = headline(holdup, hosts)
    if frame := losses[0].spot.frame:  # for those who search a log by line
        first_line += f", most of all at {frame}"
    return f"{first_line}\n{in_columns(rows)}"


def _call_text(call: TimedCall) -> str:
    return call.name + at_line(call.frame)
