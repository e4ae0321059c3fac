"""The entries of the tables journal, which say what the ids in records stand for.

As in `entries`, tags and field names are part of the trace format, and a new field needs a default.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import msgspec

from allranks import ranges
from allranks.trace.entries.base import CellNumber, Entry, Frame, Part

NEAREST_FRAMES = 6  # of the user's, kept for a site that lacks its whole stack


class Site(Entry, tag="site", frozen=True):
    """Where a call was made, and on what."""

    frames: tuple[Frame, ...] = ()  # the user's, innermost first
    operands: tuple[str, ...] = ()  # such as grads['bias']; empty where unknown
    label: str = ""  # the name given to sync_global_devices
    call: str = ""  # the mpi4jax operation
    shape: str = ""  # the operand of an MPI call, such as f32[3,4]
    # Under jax_debug_nans: the errors for which JAX runs this call again, innermost first.
    replays: tuple[str, ...] = ()
    # The stack with its libraries and qualified names, as `stacks.telling_frames` leaves it. A library's frame has
    # no code, and its file is relative to where it is installed.
    whole: tuple[Frame, ...] = ()
    jax_function: str = ""  # the one that was called, such as process_allgather; none for a jitted function
    callee: str = ""  # otherwise, the name by which the user's line calls what it calls

    @property
    def stack(self) -> tuple[Frame, ...]:
        """All frames that are known, innermost first."""
        return self.whole or self.frames

    @property
    def frame(self) -> Frame | None:
        return next(iter(self.frames), None)


PAIRWISE = ("collective-permute", "send", "recv")  # the kinds whose groups are pairs of a source and a target
MOST_COLLECTIVES = 2000  # listed for one program


class Collective(Part, frozen=True):
    """One collective instruction of a compiled program."""

    kind: str
    shape: str = ""
    reduction: str = ""
    groups: str = ""  # the ranks that meet, such as "0-1 | 2-3"
    context: str = ""  # enclosing loops and branches, in words that `diagnosis.traffic.tally` reads
    frame: Frame | None = None  # within the jitted function
    axes: tuple[str, ...] = ()  # of the mesh; empty where unknown
    whole: bool = False  # an all-gather whose result is a whole array, not a larger shard of one
    kernel: str = ""  # the target of a custom call that communicates; how much, and with whom, is unknown


class Operation(Entry, tag="operation", frozen=True):
    """What a record did: a program, an MPI function, a barrier or a compilation."""

    name: str = "?"
    collectives: tuple[Collective, ...] = ()
    dtype: str = ""
    reduction: str = ""
    program: int = 0  # a hash of the instructions and devices, without source locations
    arguments: tuple[str, ...] = ()
    devices: tuple[int, ...] = ()
    text: str = ""  # the instructions, packed by `trace.packing`
    locations: str = ""  # the source locations compiled into it, packed likewise
    reason: str = ""  # why a function was traced or compiled again
    user: bool = False  # a function of the user's own
    definition: Frame | None = None  # of a compiled function that the user wrote or called, unless it is JAX's own
    is_new: bool = False  # this function object has not been compiled before
    tuning: int = 0  # on GPUs, where `program` leaves out what tuning chose: a hash that includes it
    outline: int = 0  # on GPUs, a hash of only the devices, the arguments' shapes and the collectives
    is_deserialised: bool = False  # on GPUs, so that `program` is of compiled instructions, and not of lowered ones
    unseen: tuple[str, ...] = ()  # the targets of a program's custom calls of which it is unknown if they communicate


LISTINGS = ("text", "locations")  # the fields of an `Operation` that can be megabytes long


def argument_name(operation: Operation, index: int) -> str:
    """The name of one of the inputs that a program uses, such as `params['kernel']`."""
    arguments = [each for each in operation.arguments if not each.endswith(": token[] on each device")]
    if 0 <= index < len(arguments):
        return arguments[index].rpartition(": ")[0]
    return f"input {index}"


def bare_name(function: str) -> str:
    """A function's name as Python and XLA agree on it. XLA spells `<lambda>` as `_lambda`."""
    return function.strip("_<>")


