"""The binary layout of a ring and its records. `rank/probes/native/ring.h` is the same layout in C."""

from __future__ import annotations

import hashlib
import struct
from typing import NamedTuple

FORMAT = 1
MAGIC = b"ALLRANKS"
CAPACITY = 65_536

RINGS = ("host.ring", "mpi.ring", "deep.ring")
TABLES = "tables.jsonl"
STATUS = "status.jsonl"
CLOCK = "clock"
TIMING = "timing"

# magic, format, record size, capacity, records ever written; then the control words.
HEADER = struct.Struct("<8sIIQQ")
HEADER_SIZE = 64
COUNT_AT = 24
HALT_AT = 32
GUARD_AT = 33
LOST_AT = 34  # set once the rank could not add to a journal
CELL_AT = 36
RELEASE_AT = 40

FIELDS = {
    "serial": "Q",  # counts this ring's records, from 1
    "start": "q",  # nanoseconds on the rank's own clock
    "entered": "q",  # when the guard let it go
    "end": "q",
    "group": "Q",
    "seq": "Q",  # position in the group, from 1
    "signature": "Q",  # a hash of all that the ranks must agree on
    "chain": "Q",  # a running hash of the group's earlier signatures
    "operation": "Q",
    "site": "Q",
    "count": "q",  # MPI elements, or the time limit of a barrier in milliseconds
    "cell": "I",
    "peer": "i",  # the other rank, or the root
    # Of a message. Of a collective from another thread, its position among those of all threads in this cell and group;
    # of one from the cell's own thread, how many of the earlier ones came from others.
    "tag": "i",
    "code": "i",
    "element": "I",  # a hash of an MPI element type; 0 matches any
    "thread": "I",
    # Of a MARK. An UNEVEN collective has the balance of its counts here. Any other call of the cell's own thread has
    # its number in the cell, from 1: among the launches of its function, or among the like MPI calls from its stack.
    "device": "i",
    "kind": "B",
    "state": "B",
    "flags": "H",
}
RECORD = struct.Struct("<" + "".join(FIELDS.values()))


def _offsets() -> dict[str, int]:
    offsets, offset = {}, 0
    for name, code in FIELDS.items():
        offsets[name] = offset
        offset += struct.calcsize("<" + code)
    return offsets


OFFSET = _offsets()

NOBODY = -1
ANY = -2
IN_ORDER = -3  # the diagnosis gives this tag to another thread's collective once it has found its place


# Plain integers, not enums: they are written on every launch and compared in NumPy arrays.
class Kind:
    COLLECTIVE = 1  # crosses processes: a JAX launch or an MPI collective
    LOCAL = 2  # a launch whose collectives stay in one process
    BARRIER = 3
    KEY = 4  # a wait for a key of the coordination service
    SEND = 5
    RECEIVE = 6
    TRACE = 7
    COMPILE = 8  # with a group and signature if the program spans ranks
    MARK = 9  # one collective inside a program, on one device (--deep)
    PROGRAM = 10  # a launch that holds mpi4jax calls, which have records of their own
    UNTRACED = 11  # an MPI call that may wait, though the trace cannot say for whom


# The calls in which a rank may wait for others.
WAITING_KINDS = (Kind.COLLECTIVE, Kind.LOCAL, Kind.BARRIER, Kind.KEY, Kind.SEND, Kind.RECEIVE, Kind.UNTRACED)


def _names_of(constants: type) -> dict[int, str]:
    return {value: name.lower() for name, value in vars(constants).items() if name.isupper()}


KIND_NAMES = _names_of(Kind)


class State:
    HELD = 1  # waits at the guard
    ENTERED = 2  # the caller is inside the call
    PENDING = 3  # the call has returned, and its work is in flight
    DONE = 4
    FAILED = 5
    REFUSED = 6  # stopped by the guard, or cancelled


STATE_NAMES = _names_of(State)


class Flag:
    BACKGROUND = 1  # not from the cell's thread
    TRACING = 2  # made while JAX traced a function
    LAUNCH = 4  # a JAX executable
    IN_PROGRAM = 8  # an MPI call from inside an executable
    RELEASABLE = 16  # may return before its peers arrive, so holding it can close a circle
    RELEASED = 32  # let through the guard early
    EITHER = 64  # one of several requests, of which one is enough
    PEEK = 128  # a probe, which leaves the message where it is, or a key that is read again
    INFERRED = 256  # its completion was deduced, not seen
    CHANGED = 512  # a send whose buffer changed before its request was complete
    UNEVEN = 1024  # an MPI collective with a count for each member
    TESTED = 2048  # a request that ended without a wait for it
    SHARED = 4096  # a compilation in which XLA waits for the other members, if it has anything to tune
    MATCHED = SHARED  # on a receive, since no bit is left: a probe that has taken a message for a later call
    ALONE = 8192  # such a compilation, after it was told not to wait for them
    CACHED = 16384  # a compilation of several ranks that the persistent cache answered
    ADDED = 1 << 15  # a barrier that allranks adds, and so none of the program's collectives


class Halt:
    FREEZE = 1  # cast no new votes
    CANCEL = 2  # and give up all waits


class Route(NamedTuple):
    """The way of a message: its communicator, and two ranks."""

    group: int
    source: int
    target: int


def flush_seconds(ranks: int) -> float:
    """How often each agent of a recorded job writes. A file server gets 2,000 flushes a second at most."""
    return max(1.0, ranks / 2000)


def digest(*parts: object) -> int:
    """An id that is the same on every rank for the same content."""
    hashed = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return max(1, int.from_bytes(hashed) >> 1)  # it fits a signed field, and 0 stands for none


def site_id(stack: int, site: int) -> int:
    """The id of a site, from the digests of its frames and of all of it. `stack_of` gives the former back."""
    return stack >> 32 << 32 | site & 0xFFFFFFFF


def stack_of(site: int) -> int:
    """What the ids of sites have in common that differ only in their operands."""
    return site >> 32


def extend(chain: int, signature: int) -> int:
    """Add a signature to a running hash."""
    return (chain * 0x100000001B3 + signature) & 0xFFFFFFFFFFFFFFFF


def slot_at(serial: int, capacity: int) -> int:
    """The offset of a record in its ring."""
    return HEADER_SIZE + (serial - 1) % capacity * RECORD.size
