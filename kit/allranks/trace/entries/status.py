"""All that a status journal can hold."""

from __future__ import annotations

from allranks.trace.entries.cells import Aftermath, Begin, Cut, End, Problem, Return
from allranks.trace.entries.memory import DeviceMemory, HostMemory, MemoryGains
from allranks.trace.entries.nans import Nan, NanMessage, NanResult
from allranks.trace.entries.nccl import NcclProcess, NcclStatus
from allranks.trace.entries.numbers import NumbersEntry
from allranks.trace.entries.process import (
    Death,
    Exit,
    Identity,
    MainThread,
    Message,
    Plan,
    ProcessState,
    Settings,
    Stack,
    Stop,
)
from allranks.trace.entries.startup import Backend, Child, Join
from allranks.trace.entries.timing import Timing
from allranks.trace.entries.values import Digests, Replicas, Values
from allranks.trace.entries.variables import Variables

StatusEntry = (
    Identity | Settings | Plan | Begin | Return | End | Cut | Stack | ProcessState | Death | Message | Values | Problem
    | Aftermath | Variables | Join | Exit | Stop | MainThread | Digests | Replicas | Nan | NanMessage | NanResult
    | Backend | Child | NcclProcess | NcclStatus | HostMemory | DeviceMemory | MemoryGains | Timing
    | NumbersEntry
)  # fmt: skip
