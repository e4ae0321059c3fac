"""The table of MPI's calls: what each does, whom it waits for, and what its buffers hold.

Calls have the names that mpi4py gives them. The probes choose from this table what to wrap, and the readers and the
diagnosis look up the names that they meet. The C shim has its own list, which a test compares with this one.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


class Purpose(enum.Enum):
    """What a call is for."""

    INIT = enum.auto()
    FINALIZE = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()
    EXCHANGE = enum.auto()  # a send and a receive in one
    PROBE = enum.auto()
    COLLECTIVE = enum.auto()  # on the program's data, or a barrier
    START = enum.auto()  # of persistent requests
    WAIT = enum.auto()
    TEST = enum.auto()
    PUT = enum.auto()  # into another rank's window
    WRITE = enum.auto()  # to a file, without the other ranks
    SHARED = enum.auto()  # any other work on a communicator, file or window for which it may need other ranks


class Form(enum.Enum):
    BLOCKING = enum.auto()  # Bcast
    NONBLOCKING = enum.auto()  # Ibcast
    PERSISTENT = enum.auto()  # Bcast_init


class MayLeave(enum.IntEnum):
    """Who may return from a collective before all have entered it. The numbers are those of the C shim."""

    NOBODY = 0
    ROOT = 1
    OTHERS = 2  # all but the root
    ANYONE = 3


class Layout(enum.Enum):
    """What a buffer of a collective holds."""

    ABSENT = enum.auto()
    WHOLE = enum.auto()  # one block
    EQUAL = enum.auto()  # a block of the same size for each peer
    UNEVEN = enum.auto()  # a block for each peer, with its own count
    TYPED = enum.auto()  # a block for each peer, with its own count and datatype


@dataclass(frozen=True)
class MpiCall:
    """One form of one of MPI's functions."""

    name: str  # such as Igatherv
    base: str  # the name of its blocking form, such as Gatherv
    purpose: Purpose
    owner: str = "Comm"  # the class in mpi4py, or its base class; empty where it is no method
    form: Form = Form.BLOCKING
    is_common: bool = False  # of the SHARED calls: ordinary programs make it, and wait in it
    # The rest is for collectives.
    may_leave: MayLeave = MayLeave.ANYONE
    sends: Layout = Layout.WHOLE
    receives: Layout = Layout.WHOLE
    reduces: bool = False

    @property
    def is_rooted(self) -> bool:
        return self.may_leave in (MayLeave.ROOT, MayLeave.OTHERS)

    @property
    def is_among_neighbours(self) -> bool:
        return self.base.startswith("Neighbor_")

    @property
    def moves_data(self) -> bool:
        """Whether it is a message or a collective. A barrier counts."""
        return self.purpose in (Purpose.SEND, Purpose.RECEIVE, Purpose.EXCHANGE, Purpose.COLLECTIVE)

    @property
    def sends_data(self) -> bool:
        """Whether its first argument is data for other ranks."""
        if self.purpose is Purpose.COLLECTIVE:
            return self.sends is not Layout.ABSENT
        return self.purpose in (Purpose.SEND, Purpose.EXCHANGE, Purpose.PUT)

    @property
    def hands_over(self) -> bool:
        """Whether it gives other ranks something without waiting for all of them."""
        if self.form is Form.PERSISTENT:
            return False
        return self.purpose in (Purpose.SEND, Purpose.EXCHANGE, Purpose.START, Purpose.PUT, Purpose.WRITE)

    @property
    def awaits_completion(self) -> bool:
        """Whether it returns only when its work with other ranks is done. Rare SHARED calls are left out."""
        if self.form is not Form.BLOCKING:
            return False
        return self.moves_data or self.purpose is Purpose.WAIT or self.is_common


def _rows(names: str, purpose: Purpose, *forms: Form, **properties: Any) -> Iterator[MpiCall]:
    """Make a row for each of the names in its blocking form, and for each of its other `forms`."""
    for name in names.split():
        call = MpiCall(name, name, purpose, **properties)
        yield call
        if Form.NONBLOCKING in forms:
            prefix = "R" if call.owner == "Win" else "I"
            yield dataclasses.replace(call, name=prefix + name.lower(), form=Form.NONBLOCKING)
        if Form.PERSISTENT in forms:
            yield dataclasses.replace(call, name=name + "_init", form=Form.PERSISTENT)


