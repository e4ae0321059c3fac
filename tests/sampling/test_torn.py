"""Frames and code that have gone by the time they are read. They are made up in this process's own memory."""

import ctypes
import os
import random
import struct
import sys
from types import CodeType

import pytest

from allranks.agent.sampling.python import PythonThread, RemotePython
from allranks.rank.probes import interpreter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

CODE = compile("step = 1", "train.py", "exec")
SECRET = "sk-4f9c2e7a1b8d6035e9f2"


class MadeUpThread:
    """One frame, at the start of a copy of `CODE`."""

    def __init__(self):
        self.frames, self.objects = interpreter.frame_offsets(), interpreter.object_offsets()
        self.python = RemotePython(os.getpid(), id(CodeType), interpreter.own_thread_state())
        self.code = ctypes.create_string_buffer(ctypes.string_at(id(CODE), CodeType.__basicsize__))
        self.frame, self._cframe, self._state = (ctypes.create_string_buffer(128) for _ in range(3))
        store(self.frame, self.objects.code, ctypes.addressof(self.code))
        store(self.frame, self.frames.instruction, ctypes.addressof(self.code) + CodeType.__basicsize__)
        store(self._state, self.frames.cframe, ctypes.addressof(self._cframe))
        holder = self._cframe if self.frames.cframe else self._state
        store(holder, self.frames.current_frame, ctypes.addressof(self.frame))

    def places(self):
        self.python.forget_code()
        return self.python.places(PythonThread(1, 1, ctypes.addressof(self._state)))


def store(buffer, offset, word):
    struct.pack_into("Q", buffer, offset, word)


@pytest.mark.parametrize("count", [0, id(SECRET)], ids=["the last free block", "linked to another"])
def test_a_text_that_has_replaced_the_name_of_freed_code_is_not_taken_for_it(count):
    thread = MadeUpThread()
    assert thread.places() == (("train.py", 1, "<module>"),)
    store(thread.code, 0, count)
    store(thread.code, thread.objects.file, id(SECRET))
    assert thread.places() == ()


def test_frames_that_lead_in_a_circle_are_followed_only_so_far():
    thread = MadeUpThread()
    store(thread.frame, thread.frames.previous, ctypes.addressof(thread.frame))
    assert len(thread.places()) == 1000


def test_wild_words_in_a_frame_or_its_code_raise_nothing():
    dice, noise = random.Random(0), random.Random(1).randbytes(4096)
    words = [0, 1, 2**63, 2**64 - 1, id(None), id(noise), id(noise) + 1024, id(sys.modules), id(CodeType)]
    thread = MadeUpThread()
    for buffer in (thread.frame, thread.code):
        for offset in range(0, len(buffer) - 8, 8):
            [before] = struct.unpack_from("Q", buffer, offset)
            for word in (*words, dice.getrandbits(47)):
                store(buffer, offset, word)
                assert len(thread.places()) <= 1
            store(buffer, offset, before)
