"""Pick from a rank's trace the hashes that must be the same on its peers."""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from allranks.agent.entries import entries_in
from allranks.agent.to_storage.lookout.written import WrittenRecords
from allranks.rank.probes.jax.values.schedule import THOROUGH
from allranks.trace.changes import Change
from allranks.trace.entries.base import Entry, Part
from allranks.trace.entries.values import DigestRole, Digests
from allranks.trace.records import Flag, Kind, State, digest, extend

_BLOCK = 16  # collectives in a row, so that a sample holds each call of a short loop
_SAMPLE = 32  # collectives of one group, from one batch of changes


class Fact(NamedTuple):
    """Ranks that have a fact with the same key must have the same value. All four are hashes."""

    topic: int  # the same on the ranks that have the same keys
    subject: int  # the same for the facts that differ for one reason, such as those on one argument of a function
    key: int
    value: int


class _Hash(Part, frozen=True):
    """A `Digest` without its sketch, whose decoding would take longer than all the rest."""

    shape: str
    value: str
    index: int = 0
    shard: str = ""


class _Hashes(Entry, tag=Digests.__struct_config__.tag, frozen=True):
    """The fields of `Digests` that facts are made of."""

    group: int
    position: int
    signature: int
    number: int
    role: str = DigestRole.INPUT
    digests: tuple[_Hash, ...] = ()


def facts_in(changes: Sequence[Change]) -> Iterator[Fact]:
    for entry in entries_in(changes, _Hashes):
        if entry.role in (DigestRole.INPUT, DigestRole.RESULT):
            yield from _facts_on_values(entry)
    written = WrittenRecords(changes)
    for row in _sample_of_collectives(written):
        yield from _facts_on_call(written.at(row))


def _facts_on_values(entry: _Hashes) -> Iterator[Fact]:
    """Launches that check all weights have topics of their own, or the many others would push their facts out."""
    by_array: dict[int, list[_Hash]] = defaultdict(list)
    for each in entry.digests:
        by_array[each.index].append(each)
    program = extend(entry.signature, entry.role == DigestRole.RESULT)
    for index, shards in by_array.items():
        layout: tuple[str, ...] = ()
        if shards[0].shard:  # only the ranks with the same shards have anything to compare
            layout = (shards[0].shape, *(each.shard for each in shards))
        topic = _topic_of_values(entry.group, entry.number in THOROUGH, layout)
        # These are far cheaper than digests, and a model has thousands of arrays.
        subject = extend(program, index)
        value = zlib.crc32(" ".join([each.value for each in shards]).encode())
        yield Fact(topic, subject, extend(subject, entry.position), value)


@functools.lru_cache(maxsize=256)
def _topic_of_values(group: int, is_thorough: bool, layout: tuple[str, ...]) -> int:
    return digest("values", group, is_thorough, layout)


def _sample_of_collectives(written: WrittenRecords) -> Iterator[int]:
    """The rows of some collectives that have completed. One that hangs is for the timeout to find.

    They are chosen by their positions, so that ranks mostly choose the same, whenever their agents look.
    """
    by_group: dict[int, dict[int, int]] = defaultdict(dict)  # the row of each position
    columns = [written.column(name) for name in ("kind", "state", "group", "seq")]
    for row, (kind, state, group, position) in enumerate(zip(*columns)):
        if kind == Kind.COLLECTIVE and state == State.DONE:
            by_group[group][position] = row
    for rows in by_group.values():
        stride = 1 << ((len(rows) - 1) // _SAMPLE).bit_length()
        for position, row in rows.items():
            if position // _BLOCK % stride == 0:
                yield row
        yield rows[max(rows)]  # where the ranks pause or end


def _facts_on_call(record: dict[str, int]) -> Iterator[Fact]:
    """The running hash covers all earlier calls of the group, but not their element types."""
    if record["flags"] & Flag.BACKGROUND or record["tag"]:  # with other threads, only a diagnosis can pair the calls
        return
    topic = digest("calls", record["group"])
    yield Fact(topic, topic, digest(topic, record["seq"]), digest(record["chain"], record["signature"]))
    if record["element"]:
        subject = digest(topic, "element")
        yield Fact(topic, subject, digest(subject, record["seq"]), record["element"])