def _collective(names: str, may_leave: MayLeave, sends: Layout, receives: Layout) -> Iterator[MpiCall]:
    return _rows(names, Purpose.COLLECTIVE, *Form, may_leave=may_leave, sends=sends, receives=receives)


def _reduction(names: str, may_leave: MayLeave, sends: Layout = Layout.WHOLE) -> Iterator[MpiCall]:
    return _rows(names, Purpose.COLLECTIVE, *Form, may_leave=may_leave, sends=sends, reduces=True)


def _shared(owner: str, names: str, *forms: Form, is_common: bool = False) -> Iterator[MpiCall]:
    return _rows(names, Purpose.SHARED, *forms, owner=owner, is_common=is_common)


CALLS: tuple[MpiCall, ...] = (
    *_rows("Init Init_thread", Purpose.INIT, owner=""),
    *_rows("Finalize", Purpose.FINALIZE, owner=""),
    # Messages
    *_rows("Send Bsend Rsend Ssend", Purpose.SEND, *Form),
    *_rows("Recv", Purpose.RECEIVE, *Form),
    *_rows("Mrecv", Purpose.RECEIVE, owner=""),
    *_rows("Sendrecv Sendrecv_replace", Purpose.EXCHANGE, Form.NONBLOCKING),
    *_rows("Probe Mprobe", Purpose.PROBE, Form.NONBLOCKING),
    *_rows("Probe", Purpose.PROBE, Form.NONBLOCKING, owner="Message"),
    # Collectives
    *_collective("Barrier", MayLeave.NOBODY, Layout.ABSENT, Layout.ABSENT),
    *_collective("Bcast", MayLeave.ROOT, Layout.WHOLE, Layout.ABSENT),
    *_collective("Scatter", MayLeave.ROOT, Layout.EQUAL, Layout.WHOLE),
    *_collective("Scatterv", MayLeave.ROOT, Layout.UNEVEN, Layout.WHOLE),
    *_collective("Gather", MayLeave.OTHERS, Layout.WHOLE, Layout.EQUAL),
    *_collective("Gatherv", MayLeave.OTHERS, Layout.WHOLE, Layout.UNEVEN),
    *_collective("Allgather", MayLeave.NOBODY, Layout.WHOLE, Layout.EQUAL),
    *_collective("Allgatherv", MayLeave.NOBODY, Layout.WHOLE, Layout.UNEVEN),
    *_collective("Alltoall", MayLeave.NOBODY, Layout.EQUAL, Layout.EQUAL),
    *_collective("Alltoallv", MayLeave.ANYONE, Layout.UNEVEN, Layout.UNEVEN),
    *_collective("Alltoallw", MayLeave.ANYONE, Layout.TYPED, Layout.TYPED),
    *_collective("Neighbor_allgather", MayLeave.ANYONE, Layout.WHOLE, Layout.EQUAL),
    *_collective("Neighbor_allgatherv", MayLeave.ANYONE, Layout.WHOLE, Layout.UNEVEN),
    *_collective("Neighbor_alltoall", MayLeave.ANYONE, Layout.EQUAL, Layout.EQUAL),
    *_collective("Neighbor_alltoallv", MayLeave.ANYONE, Layout.UNEVEN, Layout.UNEVEN),
    *_collective("Neighbor_alltoallw", MayLeave.ANYONE, Layout.TYPED, Layout.TYPED),
    *_reduction("Reduce", MayLeave.OTHERS),
    *_reduction("Allreduce", MayLeave.NOBODY),
    *_reduction("Reduce_scatter", MayLeave.NOBODY, sends=Layout.UNEVEN),
    *_reduction("Reduce_scatter_block", MayLeave.NOBODY, sends=Layout.EQUAL),
    *_reduction("Scan Exscan", MayLeave.ANYONE),
    # Requests
    *_rows("Wait Waitall Waitany Waitsome", Purpose.WAIT, owner="Request"),
    *_rows("Test Testall Testany Testsome", Purpose.TEST, owner="Request"),
    *_rows("Start Startall", Purpose.START, owner="Prequest"),
    # Communicators
    *_shared("Comm", "Dup", Form.NONBLOCKING, is_common=True),
    *_shared("Comm", "Clone Split Split_type Create Create_cart", is_common=True),
    *_shared("Comm", "Dup_with_info Shrink", Form.NONBLOCKING),
    *_shared("Comm", "Create_graph Create_dist_graph Create_dist_graph_adjacent Sub"),
    *_shared("Comm", "Create_group Create_from_group Create_from_groups Create_intercomm Merge"),
    *_shared("Comm", "Spawn Spawn_multiple Accept Connect Join Disconnect"),
    *_shared("Comm", "Set_info Flush_buffer Detach_buffer Agree"),
    # Files
    *_rows("Write Write_at Write_shared", Purpose.WRITE, Form.NONBLOCKING, owner="File"),
    *_shared("File", "Open Close", is_common=True),
    *_shared("File", "Read_all Read_at_all Write_all Write_at_all", Form.NONBLOCKING, is_common=True),
    *_shared("File", "Read_shared", Form.NONBLOCKING),
    *_shared("File", "Read_ordered Write_ordered Seek_shared Get_position_shared"),
    *_shared("File", "Read_all_begin Read_at_all_begin Read_ordered_begin"),
    *_shared("File", "Read_all_end Read_at_all_end Read_ordered_end"),
    *_shared("File", "Write_all_begin Write_at_all_begin Write_ordered_begin"),
    *_shared("File", "Write_all_end Write_at_all_end Write_ordered_end"),
    *_shared("File", "Sync Preallocate Set_size Set_view Set_info Set_atomicity"),
    # Windows
    *_rows("Put Accumulate Get_accumulate", Purpose.PUT, Form.NONBLOCKING, owner="Win"),
    *_rows("Test", Purpose.TEST, owner="Win"),
    *_shared("Win", "Create Fence Wait", is_common=True),
    *_shared("Win", "Create_dynamic Allocate Allocate_shared Free Set_info Start Complete"),
    *_shared("Win", "Lock Unlock Lock_all Unlock_all Flush Flush_all Flush_local Flush_local_all"),
)

