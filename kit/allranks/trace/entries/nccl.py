"""What NCCL's RAS service says of a job."""

from __future__ import annotations

from allranks.trace.entries.base import Entry, Part, Time


class NcclProcess(Entry, tag="nccl_process", frozen=True):
    """How NCCL's RAS service, which listens in the rank, would name it."""

    time: Time
    pid: int  # within its container
    addresses: tuple[str, ...] = ()  # on which it listens


class NcclMember(Part, frozen=True):
    host: str  # an IP address
    pid: int
    gpu: int | None = None  # None for the whole process


class NcclCount(Part, frozen=True):
    """Those GPUs of a communicator that have launched as many collectives of one kind."""

    communicator: str
    operation: str  # such as AllReduce
    launched: int
    size: int  # the number of those GPUs
    members: tuple[NcclMember, ...] = ()  # none where all GPUs agree, or where NCCL does not list them


class NcclAnswer(Part, frozen=True):
    counts: tuple[NcclCount, ...] = ()  # in the order of communicator, operation and `launched`
    silent: tuple[NcclMember, ...] = ()


class NcclStatus(Entry, tag="nccl_status", frozen=True):
    """What the RAS service in this rank said of the whole job, in two queries."""

    time: Time
    answers: tuple[NcclAnswer, ...] = ()
    seconds: float = 0  # between them
    failure: str = ""  # why there are none
