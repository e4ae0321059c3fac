"""Read the status that NCCL's RAS service gives: as JSON from NCCL 2.28.7, and as text before. Its source has both."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from allranks.trace.entries.nccl import NcclAnswer, NcclCount, NcclMember

_MOST_EVEN = 256  # counts that are kept of one answer, of those on which all GPUs agree

_COMMUNICATOR = re.compile(r"(#[0-9]+-[0-9]+ \([0-9a-f]+\)) ")
_OPERATION = re.compile(r"Communicator ranks have different (\w+) operation counts")  # "collective" before 2.26
_LAUNCHED = re.compile(r"(?:([0-9]+) ranks have|Rank [0-9]+ has) (?:launched up to operation ([0-9]+)|not launched)")
_MEMBER = re.compile(r"GPU ([0-9]+).* managed by process ([0-9]+) on node (\S+)")
_SILENT = re.compile(r"Process ([0-9]+) on node (\S+) managing GPU")
# NCCL 2.28.9 leaves out the comma here in the entry of a missing rank.
_BEFORE_STATUS = re.compile(rb'(?<=[0-9])(?=\s+"status":)')


class _MissingStatus(msgspec.Struct):
    unresponsive: bool = False  # otherwise it answers, and has no such communicator
    considered_dead: bool = False


class _Rank(msgspec.Struct):
    host: str
    pid: int
    cuda_dev: int
    status: _MissingStatus
    collective_counts: dict[str, int] = {}


class _Communicator(msgspec.Struct):
    hash: str
    ranks: list[_Rank]
    missing_ranks: list[_Rank] = []
    secondary_hash: str = ""


class _Status(msgspec.Struct):
    communicators: list[_Communicator]


def from_json(data: bytes, pid: int) -> NcclAnswer:
    """Read the JSON form. Raises ValueError if it is damaged, or is not that of the job of process `pid`."""
    try:
        communicators = msgspec.json.decode(_BEFORE_STATUS.sub(b",", data), type=_Status).communicators
    except msgspec.DecodeError:
        raise ValueError("its answer cannot be read") from None
    counts: list[NcclCount] = []
    silent = []
    pids: set[int] = set()
    for communicator in communicators:
        counts += _counts_of(communicator)
        pids.update(rank.pid for rank in communicator.ranks)
        for rank in communicator.missing_ranks:
            if rank.status.unresponsive or rank.status.considered_dead:
                silent.append(NcclMember(rank.host, rank.pid))
    if pid not in pids:
        raise ValueError("its answer does not list the process that was asked")
    return _answer(counts, silent)


def _counts_of(communicator: _Communicator) -> Iterator[NcclCount]:
    name = f"{communicator.hash} {communicator.secondary_hash}".strip()
    by_operation: dict[str, dict[int, list[NcclMember]]] = defaultdict(lambda: defaultdict(list))
    for rank in communicator.ranks:
        for operation, launched in rank.collective_counts.items():
            by_operation[operation][launched].append(NcclMember(rank.host, rank.pid, rank.cuda_dev))
    for operation, by_count in by_operation.items():
        for launched, members in by_count.items():
            if len(by_count) > 1:
                yield NcclCount(name, operation, launched, len(members), tuple(members))
            elif launched:
                yield NcclCount(name, operation, launched, len(members))


def from_text(data: bytes) -> NcclAnswer:
    """Read the text form. It gives only counts that differ, and does not list the GPUs of a majority."""
    text = data.decode(errors="replace")
    if not text.startswith("NCCL version") or "\nWarnings\n" not in text:
        raise ValueError("its answer cannot be read")
    counts: list[NcclCount] = []
    communicator = operation = ""
    for line in text.splitlines():
        if heading := _COMMUNICATOR.match(line):
            communicator, operation = heading[1], ""
        elif differs := _OPERATION.search(line):
            operation = differs[1]
        elif launched := _LAUNCHED.search(line):
            counts.append(NcclCount(communicator, operation, int(launched[2] or 0), int(launched[1] or 1)))
        if operation and counts and (member := _MEMBER.search(line)):
            gpu, pid, host = member.groups()
            counts[-1] = replace(counts[-1], members=(*counts[-1].members, NcclMember(host, int(pid), int(gpu))))
    return _answer(counts, [NcclMember(host, int(pid)) for pid, host in _SILENT.findall(text)])


def _answer(counts: Sequence[NcclCount], silent: Sequence[NcclMember]) -> NcclAnswer:
    """Put the counts into an order that two answers share. All that differ are kept, since any may clear a rank."""
    ordered = sorted(counts, key=lambda count: (count.communicator, count.operation, count.launched))
    sizes = Counter((count.communicator, count.operation) for count in counts)
    uneven = [count for count in ordered if sizes[count.communicator, count.operation] > 1]
    even = [count for count in ordered if sizes[count.communicator, count.operation] == 1]
    return NcclAnswer((*uneven, *even[:_MOST_EVEN]), tuple(dict.fromkeys(silent)))