_NAMELESS = ("lambda", "fun", "identity_fn", "unknown", "unnamed_function", "unnamed_wrapped_function", "wrapper")


def called_name(program: Operation, site: Site) -> str:
    """The name by which the user knows a launch: that of the function which was called, not of one that this jits."""
    if site.jax_function:
        return site.jax_function
    if site.callee and bare_name(program.name) in _NAMELESS:
        return site.callee
    return program.name


class Group(Entry, tag="group", dict=True, frozen=True):
    ranks: str = ""
    name: str = ""  # a communicator's or a barrier's

    def __post_init__(self) -> None:
        _ = self.members  # raises ValueError for a damaged list

    @functools.cached_property
    def members(self) -> frozenset[int]:
        if not self.ranks:
            return frozenset()
        return ranges.parse(self.ranks)


class Source(Entry, tag="source", frozen=True):
    file: str
    text: str


class Blind(Entry, tag="blind", frozen=True):
    """A communicator that carries, in one cell, messages which are not traced, so that its counts prove nothing."""

    group: int
    cell: CellNumber


class Counts(Entry, tag="counts", frozen=True):
    """The bytes that a rank sends to each member in a collective such as Alltoallv, and expects from each."""

    group: int
    rank: int
    balance: int  # as in the records of such calls
    sent: dict[int, int] = msgspec.field(default_factory=dict)  # by rank in the world; empty parts are left out
    expected: dict[int, int] = msgspec.field(default_factory=dict)
    sent_type: str = ""
    expected_type: str = ""


class Misuse(Entry, tag="misuse", frozen=True):
    """A mistake within one rank's own MPI call. `given` and `other` depend on its kind.

    declared: an array's dtype, and the datatype named for it.
    types, sizes: what a collective sends, and what it receives.
    shared: the name of an earlier receive, which was open with this one on the same memory.
    """

    rank: int
    cell: CellNumber
    kind: str
    call: str
    given: str = ""
    other: str = ""
    site: int = 0
    earlier_site: int = 0
    group: int = 0  # if set, it is a mistake only where all members of this group make it


class Constants(Entry, tag="constants", frozen=True):
    """What is baked into a program of several ranks. Its launches need not be traced, but its compilation is."""

    signature: int  # as in the record of that compilation
    rest: int  # a hash of the program without them
    values: str  # a line for each, such as `i32[] 7`, packed by `trace.packing`


TableEntry = Operation | Site | Group | Source | Blind | Counts | Misuse | Constants


@dataclass
class Tables:
    """All entries of the tables journals. The ranks share them, since ids are hashes of their content."""

    operations: dict[int, Operation] = field(default_factory=dict)
    sites: dict[int, Site] = field(default_factory=dict)
    groups: dict[int, Group] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    blind: set[Blind] = field(default_factory=set)
    counts: dict[tuple[int, int, int], Counts] = field(default_factory=dict)  # by group, rank and balance
    misuses: list[Misuse] = field(default_factory=list)  # each rank's in their order
    constants: dict[int, Constants] = field(default_factory=dict)  # by signature

    def copy(self) -> Tables:
        return Tables(**{name: table.copy() for name, table in vars(self).items()})

    # These three give a blank entry for an unknown id, as in a damaged trace.

    def operation(self, key: int) -> Operation:
        return self.operations.get(key) or Operation()

    def site(self, key: int) -> Site:
        return self.sites.get(key) or Site()

    def group(self, key: int) -> Group:
        return self.groups.get(key) or Group()

    def add(self, entry: TableEntry, key: int) -> None:
        match entry:
            case Operation():
                self.operations[key] = entry
            case Site():
                self.sites[key] = entry
            case Group():
                self.groups[key] = entry
            case Source():
                self.sources[entry.file] = entry.text
            case Blind():
                self.blind.add(entry)
            case Counts():
                self.counts[entry.group, entry.rank, entry.balance] = entry
            case Misuse():
                self.misuses.append(entry)
            case Constants():
                self.constants[entry.signature] = entry
