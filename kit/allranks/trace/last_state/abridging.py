"""Choose what of a rank's files its last state keeps. Entries are handled as JSON, so most kinds need nothing here."""

from __future__ import annotations

import json
import struct
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from allranks.source.skeleton import skeleton
from allranks.trace.entries.process import PAIRING
from allranks.trace.entries.timing import Timing
from allranks.trace.json_text import from_json, to_json
from allranks.trace.last_state.calls import Fields, PackedCalls, latest_records, pack_calls, unpack_rings
from allranks.trace.records import CLOCK, STATUS, TABLES
from allranks.trace.redaction import Json, redact_answers, redact_source
from allranks.trace.tables import LISTINGS
from allranks.trace.timing.stored import brief_timing

MOST_RECORDS = 2048  # of each ring
_MOST_BYTES = 3900  # packed, which makes six lines
_MOST_UNPACKED_BYTES = 1 << 22

# How many of the latest entries of a kind are kept; of the others, one.
_KEPT = {
    **dict.fromkeys(("digests", "replicas"), 0),
    **dict.fromkeys(("cut", "death", "stack", "variables"), 2),
    **dict.fromkeys(("join", "message", "plan", "problem"), 4),
}
_OF_REASON = ("variables", "digests")
_SERIES = ("host_memory", "device_memory")  # only a failure is worth their room
_MOST_SAMPLES = 16
_SETTINGS = (PAIRING, "backend")
_MOST_LISTED = 16
_MOST_THREADS = 4
_MOST_LIBRARY_FRAMES = 3
_MOST_CHARACTERS = 600


class Detail(NamedTuple):
    records: int
    has_reason: bool  # the sources, and the entries in `_OF_REASON`


_DETAILS = (Detail(MOST_RECORDS, True), Detail(128, True), Detail(16, True), Detail(128, False), Detail(8, False))


class LastState(msgspec.Struct, array_like=True):
    size: int  # of the job
    clock: int
    status: list[Json]
    tables: list[Json]
    calls: PackedCalls

    def pack(self) -> bytes:
        return zlib.compress(to_json(self), level=9)

    @classmethod
    def unpack(cls, data: bytes) -> LastState:
        """Raises ValueError if it is damaged."""
        try:
            text = zlib.decompressobj().decompress(data, _MOST_UNPACKED_BYTES)
            return from_json(text, cls)
        except (zlib.error, RecursionError) as error:
            raise ValueError(error) from None

    def files(self) -> dict[str, bytes]:
        """Return the rank's files by name. Raises ValueError if the records make no sense."""
        try:
            rings = unpack_rings(self.calls)
        except (IndexError, struct.error) as error:
            raise ValueError(error) from None
        return {TABLES: _journal(self.tables), **rings, STATUS: _journal(self.status), CLOCK: b"%d\n" % self.clock}


