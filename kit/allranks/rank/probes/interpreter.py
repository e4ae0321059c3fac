"""Where CPython keeps its threads, frames and GIL. Its own functions for reading them all need the GIL.

The MPI shim follows these offsets inside a rank, and the agent, which runs the same interpreter, from outside.
A build may have a layout of its own, so each process checks them, or finds them by looking at its own objects.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import sysconfig
import threading
from types import CodeType
from typing import NamedTuple

from allranks.verbose import tolerate

OWN_STATE = "PyGILState_GetThisThreadState"


class FrameOffsets(NamedTuple):
    """Where a thread's frames are, in bytes."""

    cframe: int  # in PyThreadState; 0 where that holds `current_frame` itself
    current_frame: int
    previous: int  # in _PyInterpreterFrame, as is the next
    instruction: int


class ObjectOffsets(NamedTuple):
    """Where the rest is that a reader in another process needs, in bytes."""

    code: int  # in _PyInterpreterFrame
    file: int  # in PyCodeObject, as are the next three
    function: int
    first_line: int
    line_table: int
    thread_ids: int  # in PyThreadState: Python's id of the thread, and then the kernel's
    gil: int  # from the start of PyInterpreterState, before which it lies in Python 3.11


_FRAME_OFFSETS = {
    (3, 11): FrameOffsets(56, 8, 48, 56),
    (3, 12): FrameOffsets(56, 0, 8, 56),
    (3, 13): FrameOffsets(0, 72, 8, 56),
    (3, 14): FrameOffsets(0, 72, 8, 56),
}
_CODE_IN_FRAME = 0 if sys.version_info >= (3, 12) else 32
_THREAD_STATE_BYTES = 200  # these structures are larger in every version
_INTERPRETER_BYTES = 32 << 10
_LARGEST_RUNTIME = 1 << 20


def own_thread_state() -> int:
    """The address of the calling thread's PyThreadState."""
    return _address_from(OWN_STATE)


def frame_offsets() -> FrameOffsets | None:
    """Those of this interpreter. None unless they prove right."""
    offsets = _FRAME_OFFSETS.get(sys.version_info[:2])
    if offsets is None or sys.maxsize < 2**32 or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None
    with tolerate("follow the offsets of Python's frames", OSError):
        if _lead_to_caller(offsets):
            return offsets
    return None


def object_offsets() -> ObjectOffsets:
    """Search this interpreter's objects for values that they are known to hold. Raises ValueError if one is missing."""
    code = object_offsets.__code__.replace(co_firstlineno=123_456_789, co_qualname="")
    fields = ctypes.string_at(id(code), CodeType.__basicsize__)
    thread_state = ctypes.string_at(own_thread_state(), _THREAD_STATE_BYTES)
    return ObjectOffsets(
        code=_CODE_IN_FRAME,
        file=fields.index(struct.pack("P", id(code.co_filename))),
        function=fields.index(struct.pack("P", id(code.co_name))),
        first_line=fields.index(struct.pack("i", code.co_firstlineno)),
        line_table=fields.index(struct.pack("P", id(code.co_linetable))),
        thread_ids=thread_state.index(struct.pack("LL", threading.get_ident(), threading.get_native_id())),
        gil=_gil_offset(),
    )


def _address_from(function: str) -> int:
    return int(ctypes.PYFUNCTYPE(ctypes.c_size_t)((function, ctypes.pythonapi))())


def _lead_to_caller(offsets: FrameOffsets) -> bool:
    """Whether the offsets lead from the thread's state, through this frame, to the instruction that has called it."""
    address = own_thread_state()
    steps = offsets if offsets.cframe else offsets[1:]
    reader, writer = os.pipe()  # it turns a wild address into an OSError
    try:
        for offset in steps:
            os.write(writer, ctypes.c_uint64.from_address(address + offset))
            address = int.from_bytes(os.read(reader, 8), sys.byteorder)
    finally:
        os.close(reader)
        os.close(writer)
    caller = sys._getframe(1)
    return bool(address == id(caller.f_code) + CodeType.__basicsize__ + caller.f_lasti)


def _gil_offset() -> int:
    """The GIL begins with the switch interval in microseconds, its last holder, and whether it is held."""
    runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    interpreter_at = _address_from("PyInterpreterState_Main") - runtime
    if not 0 < interpreter_at < _LARGEST_RUNTIME:
        raise ValueError("the main interpreter is no part of the runtime")
    held_by_us = struct.pack("LPi", round(sys.getswitchinterval() * 1e6), own_thread_state(), 1)
    return ctypes.string_at(runtime, interpreter_at + _INTERPRETER_BYTES).index(held_by_us) - interpreter_at
