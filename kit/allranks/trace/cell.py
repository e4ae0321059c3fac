"""One cell as all ranks saw it: the input of every rule and view. A recorded job is a single cell."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from allranks.trace import records
from allranks.trace.entries.base import Frame
from allranks.trace.entries.cells import Error, Return
from allranks.trace.entries.memory import DeviceMemory, HostMemory, MemoryGains
from allranks.trace.entries.nans import Nan, NanMessage, NanResult
from allranks.trace.entries.nccl import NcclProcess, NcclStatus
from allranks.trace.entries.numbers import Inside, Profile, Rounding, SketchedFunction, Sketches
from allranks.trace.entries.process import (
    Death,
    Exit,
    Message,
    Plan,
    ProcessState,
    Stack,
    Stop,
)
from allranks.trace.entries.startup import UNKNOWN_POINT, Backend, Child, Join
from allranks.trace.entries.timing import Timing
from allranks.trace.entries.values import Digests, Replicas, Values
from allranks.trace.entries.variables import Variables
from allranks.trace.logged import Log
from allranks.trace.records import ANY, Flag, Kind, State
from allranks.trace.shapes import arrays_in, brief
from allranks.trace.sightings import Sightings
from allranks.trace.tables import Blind, Group, Operation, Site, Tables, called_name

EVENT = np.dtype([(name, "<" + code) for name, code in records.FIELDS.items()])
Events = npt.NDArray[np.void]
NO_EVENTS: Events = np.zeros(0, EVENT)


@dataclass(frozen=True, kw_only=True)
class EvidenceSource:
    """A kind of evidence, and what it can show. Rules and views ask what it shows, and not which kind it is."""

    name: str
    shows_calls: bool  # the collectives and messages of each rank, in order
    shows_types: bool  # their element types, reductions and communicators
    shows_times: bool  # when each began and ended
    shows_code: bool  # the lines on which ranks stand, and so what a rank does between its calls
    shows_ends: bool  # whether a rank has ended or still runs


TRACE = EvidenceSource(
    name="trace", shows_calls=True, shows_types=True, shows_times=True, shows_code=True, shows_ends=True
)
LOG = EvidenceSource(
    name="log", shows_calls=True, shows_types=False, shows_times=False, shows_code=False, shows_ends=False
)
STACKS = EvidenceSource(
    name="stacks", shows_calls=False, shows_types=False, shows_times=False, shows_code=True, shows_ends=False
)


@dataclass(frozen=True)
class RankNumbers:
    """What one rank stored under --numbers."""

    functions: Sequence[SketchedFunction] = ()
    calls: Sequence[Sketches] = ()
    roundings: Sequence[Rounding] = ()
    profiles: Sequence[Profile] = ()
    inside: Inside | None = None


@dataclass(frozen=True)
class Demonstration:
    """The plain-JAX script that `allranks diff` has written for one operation, and how it fared."""

    file: str = ""  # empty if there is none
    is_shown: bool = False  # its results differ
    outcome: str = ""  # by how much, or else why not


@dataclass(frozen=True)
class Pair:
    """The run that a cell is compared with, and what `allranks diff` has learnt by running the script again."""

    first: Cell
    is_of_script: bool = False  # `allranks diff` has made both runs, from one script
    nudged: Cell | None = None  # the first run, rounded otherwise
    again: tuple[Cell, Cell] | None = None  # both, up to the call that differs
    remarks: tuple[str, ...] = ()  # on the runs, such as on the files that they share
    unlike_start: str = ""  # how the second run went on from the first, so that no difference counts
    demonstration: Demonstration | None = None


@dataclass
class RankCell:
    """What one rank did in a cell."""

    rank: int
    events: Events  # of this cell, in order
    now: int  # the last moment that the evidence covers, on this rank's clock
    origin: int = 0  # when the cell began, on this rank's clock
    host: str = ""
    pid: int = 0
    earlier: Events = field(default_factory=lambda: NO_EVENTS)  # what is still of use from earlier cells
    returned: Return | None = None
    ended: bool = False  # its asynchronous work is over too
    death: Death | None = None
    condition: ProcessState | None = None  # set while it is stopped or unreachable
    stack: Stack | None = None  # the latest, unless the rank is known to have moved on
    passed_stack: Stack | None = None  # the latest, if it has moved on but its code still runs
    messages: tuple[Message, ...] = ()
    nccl_process: NcclProcess | None = None
    nccl: NcclStatus | None = None  # the latest
    settings: dict[str, str] = field(default_factory=dict)
    plans: tuple[Plan, ...] = ()
    digests: Sequence[Digests] = ()
    nan: Nan | None = None  # the latest
    nan_message: NanMessage | None = None
    nan_results: Sequence[NanResult] = ()
    numbers: RankNumbers | None = None
    host_memory: Sequence[HostMemory] = ()
    device_memory: Sequence[DeviceMemory] = ()
    memory_gains: Sequence[MemoryGains] = ()
    timing: Timing | None = None  # its agent's sums, which cover the whole cell
    variables: Variables | None = None  # as read after a finding
    overwritten: bool = False  # `events` lacks the cell's first records: the ring has lost them, or they are `unread`
    unread: int = 0  # older records that were passed over; a few from among them may stand before the tail in `events`
    torn: bool = False  # its last records are damaged, so that a missing call proves nothing
    damaged: bool = False  # some earlier ones are
    resumed: int = 0  # when it last went on after being suspended

    # Only in a recorded job or, as to its way out, in a script under `run`:
    joins: Mapping[str, Join] = field(default_factory=dict)  # by call
    backend: Backend | None = None
    children: Sequence[Child] = ()
    exit: Exit | None = None
    exited: Death | None = None  # the end of a process that had ended its work, which is no `death`
    stop: Stop | None = None
    restarted: bool = False  # a later process has taken this one's place in the job
    seconds_behind: float = 0.0  # by which its trace stops before the others'
    is_outdated: bool = False  # its snapshot is older than the others', and the next is not due yet

    @property
    def error(self) -> Error | None:
        return self.returned.error if self.returned else None

    @property
    def stopped(self) -> bool:
        return bool(self.returned and self.returned.stopped)

    @property
    def has_joined(self) -> bool:
        """Whether it has joined a job of several processes."""
        sizes = [join.size or 0 for join in self.joins.values() if join.state == "done"]
        return max(sizes, default=0) > 1

    @property
    def start_point(self) -> int | None:
        """Where it began to record, if that was after it had joined its job. See `Join`."""
        for join in self.joins.values():
            if join.start_point is not None:
                return join.start_point
        return None

    @property
    def may_lack_calls(self) -> bool:
        return any(join.may_lack_calls for join in self.joins.values())

    @property
    def may_still_run(self) -> bool:
        """Whether its trace is whole so far, and tells of no end."""
        if self.torn:
            return False
        return not self.ended and self.death is None

    @property
    def is_in_last_barrier(self) -> bool:
        return self.exit is not None and self.exit.is_last_barrier

    def seconds_since(self, time: int) -> float:
        """Return the seconds from `time` to now. A suspension starts every wait anew."""
        return max(0.0, (self.now - max(time, self.resumed)) / 1e9)


def have_common_start(ranks: Collection[RankCell]) -> bool:
    """Whether these count their calls from the same point of the program. Only `allranks.record()` can upset that."""
    if not any(seen.may_lack_calls for seen in ranks):
        return True
    points = {seen.start_point for seen in ranks}
    return len(points) == 1 and UNKNOWN_POINT not in points


@dataclass
class Cell:
    """What all ranks did in a cell, a job or a test, as far as its `source` shows."""

    number: int
    name: str
    size: int
    ranks: dict[int, RankCell]
    tables: Tables
    source: EvidenceSource = TRACE
    idle: frozenset[int] = frozenset()  # left out by --ranks
    damaged: frozenset[int] = frozenset()  # their stored files are; those that cannot be trusted are not in `ranks`
    guard: bool = False
    timeout: float | None = None
    recorded: bool = False  # by `allranks record`
    is_whole_program: bool = False  # no other cell can follow
    no_values: bool = False
    cut: str = ""  # why the cell was stopped: finding, timeout or interrupt
    values: tuple[Values, ...] = ()
    replicas: Mapping[int, Sequence[Replicas]] = field(default_factory=dict)  # up to this cell, of all ranks
    problems: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()  # sentences about evidence that was lost
    aftermath: str = ""  # the state in which the cell left the ranks
    log: Log | None = None  # what a log states besides the calls in `ranks`
    sightings: Sightings | None = None  # what was seen of the ranks besides their stacks
    dumped: Cell | None = None  # the stacks with which a log ends, as `peek` would have seen them
    pair: Pair | None = None  # set by `diff`, whose verdict is about the two runs
    read_whole: Callable[[], Cell] | None = None  # set where some records are `unread`

    @functools.cached_property
    def everyone(self) -> frozenset[int]:
        return frozenset(range(self.size))

    @functools.cached_property
    def has_common_start(self) -> bool:
        return have_common_start(self.ranks.values())

    @property
    def is_final(self) -> bool:
        """Whether there is no use in waiting for ranks that have not ended, since nothing more will be seen of them."""
        return bool(self.cut) or not self.source.shows_ends

    @property
    def in_notebook(self) -> bool:
        """Whether its user thinks in cells, and has magics. The phases of a marked test are named in angle brackets."""
        if self.is_whole_program or self.source is not TRACE:
            return False
        return not self.name.startswith("<")

    @functools.cached_property
    def untraced(self) -> frozenset[int]:
        """Ranks of which the trace cannot say how far they got."""
        whole = {rank for rank, seen in self.ranks.items() if not seen.torn}
        return self.everyone - whole - self.idle

    @property
    def unfinished(self) -> list[int]:
        """The ranks whose trace tells of no end: they still run, or the rest of it is lost."""
        if self.is_final:
            return []
        return [rank for rank, seen in self.ranks.items() if seen.may_still_run]

    def values_found(self, where: str) -> list[Values]:
        return [values for values in self.values if values.found == where]

    def is_blind(self, group: int) -> bool:
        return Blind(group, self.number) in self.tables.blind

    def call(self, rank: int, event: np.void) -> Call:
        fields: dict[str, Any] = dict(zip(records.FIELDS, event.item()))
        fields.update(group_id=fields["group"], operation_id=fields["operation"], site_id=fields["site"])
        fields["group"] = self.tables.group(fields["group_id"])
        fields["operation"] = self.tables.operation(fields["operation_id"])
        fields["site"] = self.tables.site(fields["site_id"])
        return Call(rank=rank, **fields)

    def calls(self, rank: int, events: Events) -> list[Call]:
        return [self.call(rank, event) for event in events]


@dataclass(slots=True)
class Call:
    """One record, with its ids looked up. `records.FIELDS` explains the fields."""

    rank: int
    serial: int
    start: int
    entered: int
    end: int
    group: Group
    group_id: int
    seq: int
    signature: int
    chain: int
    operation: Operation
    operation_id: int
    site: Site
    site_id: int
    count: int
    cell: int
    peer: int
    tag: int
    code: int
    element: int
    thread: int
    device: int
    kind: int
    state: int
    flags: int

    @property
    def frame(self) -> Frame | None:
        return self.site.frame

    @property
    def is_launch(self) -> bool:
        return bool(self.flags & Flag.LAUNCH)

    @property
    def is_background(self) -> bool:
        """Whether another thread than the cell's made it."""
        return bool(self.flags & Flag.BACKGROUND)

    @property
    def is_meeting(self) -> bool:
        """Whether all members of its group must make it."""
        return self.kind in (Kind.COLLECTIVE, Kind.BARRIER)

    @property
    def is_message(self) -> bool:
        return self.kind in (Kind.SEND, Kind.RECEIVE)

    @property
    def finished(self) -> bool:
        return self.state in (State.DONE, State.FAILED)

    @property
    def function(self) -> str:
        """The MPI function, or the name by which the user knows what was launched."""
        if self.is_launch:
            return called_name(self.operation, self.site)
        return self.operation.name

    @property
    def name(self) -> str:
        """The function that was launched, or the array that was passed."""
        operands = ", ".join(filter(None, self.site.operands))
        if not self.is_launch:
            return operands
        if "[" in operands or "." in operands:
            return f"{self.function}({operands})"
        return self.function

    @property
    def shape(self) -> str:
        operation = self.operation
        if operation.collectives:
            return operation.collectives[0].shape
        if self.site.shape and self._is_of_whole_array():
            return self.site.shape
        if operation.dtype:
            return f"{operation.dtype}[{self.count}]"
        return ""

    def _is_of_whole_array(self) -> bool:
        """Whether a message is just the array of its site. Both records of a Sendrecv have the one that is sent."""
        dtype = self.operation.dtype
        if not self.is_message or dtype in ("", "bytes", "b8"):
            return True
        arrays = [(own_dtype, math.prod(lengths)) for own_dtype, lengths in arrays_in(self.site.shape)]
        return arrays == [(dtype, self.count)]

    def describe(self, collective: int = 0) -> str:
        """Say what it is, such as `all-reduce f32[]` or `Bcast f32[3] root 1`.

        Of a program with several collectives, `collective` is the index of the one to show.
        """
        if self.site.label:
            return f"barrier {self.site.label!r}"
        if self.kind == Kind.COMPILE:
            return f"the compilation of {self.operation.name}"
        if self.operation.collectives:
            words = self._words_of_program(collective)
        else:
            words = [self.operation.name, self.shape, self.operation.reduction, *self._words_of_peers()]
        return " ".join(filter(None, words))

    def _words_of_program(self, collective: int) -> list[str]:
        others = len(self.operation.collectives) - 1
        shown = self.operation.collectives[min(collective, others)]
        words = [shown.kind, brief(shown.shape)]
        if shown.reduction != "sum":
            words.append(shown.reduction)
        if others:
            words.append(f"(+{others} more)")
        return words

    def _words_of_peers(self) -> list[str]:
        words = []
        if self.is_message:
            direction = "to" if self.kind == Kind.SEND else "from"
            peer = "any rank" if self.peer == ANY else f"rank {self.peer}"
            words.append(f"{direction} {peer}")
            if self.tag != ANY:
                words.append(f"tag {self.tag}")
        elif self.peer >= 0:
            words.append(f"root {self.peer}")
        if self.kind != Kind.BARRIER and self.group.name not in ("", "world"):
            words.append(f"on {self.group.name}")
        return words
