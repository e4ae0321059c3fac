"""Read the threads, frames and GIL of another process's interpreter, which runs on meanwhile."""

from __future__ import annotations

import functools
import os
import struct
import sys
from types import CodeType
from typing import NamedTuple

from allranks.rank.probes import interpreter
from allranks.verbose import tolerate

Place = tuple[str, int, str]  # file, line, function
Places = tuple[Place, ...]  # innermost first
_RawFrame = tuple[int, int, int]  # the addresses of its code, of the frame before it, and of its instruction

_WORD, _TWO_WORDS, _INT = struct.Struct("Q"), struct.Struct("QQ"), struct.Struct("i")
_GIL = struct.Struct("8xQi")  # its last holder, and whether it is held
_GIL_BYTES = 224  # with its conditions and mutexes
_TYPE_AT, _LENGTH_AT = 8, 16  # in an object
_COUNT_BITS = (1 << 48) - 1  # of an object's first word. Python 3.14 keeps flags above them.
_MOST_REFERENCES = (1 << 32) - 1
_INTERPRETER_AT = 16  # in PyThreadState, after the links to its two neighbours
_TAG_BITS = 0b11  # Python 3.14 keeps flags in a frame's pointer to its code
_STRING_KIND_AT = 32
_ASCII_AT, _UNICODE_AT = sys.getsizeof("") - 1, sys.getsizeof(chr(0x100)) - 4  # where a string's characters begin
_BYTES_AT = bytes.__basicsize__ - 1
_ENCODINGS = {1: "latin-1", 2: "utf-16", 4: "utf-32"}  # by the bytes of a character

_PAGE = 4096
_ATTEMPTS = 3
_MOST_FRAMES = 1000
_MOST_THREADS = 2000
_LONGEST_OBJECT = 1 << 20


class _Torn(Exception):
    """What was read makes no sense, as when a frame has gone while we followed it."""


class PythonThread(NamedTuple):
    ident: int  # as `threading.get_ident` gives it
    native_id: int
    state: int  # the address of its PyThreadState


class _Code(NamedTuple):
    file: str
    function: str
    first_line: int
    line_table: bytes


