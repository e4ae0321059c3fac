"""The lines of MPI4JAX_DEBUG=1, in every spelling that mpi4jax has had, gathered into each rank's latest calls."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from allranks.errors import AllranksError
from allranks.trace.records import ANY, NOBODY

MAX_RANKS = 16_384
KEPT = 131_072  # calls, of all ranks together

# No rank leaves one of these before all have entered it.
SYNCHRONISING = ("Allreduce", "Allgather", "Alltoall", "Barrier")
COLLECTIVES = (*SYNCHRONISING, "Bcast", "Gather", "Scatter", "Reduce", "Scan")

_N = "-?[0-9]{1,10}"
_ARGUMENTS = (
    rf"(?:-> {_N} )?with {_N} items",
    rf"\({_N} items(?:, root={_N})?\)",
    rf"(?:-> {_N} )?sending {_N}, receiving {_N} items",
    rf"<- {_N} \(tag {_N}, {_N} items\) / -> {_N} \(tag {_N}, {_N} items\)",
    rf"(?:->|<-) {_N} \(tag {_N}, {_N} items\)",
    rf"(?:->|<-) {_N} with tag {_N} and {_N} items",
)
# Anchored at neither end: ranks write into each other's lines, and launchers put labels before them.
_RECORD = re.compile(
    rf"r([0-9]{{1,9}}) \| (?:([A-Za-z0-9]{{4,16}}) \| )?MPI_({'|'.join(COLLECTIVES)}|Sendrecv|Send|Recv)"
    rf"(?: (START|DONE|done with code {_N}|returned error code {_N}))?(?: ({'|'.join(_ARGUMENTS)}))?"
)
_HEAD = re.compile(r"r[0-9]+ \| (?:[A-Za-z0-9]{8} \||MPI_)|^r[0-9]+(?: \|?| \| [A-Za-z0-9]{1,8} ?| \| )?$")


class Transfer(NamedTuple):
    sends: bool
    peer: int
    tag: int
    items: int


class Request(NamedTuple):
    """All that a log tells about a call's arguments."""

    name: str
    items: int | None = None  # None where the line that states it is lost
    root: int = NOBODY
    transfers: tuple[Transfer, ...] = ()

    def __str__(self) -> str:
        return f"MPI_{self.name}" + (f" of {self.items} items" if self.items else "")


@dataclass(slots=True, eq=False)
class Call:
    request: Request
    id: str
    start: int  # counts the records of its file; 0 where the first line is lost
    end: int = 0  # 0 without a "done" line
    code: int = 0
    paired: bool = True  # its spelling has a "done" line
    finished: bool = False  # seen or inferred


@dataclass
class History:
    """The calls written under one `rN`."""

    file: int
    calls: list[Call] = field(default_factory=list)
    forgotten: int = 0  # collectives that came before `calls`
    cut: bool = False  # it begins in the middle of a call
    interleaved: bool = False  # calls overlap, or come from several files

    @property
    def shared(self) -> bool:
        """Whether several processes write under this number, as they do with sub-communicators."""
        return self.interleaved or any(call.paired and not call.end for call in self.calls[-2:-1])


class Calls:
    def __init__(self) -> None:
        self.ranks: dict[int, History] = {}
        self.failures: dict[int, tuple[str, int]] = {}  # by rank: the MPI function and its error code
        self.files: set[int] = set()  # those with a record in them
        self.records = 0
        self.trimmed = False

    def read(self, text: str, file: int) -> None:
        if "MPI_" not in text:
            return
        for number, call_id, name, stage, arguments in _RECORD.findall(text):
            self.records += 1
            self.files.add(file)
            history = self.ranks.get(rank := int(number)) or self._add_rank(rank, file)
            if stage.startswith("returned"):  # on stderr, so perhaps in another file
                self.failures.setdefault(rank, (name, int(stage.rpartition(" ")[2])))
                continue
            calls = history.calls
            if history.file != file:
                history.file, history.interleaved = file, bool(calls)
            last = calls[-1] if calls else None
            open_call = last if last and last.paired and not last.end and last.id == call_id else None
            if stage and stage != "START":
                call = open_call or self._unexpected_end(history, call_id, _request(name, arguments))
                call.end, call.finished = self.records, True
                if stage != "done with code 0" and stage != "DONE":
                    call.code = int(stage.rpartition(" ")[2])
                    self.failures.setdefault(rank, (name, call.code))
            elif open_call and call_id:  # a "done" line that was broken after the name
                open_call.end, open_call.finished = self.records, True
            else:
                if last:
                    last.finished = True
                calls.append(Call(_request(name, arguments), call_id, self.records, paired=bool(call_id or stage)))
        self._trim()

    def _add_rank(self, rank: int, file: int) -> History:
        if rank >= MAX_RANKS:
            raise AllranksError(
                f"The log names rank {rank}, and at most {MAX_RANKS} ranks can be read. If that line is damaged, "
                "delete it; otherwise pass the lines of the lower ranks."
            )
        return self.ranks.setdefault(rank, History(file))

    def _unexpected_end(self, history: History, call_id: str, request: Request) -> Call:
        """The call of a "done" line that does not follow its own first line."""
        for call in reversed(history.calls[-64:]):
            if call.paired and not call.end and call.id == call_id:
                history.interleaved = True
                return call
        if history.calls:
            history.calls[-1].finished = True
        else:
            history.cut = True
        history.calls.append(Call(request, call_id, start=0))
        return history.calls[-1]

    def _trim(self) -> None:
        share = KEPT // max(1, len(self.ranks))
        for history in self.ranks.values():
            if len(history.calls) > share:
                history.forgotten += sum(call.request.name in COLLECTIVES for call in history.calls[:-share])
                del history.calls[:-share]
                self.trimmed = True


def is_torn(line: str) -> bool:
    """Whether a file's last line stops in the middle of a record."""
    heads = list(_HEAD.finditer(line))
    if not heads:
        return False
    record = _RECORD.match(line, heads[-1].start())
    if not record:
        return True
    rest = line[record.end() :].strip()
    if (record[4] or "").startswith("done"):
        return ")" not in rest
    if record[3] == "Barrier":
        return bool(rest) and "done with code".startswith(rest)
    return _request(record[3], record[5] or "").items is None and not (record[4] or "").startswith(("DONE", "ret"))


@functools.lru_cache(maxsize=4096)
def _request(name: str, arguments: str) -> Request:
    numbers = [int(digits) for digits in re.findall(_N, arguments)]
    if name == "Barrier":
        return Request(name, 0)
    if not numbers or any(abs(number) >= 2**31 for number in numbers):
        return Request(name)
    if name in COLLECTIVES:
        root = numbers.pop(0) if arguments.startswith("->") else numbers.pop() if "root" in arguments else NOBODY
        # What a scatter sends, and what a gather receives, counts on the root only.
        return Request(name, numbers[-1 if name == "Scatter" else 0], max(root, NOBODY))
    directions = {"Send": [True], "Recv": [False], "Sendrecv": [False, True]}[name]
    if len(numbers) != 3 * len(directions) or max(numbers[::3]) >= MAX_RANKS:
        return Request(name)
    # MPI libraries differ in the negative numbers that mean "any rank" and "no rank".
    transfers = tuple(
        Transfer(sends, peer if peer >= 0 else ANY, tag if tag >= 0 else ANY, items)
        for sends, peer, tag, items in zip(directions, numbers[::3], numbers[1::3], numbers[2::3])
        if peer >= 0 or not sends
    )
    return Request(name, numbers[2], NOBODY, transfers)
