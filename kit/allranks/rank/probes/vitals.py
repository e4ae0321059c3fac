"""Tell the agent what it cannot see from outside: which thread to sample, and when it compiles or collects garbage."""

from __future__ import annotations

import gc
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import CodeType

from allranks.protocol.vitals import COLLECTING_AT, LAYOUT, word_of
from allranks.rank.probes import interpreter
from allranks.rank.probes.patching import Patches
from allranks.trace.writing.live import anonymous_file

_THREAD, _COMPILING = word_of("thread"), word_of("compiling")

_writers: weakref.WeakSet[VitalsWriter] = weakref.WeakSet()


class VitalsWriter:
    """Keeps this process's `Vitals` up to date."""

    def __init__(self) -> None:
        self.fd = anonymous_file()
        os.ftruncate(self.fd, LAYOUT.size)
        memory = mmap.mmap(self.fd, 0)
        self._words = memoryview(memory)[:COLLECTING_AT].cast("Q")
        self._on_collection = _collection_callback(memory)
        _writers.add(self)

    def install(self, patches: Patches) -> None:
        gc.callbacks.append(self._on_collection)
        patches.on_undo(self.detach)

    def follow_this_thread(self, cell: int) -> None:
        """Have the calling thread sampled from now on."""
        words = self._words
        words[word_of("native_thread")] = threading.get_native_id()
        words[word_of("thread_state")] = interpreter.own_thread_state()
        words[word_of("code_type")] = id(CodeType)
        words[word_of("cell")] = cell
        words[_COMPILING] = 0
        words[_THREAD] = threading.get_ident()  # last, since the agent goes by it

    def end_cell(self) -> None:
        self._words[_THREAD] = 0

    def note_compiling(self, thread: int, is_compiling: bool) -> None:
        if is_compiling:
            self._words[_COMPILING] = thread
        elif self._words[_COMPILING] == thread:
            self._words[_COMPILING] = 0

    def detach(self) -> None:
        """Write to private memory from now on."""
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)
        self._words = memoryview(bytearray(COLLECTING_AT)).cast("Q")


def _collection_callback(memory: mmap.mmap) -> Callable[..., object]:
    """Return a function for `gc.callbacks` that keeps `is_collecting` true during a collection.

    It runs no Python code. A signal's handler could run in that, and Python drops what such a callback raises, so
    that Ctrl-C during a collection would be lost. Hence the phase, "start" or "stop", is looked up as a property,
    whose getter stores the flag. The getter's own argument goes into the spare byte.
    """
    store = partial(struct.pack_into, "??", memory, COLLECTING_AT)

    class Phases:
        start = property(partial(store, True))
        stop = property(partial(store, False))

    return partial(getattr, Phases())


def _detach_all() -> None:
    """What a forked child does is not the rank's doing."""
    for writer in _writers:
        writer.detach()


os.register_at_fork(after_in_child=_detach_all)
