"""What was seen of a job's processes from outside.

`readers.stacks` collects these facts for `Cell.sightings`, as `readers.logs` does from the stacks in a log, and
`diagnosis.sightings` judges them. A `Sighting` travels as JSON from the nodes of a Slurm job.
"""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass

import msgspec

from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.entries.nccl import NcclProcess, NcclStatus
from allranks.trace.entries.process import Thread

DETECTING_THE_CLUSTER = "in jax.distributed.initialize, detecting the cluster"
IN_A_PROGRAM = "in a compiled program"


class Stage(enum.IntEnum):
    """How far a process has come towards being a rank."""

    PYTHON = 0
    IMPORTED = 1  # it has loaded JAX
    JOINED = 2  # it has loaded MPI, or called jax.distributed.initialize


class Process(msgspec.Struct, frozen=True):
    pid: int
    host: str = ""
    started: float = 0
    stage: Stage = Stage.JOINED
    has_mpi: bool = False
    program: str = ""  # its script or module
    variables: dict[str, str] = {}  # those of its environment that a launcher sets
    given: int | None = None  # its position among the PIDs, if the user named it


class ThreadState(enum.Enum):
    HOST = "host"
    COMPILING = "compiling"
    POLLING = "polling"  # an MPI test or probe, which returns without a peer
    COMPUTING = "computing"  # a compiled program that keeps the CPU busy
    DEVICE = "device"  # waits for a compiled program, which may or may not communicate
    COLLECTIVE = "collective"
    MESSAGE = "message"
    STARTING = "starting"
    EXITING = "exiting"

    @property
    def is_wait(self) -> bool:
        return self not in (ThreadState.HOST, ThreadState.COMPILING, ThreadState.POLLING, ThreadState.COMPUTING)


class ThreadPlace(msgspec.Struct, frozen=True):
    """Where a thread is."""

    state: ThreadState
    what: str
    frames: tuple[Frame, ...] = ()  # innermost first
    native: tuple[str, ...] = ()  # the functions of the communication layer
    tracing: bool = False  # it is inside a function that JAX traces
    guessed: bool = False  # only the native stack could tell, and that was unreadable

    @property
    def line(self) -> Frame | None:
        return innermost_of_user(self.frames)


class Start(msgspec.Struct, frozen=True):
    """The arguments of a call of jax.distributed.initialize that has not returned."""

    coordinator: str
    size: int
    rank: int


class Sighting(msgspec.Struct, frozen=True):
    """One process, over the time that it was watched."""

    process: Process
    seconds: float
    place: ThreadPlace | None = None  # where it mostly was; None if no stack could be read
    failure: str = ""  # why not
    passed: frozenset[ThreadState] = frozenset()  # all that it was seen doing
    moved: bool = False
    ran: bool = False  # its thread woke up or spun, which a stuck one may do too
    may_loop: bool = False  # it ran, in a loop that would look the same in every pass
    busy: bool = False  # it used the CPU, and not merely to poll
    computes: bool = False  # the very thread that its peers may wait for did so, or XLA for it
    may_spin: bool = False  # or so it seems: inside its compiled program, MPI may use the CPU only to wait
    awaits_accelerator: bool = False  # which may be computing, or waiting
    may_go_on: bool = False  # its sleep or loop will end, or its other threads, its children or its files are busy
    stopped: bool = False
    ended: bool = False
    start: Start | None = None
    threads: tuple[Thread, ...] = ()
    sources: dict[str, str] = {}
    edited: tuple[str, ...] = ()  # the files among `sources` that are newer than the process
    nccl_process: NcclProcess | None = None
    nccl: NcclStatus | None = None

    # Only in a log, which has single stacks in place of a watch:
    dumps: int = 0  # how many in a row show this place, with no sign of progress between them
    has_gone_on: bool = False  # there is such a sign after the first of them, or it has been here before
    has_stayed: bool = False  # there was time for one: between several dumps, or on a timer, or until the job's end
    is_idle: bool = False  # its innermost frame is a wait, as for a queue, a lock or a result
    was_interrupted: bool = False  # the last is the traceback of Ctrl-C
    has_lost_peer: bool = False  # or that of an error in a collective, after a peer's Ctrl-C
    is_mixed: bool = False  # it may hold frames of another process

    @property
    def stayed_in_a_wait(self) -> bool:
        if self.place is None or self.moved:
            return False
        return self.place.state.is_wait


@dataclass(frozen=True)
class Sightings:
    """One watch of a job."""

    ranks: dict[int, Sighting]
    size: int
    numbering: str = ""  # how the ranks were numbered, if not by a launcher
    gaps: tuple[str, ...] = ()  # a sentence for each node that could not be watched
    covers_all_hosts: bool = False  # so a rank that was not found does not run

    @property
    def unseen(self) -> set[int]:
        return set(range(self.size)) - self.ranks.keys()

    @property
    def dumps(self) -> int:
        """The number of stacks in a row that a log has of each rank; 0 if the ranks were watched."""
        return min(seen.dumps for seen in self.ranks.values())

    @property
    def seconds(self) -> float:
        return max(seen.seconds for seen in self.ranks.values())

    @functools.cached_property
    def places(self) -> dict[int, ThreadPlace]:
        """The place of each rank whose stack was read."""
        return {rank: seen.place for rank, seen in self.ranks.items() if seen.place}