def _journal(entries: Sequence[Json]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


def entries_of(journal: bytes) -> list[Json]:
    """Return the entries of a journal that can be read."""
    entries = []
    for line in journal.splitlines():
        try:
            entries.append(json.loads(line))
        except ValueError:  # the rank could not write it whole
            continue
    return entries


def abridge(files: Mapping[str, bytes], size: int, timing: Timing | None = None) -> LastState:
    """Return as much as fits of a rank's files, which are given by name. `size` is that of the job."""
    whole_status, tables = _status(entries_of(files[STATUS])), entries_of(files[TABLES])
    for detail in _DETAILS:
        calls = latest_records(files, detail.records)
        status = [entry for entry in whole_status if detail.has_reason or entry["entry"] not in _OF_REASON]
        needed = _tables(tables, calls, status)
        if detail.has_reason:
            needed += _sources(tables, needed)
        packed = pack_calls(calls, starts={entry.get("call", 0) for entry in status if entry["entry"] == "variables"})
        state = LastState(size, int(files[CLOCK]), status, needed, packed)
        if len(state.pack()) <= _MOST_BYTES:
            break
    if timing:  # on top, since the records matter more
        state.status.append(msgspec.to_builtins(brief_timing(timing)))
    return state


# The status journal


def _status(entries: Sequence[Json]) -> list[Json]:
    settings: dict[str, str] = {}
    most = _KEPT
    if any(entry["entry"] == "cut" and entry["reason"] == "finding" for entry in entries):
        most = _KEPT | {"digests": _MOST_LISTED}  # they are long, and matter only if the job was ended for its values
    if any(entry["entry"] == "death" or entry.get("error") for entry in entries):
        most = most | dict.fromkeys(_SERIES, _MOST_SAMPLES)
        for kind in _SERIES:
            entries = _thinned(entries, kind)
    else:
        most = most | dict.fromkeys((*_SERIES, "memory_gains"), 0)
    kept, counts = [], Counter[str]()
    for entry in reversed(entries):
        kind = entry["entry"]
        counts[kind] += 1
        if kind == "settings":
            settings = {name: value for name, value in entry["values"].items() if name in _SETTINGS} | settings
        elif counts[kind] <= most.get(kind, 1):
            kept.append(_shorter(entry))
    return [{"entry": "settings", "values": settings}, *reversed(kept)]


def _thinned(entries: Sequence[Json], kind: str) -> list[Json]:
    """Merge the samples of a series of memory, from the first call on, into a few. Only the last keeps its limits."""
    samples = [entry for entry in entries if entry["entry"] == kind]
    samples = [sample for sample in samples[:-1] if sample["calls"] > samples[0]["calls"]] + samples[-1:]
    stride = len(samples) // _MOST_SAMPLES + 1
    thinned: list[Json] = []
    for end in range(len(samples), 0, -stride):
        merged = samples[max(0, end - stride) : end]
        sample = merged[-1] | {"least": min(each["least"] for each in merged)}
        if thinned:
            sample.pop("limits", None)
        thinned.append(sample)
    return [*(entry for entry in entries if entry["entry"] != kind), *reversed(thinned)]


def _shorter(entry: Json) -> Json:
    """Shorten the stacks and texts, and redact the answers, in an entry, or in a part of one."""
    if "readings" in entry:
        return redact_answers(entry)
    entry = dict(entry)
    if "frames" in entry:
        entry["frames"] = _telling_frames(entry["frames"])
    if "threads" in entry:
        threads = [thread for thread in entry["threads"] if thread["main"] or any(map(_is_users, thread["frames"]))]
        threads.sort(key=lambda thread: not thread["main"])
        entry["threads"] = [_shorter(thread) for thread in threads[:_MOST_THREADS]]
    if error := entry.get("error"):
        entry["error"] = _shorter(error)
    if "message" in entry:
        entry["message"] = entry["message"][:_MOST_CHARACTERS]
    if len(entry.get("traceback", "")) > _MOST_CHARACTERS:  # the log has the whole of it
        entry["traceback"] = "  ...\n" + entry["traceback"][-_MOST_CHARACTERS:].partition("\n")[2]
    return entry


def _telling_frames(frames: Sequence[Json]) -> list[Json]:
    """The user's frames, and the innermost few of libraries."""
    telling = [frame for depth, frame in enumerate(frames) if _is_users(frame) or depth < _MOST_LIBRARY_FRAMES]
    return telling[:_MOST_LISTED]


def _is_users(frame: Json) -> bool:
    return bool(frame.get("user", True))


# The tables


def _tables(entries: Sequence[Json], calls: Sequence[Fields], status: Sequence[Json]) -> list[Json]:
    """The entries that the calls and the status refer to, and the few that have no id. No sources."""
    ids: set[int | None] = set()
    for referrer in (*calls, *status):
        ids.update(referrer.get(field) for field in ("operation", "site", "group"))
    for entry in status:
        ids.update(entry.get("sites", ()))
    needed, without_id = [], []
    for entry in entries:
        if entry["entry"] == "source":
            continue
        if not entry.get("id"):
            without_id.append(entry)
        elif entry["id"] in ids:
            needed.append(_without_long_lists(entry))
    return needed + without_id[-_MOST_LISTED:]


def _without_long_lists(entry: Json) -> Json:
    """Leave out a program's listings, and most of what grows with the model or the job."""
    entry = {name: value for name, value in entry.items() if name not in LISTINGS}
    for name in ("arguments", "devices", "operands"):
        if len(entry.get(name, ())) > _MOST_LISTED:
            del entry[name]
    if collectives := entry.get("collectives"):
        later = [{"kind": each["kind"], "shape": each.get("shape", "")} for each in collectives[_MOST_LISTED:]]
        entry["collectives"] = [*collectives[:_MOST_LISTED], *later]
    return entry


def _sources(entries: Sequence[Json], needed: Sequence[Json]) -> list[Json]:
    """The redacted skeletons of the files from which the calls were made."""
    lines = defaultdict(set)
    for entry in needed:
        for frame in filter(_is_users, entry.get("frames", ())):
            lines[frame["file"]].add(frame["line"])
    sources = []
    for entry in entries:
        if entry["entry"] == "source" and entry["file"] in lines:
            sources.append(entry | {"text": skeleton(redact_source(entry["text"]), lines[entry["file"]])})
    return sources
