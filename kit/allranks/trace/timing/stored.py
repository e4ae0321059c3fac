"""The file with a rank's latest `Timing`. It is overwritten, since a journal would grow with the job.

It has two lines: the CRC-32 of the second in hex, and the entry. What follows is left over from a longer one.
"""

from __future__ import annotations

import zlib

import msgspec

from allranks.trace.entries.base import Frame
from allranks.trace.entries.timing import Periods, Timing
from allranks.trace.json_text import from_json
from allranks.trace.writing.live import encode

CHECKSUM_SIZE = 8

_BRIEF_GAPS, _BRIEF_SPOTS = 3, 12


def pack_timing(timing: Timing) -> bytes:
    line = encode(timing)
    return b"%08x\n" % zlib.crc32(line) + line


def checked_line(data: bytes) -> bytes:
    """Return the file's entry, or nothing if it is damaged or was read in the middle of a write."""
    checksum, _, rest = data.partition(b"\n")
    line = rest[: rest.find(b"\n") + 1]
    if checksum != b"%08x" % zlib.crc32(line):
        return b""
    return line


def unpack_timing(data: bytes) -> Timing | None:
    line = checked_line(data)
    try:
        return from_json(line, Timing)
    except (ValueError, RecursionError):
        return None


def brief_timing(timing: Timing) -> Timing:
    """Keep what a note needs. That is for a log or a noticeboard, which others can read, so it quotes no code."""
    replace = msgspec.structs.replace
    gaps = []
    for each in timing.gaps[:_BRIEF_GAPS]:
        after = replace(each.after, frame=_without_code(each.after.frame))
        before = replace(each.before, frame=_without_code(each.before.frame))
        gaps.append(replace(each, after=after, before=before))
    sampled = []
    for time in timing.sampled[:_BRIEF_SPOTS]:
        spot = replace(time.spot, frame=_without_code(time.spot.frame), awaited_at=_without_code(time.spot.awaited_at))
        sampled.append(replace(time, spot=spot))
    return replace(timing, gaps=tuple(gaps), sampled=tuple(sampled), periods=Periods())


def _without_code(frame: Frame | None) -> Frame | None:
    if frame is None:
        return None
    return msgspec.structs.replace(frame, code="")
