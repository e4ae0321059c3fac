"""The few facts that a rank keeps up to date in shared memory, so that its agent can sample it."""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

FILE = "vitals"  # among the descriptors that an agent inherits; it is no part of a stored trace

LAYOUT = struct.Struct("=6Q??")
COLLECTING_AT = 48


class Vitals(NamedTuple):
    """A rank's main thread is the one that runs the user's code. Threads are known by their `threading.get_ident`."""

    thread: int  # the main one; 0 between cells
    native_thread: int  # the kernel's id for it
    thread_state: int  # the address of its PyThreadState
    code_type: int  # the address of the type of code objects
    cell: int
    compiling: int  # a thread in which JAX traces, lowers or compiles; or 0
    is_collecting: bool  # garbage, in any thread


def word_of(field: str) -> int:
    """The position of a field, in words of eight bytes."""
    return Vitals._fields.index(field)


def read_vitals(fd: int) -> Vitals:
    *fields, _ = LAYOUT.unpack(os.pread(fd, LAYOUT.size, 0))  # the last byte is the writer's to spoil
    return Vitals(*fields)