class RemotePython:
    """The interpreter of a process. A method whose reading fails gives an empty result.

    Args:
        pid: The process, which must run the same build of Python as this one.
        code_type: The address of its type of code objects.
        thread_state: That of any of its threads.

    Raises:
        OSError: If its memory may not be read.
        ValueError: If the layout of this build is unknown.
    """

    def __init__(self, pid: int, code_type: int, thread_state: int) -> None:
        frame_offsets = interpreter.frame_offsets()
        if frame_offsets is None:
            raise ValueError("the layout of Python's frames is unknown")
        self._frames, self._objects = frame_offsets, interpreter.object_offsets()
        self._memory = open(f"/proc/{pid}/mem", "rb", buffering=0)  # noqa: SIM115 (it is read as long as we live)
        self._fd = self._memory.fileno()
        self._code_type = code_type
        self._gil = self._word(thread_state + _INTERPRETER_AT) + self._objects.gil
        self._frame_layout = _layout_of_words(self._objects.code, frame_offsets.previous, frame_offsets.instruction)
        self._known_place = functools.lru_cache(maxsize=10_000)(self._describe_frame)
        self._known_stack = functools.lru_cache(maxsize=256)(self._describe_stack)

    def forget_code(self) -> None:
        """Read all code anew. Code is known by its address, which other code gets once it has been freed."""
        self._known_place.cache_clear()
        self._known_stack.cache_clear()

    def read(self, address: int, size: int) -> bytes:
        """Return so many bytes of the process's memory, or raise OSError."""
        data = self._read_up_to(address, size)
        if len(data) < size:
            raise OSError("the memory ends there")
        return data

    # Threads

    def threads(self, state: int) -> list[PythonThread]:
        """Return all threads, given the state of one."""
        found: dict[int, PythonThread] = {}
        pending = [state]
        with tolerate("list Python's threads", OSError):
            while pending and len(found) < _MOST_THREADS:
                state = pending.pop()
                if state and state not in found:
                    fields = self.read(state, self._objects.thread_ids + _TWO_WORDS.size)
                    ident, native_id = _TWO_WORDS.unpack_from(fields, self._objects.thread_ids)
                    found[state] = PythonThread(ident, native_id, state)
                    pending += _TWO_WORDS.unpack_from(fields)
        return list(found.values())

    def gil_holder(self, *, or_latest: bool = False) -> PythonThread | None:
        """Return the thread that holds the GIL. With `or_latest`, one that has released it last will do."""
        with tolerate("read who holds the GIL", OSError):
            state, is_held = _GIL.unpack(self.read(self._gil, _GIL.size))
            if is_held or or_latest:
                ident, native_id = _TWO_WORDS.unpack(self.read(state + self._objects.thread_ids, _TWO_WORDS.size))
                return PythonThread(ident, native_id, state)
        return None

    def is_in_gil(self, address: int) -> bool:
        return 0 <= address - self._gil < _GIL_BYTES

    # Frames

    def places(self, thread: PythonThread) -> Places:
        """Return where each of a thread's frames stands."""
        for _ in range(_ATTEMPTS):
            try:
                return self._known_stack(self._walk(thread.state))
            except (OSError, ValueError, struct.error, _Torn):  # too common on a busy thread for the log
                continue
        return ()

    def _walk(self, state: int) -> tuple[_RawFrame, ...]:
        """Follow a thread's frames. Most lie in a row, so pages are read whole."""
        if self._frames.cframe:
            state = self._word(state + self._frames.cframe)
        address = self._word(state + self._frames.current_frame)
        unpack = self._frame_layout.unpack_from
        pages: dict[int, bytes] = {}
        found = []
        for _ in range(_MOST_FRAMES):
            if not address:
                break
            start = address & -_PAGE
            if start not in pages:
                pages[start] = self._read_up_to(start, _PAGE + self._frame_layout.size)
            frame = unpack(pages[start], address - start)
            found.append(frame)
            address = frame[1]
        return tuple(found)

    def _describe_stack(self, frames: tuple[_RawFrame, ...]) -> Places:
        places, call = [], 0
        for code, _, instruction in reversed(frames):
            if place := self._known_place(code & ~_TAG_BITS, instruction, call):
                places.append(place)
                call = instruction
        return tuple(reversed(places))

    def _describe_frame(self, code: int, instruction: int, call: int) -> Place | None:
        """Return None for a frame that Python has put in for its own use, such as that of a call from C.

        `call` is the caller's instruction, and only a part of the cache's key. Other code that gets the address of
        this will hardly be called from the same place.
        """
        if self._word(code + _TYPE_AT) != self._code_type:
            if code - self._code_type == id(None) - id(CodeType):
                return None
            raise _Torn
        found = self._code(code)
        if found != self._code(code):  # it was freed meanwhile, and other code has taken its place
            raise _Torn
        if found.file in ("<shim>", "__init__"):
            return None
        line = _line_at(instruction - code - CodeType.__basicsize__, found.first_line, found.line_table)
        return found.file, line, found.function

    def _code(self, address: int) -> _Code:
        """Read a code object. A freed one looks the same, but any text of the user's may have replaced its names."""
        offsets, fields = self._objects, self.read(address, CodeType.__basicsize__)
        found = _Code(
            file=self._string(_WORD.unpack_from(fields, offsets.file)[0]),
            function=self._string(_WORD.unpack_from(fields, offsets.function)[0]),
            first_line=_INT.unpack_from(fields, offsets.first_line)[0],
            line_table=self._bytes(_WORD.unpack_from(fields, offsets.line_table)[0]),
        )
        # A freed object counts no references, or has the address of the next free block in their place.
        if not 0 < self._word(address) & _COUNT_BITS <= _MOST_REFERENCES:
            raise _Torn
        return found

    # Memory

    def _read_up_to(self, address: int, size: int) -> bytes:
        if not (0 < address < 2**62 and 0 <= size <= _LONGEST_OBJECT):
            raise OSError("no object is there")
        return os.pread(self._fd, size, address)

    def _word(self, address: int) -> int:
        return int.from_bytes(self.read(address, _WORD.size), sys.byteorder)

    def _bytes(self, address: int) -> bytes:
        return self.read(address + _BYTES_AT, self._word(address + _LENGTH_AT))

    def _string(self, address: int) -> str:
        length, flags = self._word(address + _LENGTH_AT), self._word(address + _STRING_KIND_AT)
        width, is_compact, is_ascii = flags >> 2 & 0b111, flags >> 5 & 1, flags >> 6 & 1
        if width not in _ENCODINGS or not is_compact:
            raise _Torn
        start = _ASCII_AT if is_ascii else _UNICODE_AT
        return self.read(address + start, length * width).decode(_ENCODINGS[width], "surrogatepass")


def _layout_of_words(*offsets: int) -> struct.Struct:
    """Return what unpacks the words at these rising offsets."""
    layout, end = "=", 0
    for offset in offsets:
        layout += f"{offset - end}xQ"
        end = offset + _WORD.size
    return struct.Struct(layout)


def _line_at(offset: int, first_line: int, line_table: bytes) -> int:
    """Return the line of the instruction at an offset. One that has none gets that of the instructions before it."""
    line = first_line
    for end, own_line in _lines(first_line, line_table):
        line = own_line or line
        if -2 <= offset < end:  # a frame that has yet to begin may stand just before its code
            return line
    raise _Torn


@functools.lru_cache(maxsize=256)
def _lines(first_line: int, line_table: bytes) -> list[tuple[int, int | None]]:
    """Have Python decode a table of lines, by giving it to a code object of ours."""
    code = _line_at.__code__.replace(co_firstlineno=first_line, co_linetable=line_table)
    return [(end, line) for _, end, line in code.co_lines()]