# mpi4jax has these calls alone. They are also the only ones in its debug lines.
MPI4JAX = (
    "Allgather", "Allreduce", "Alltoall", "Barrier", "Bcast", "Gather", "Recv", "Reduce", "Scan", "Scatter", "Send",
    "Sendrecv",
)  # fmt: skip


def _index(calls: Iterable[MpiCall]) -> dict[str, MpiCall]:
    by_name: dict[str, MpiCall] = {}
    for call in calls:
        by_name.setdefault(call.name, call)
    return by_name


_BY_NAME = _index(CALLS)
_BY_METHOD = {(call.owner, call.name): call for call in CALLS}


def find(name: str) -> MpiCall | None:
    """Look up a name as a trace, a log or a stack has it. Where classes share the name, the first in the table counts.

    mpi4py's methods for Python objects, such as `bcast`, give their function. So does `persistent Bcast`, which is
    how the shim records each start of a persistent request.
    """
    return _BY_NAME.get(name.removeprefix("persistent ").capitalize())


def find_method(cls: type, name: str) -> MpiCall | None:
    """Look up a method of one of mpi4py's classes."""
    for base in cls.__mro__:
        if call := _BY_METHOD.get((base.__name__, name.capitalize())):
            return call
    return None


def has_purpose(name: str, purpose: Purpose) -> bool:
    """Whether `name` is that of a call of MPI's with this purpose."""
    call = find(name)
    return call is not None and call.purpose is purpose


def who_may_leave(name: str) -> MayLeave:
    """Who may return from the collective of this name before all have entered it."""
    call = find(name)
    if call is None:
        return MayLeave.ANYONE
    return call.may_leave


def is_form_of(name: str, base: str) -> bool:
    """Whether `name` is `base` in any of its forms, as `Ibarrier` and `barrier` are forms of `Barrier`."""
    call = find(name)
    return call is not None and call.base == base
