"""An agent follows a ring that its rank is writing, and keeps what the runtime says."""

import os
import struct
import subprocess
import sys
import time

import pytest

from allranks.agent.messages import RuntimeMessages
from allranks.runtimes.messages import standing
from allranks.trace import records
from allranks.trace.changes import Tail
from allranks.trace.entries.cells import Begin
from allranks.trace.entries.process import Message
from allranks.trace.reading.rings import read_ring
from allranks.trace.reading.run import Run
from allranks.trace.records import Kind, State
from allranks.trace.writing.live import Journal, Ring

COUNTING_READER = """
import mmap, sys
words, last, falls = memoryview(mmap.mmap(int(sys.argv[1]), 0)).cast("Q"), 0, 0
print(flush=True)
while last < 200_000:
    count = words[3]
    last, falls = max(last, count), falls + (count < last)
print(falls)
"""


class Mirror:
    def __init__(self):
        self.ring, self.status, self.run = Ring(capacity=8), Journal(), Run(1)
        others = {name: Ring(1).fd for name in records.RINGS[1:]} | {records.TABLES: Journal().fd}
        self.tail = Tail({**others, records.RINGS[0]: self.ring.fd, records.STATUS: self.status.fd})
        self.status.add(Begin(1, 0))

    def serials(self):
        self.run.apply(0, self.tail.changes())
        contents = read_ring(self.run.ranks[0].files[records.RINGS[0]])
        assert not (contents.torn or contents.damaged)
        return contents.events["serial"].tolist()

    def messages(self):
        self.run.apply(0, self.tail.changes())
        return [message.text for message in self.run.cell(1).ranks[0].messages]


def append(ring):
    ring.append(Kind.COLLECTIVE, State.DONE, 0, 1, 0, 0)


def test_another_process_never_sees_the_count_fall():
    ring = Ring()
    command = [sys.executable, "-c", COUNTING_READER, str(ring.fd)]
    with subprocess.Popen(command, pass_fds=[ring.fd], stdout=subprocess.PIPE, text=True) as reader:
        reader.stdout.readline()
        for _ in range(200_000):
            append(ring)
        assert reader.stdout.read() == "0\n"


@pytest.mark.parametrize("misread", [0, 2, 5, 259])
def test_a_count_that_falls_or_runs_ahead_of_the_records_is_not_copied(misread):
    mirror = Mirror()
    for _ in range(3):
        append(mirror.ring)
    assert mirror.serials() == [1, 2, 3]
    append(mirror.ring)
    struct.pack_into("<Q", mirror.ring.memory, records.COUNT_AT, misread)
    assert mirror.serials() == [1, 2, 3]
    append(mirror.ring)
    assert mirror.serials() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("was_seen_open", [False, True])
def test_a_record_that_ends_while_it_is_read_is_copied_whole(monkeypatch, was_seen_open):
    mirror, read = Mirror(), os.pread
    serial = mirror.ring.append(Kind.RECEIVE, State.PENDING, 0, 1, 0, 0)
    if was_seen_open:
        mirror.serials()

    def read_in_two_parts(fd, length, offset):
        if (fd, length) != (mirror.ring.fd, records.RECORD.size):
            return read(fd, length, offset)
        monkeypatch.undo()
        first = read(fd, 64, offset)
        mirror.ring.set_group(serial, 7, 0)
        mirror.ring.advance(serial, State.DONE)
        return first + read(fd, length - 64, offset + 64)

    monkeypatch.setattr(os, "pread", read_in_two_parts)
    assert mirror.serials() == [serial]
    assert mirror.run.cell(1).ranks[0].events[["group", "state"]].tolist() == [(7, State.DONE)]


def test_open_records_that_the_ring_has_overwritten_are_not_sent_one_by_one():
    mirror = Mirror()
    for _ in range(2):
        for _ in range(8):
            mirror.ring.append(Kind.SEND, State.PENDING, 0, 1, 0, 0)
        changes = [change for change in mirror.tail.changes() if change.file == records.RINGS[0]]
        assert [len(change.data) for change in changes] == [8 * records.RECORD.size, records.HEADER_SIZE]


def warning(number):
    return f"[id={number}] This thread has been waiting for `all reduce` for 20 seconds and may be stuck."


def withdrawal(number):
    return f"[id={number}] Thread is unstuck! Warning above was a false-positive."


def hear(messages, lines):
    for line in lines:
        messages.add(Message(time.time_ns(), line))


def test_last_words_are_written_at_once_after_any_number_of_warnings():
    mirror = Mirror()
    hear(RuntimeMessages(mirror.status), [*map(warning, range(3000)), "F0101 Check failed: ok"])
    assert mirror.messages()[-1] == "F0101 Check failed: ok"


@pytest.mark.parametrize("noise", ["NCCL WARN retrying", "Connection reset by peer"])
@pytest.mark.parametrize("words", ["CUDA_ERROR_ILLEGAL_ADDRESS", "terminate called"])
def test_the_latest_words_survive_a_flood_that_does_not_fill_the_trace(noise, words):
    mirror = Mirror()
    messages = RuntimeMessages(mirror.status)
    hear(messages, [noise] * 5000 + [words])
    messages.write_held()
    assert words in mirror.messages()
    assert len(mirror.messages()) < 1100


def test_only_the_warning_that_was_not_withdrawn_stands_after_a_long_job():
    mirror = Mirror()
    messages = RuntimeMessages(mirror.status)
    hear(messages, [warning(-1)])
    for number in range(2000):
        hear(messages, [warning(number), withdrawal(number)])
    hear(messages, [withdrawal(-1), warning(2000)])
    messages.write_held()
    assert standing(mirror.messages()) == [warning(2000)]
    hear(messages, [withdrawal(2000)])
    assert standing(mirror.messages()) == []


def test_the_age_of_the_latest_record_is_read_also_after_the_ring_has_wrapped(monkeypatch):
    mirror = Mirror()
    for second in range(1, 12):
        monkeypatch.setattr("allranks.trace.writing.live.time_ns", lambda second=second: second * 10**9)
        mirror.ring.append(Kind.COLLECTIVE, State.ENTERED, 0, 1, 0, 0)
    monkeypatch.setattr("allranks.trace.changes.time_ns", lambda: 14 * 10**9)
    assert mirror.tail.seconds_since_progress() == 3
