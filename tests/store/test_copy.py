"""When an agent writes to a bucket, and what it does while that fails. No process is started."""

import contextlib
import secrets
import sys
import threading
import time

import pytest

from allranks.agent.to_storage import timetable, trace_copy
from allranks.agent.to_storage.placement import Placement
from allranks.agent.to_storage.stderr import is_first_on_this_host
from allranks.agent.to_storage.timetable import Timetable
from allranks.protocol.rank import StartRecording
from allranks.trace import layout, records
from allranks.trace.changes import Change
from allranks.trace.entries.process import Death, Identity, Message, Stack
from allranks.trace.reading.load import load_run
from allranks.trace.snapshots import Schedule, pack
from allranks.trace.storage import deadlines
from allranks.trace.storage.interface import Location, StoreFailure
from allranks.trace.writing.live import encode
from tests.ranks import eventually
from tests.store.live import CopiedRank
from tests.trace.bucket import Bucket

CALL = Change(records.RINGS[0], 0, b"")


def status(entry):
    return Change(records.STATUS, 0, encode(entry))


def writes(changes_at, origin=0, until=200):
    """Play a job second by second. Returns the schedule of each write by its time."""
    times, written = Timetable(origin), {}
    times.begin(origin)
    for now in range(origin + 1, until):
        times.note(changes_at(now), now, is_stopped=False)
        if times.may_write(now) and times.is_due(now):
            written[now] = times.begin(now)
    return written


def test_a_busy_rank_writes_once_a_minute_from_when_it_joined():
    written = writes(lambda now: [CALL, status(Message(now, "a warning"))], origin=7)
    assert written == dict.fromkeys([67, 127, 187], Schedule(60))


def test_a_rank_writes_when_it_falls_quiet_when_it_moves_again_and_when_it_dies():
    events = {13: [status(Stack(13))], 30: [CALL], 31: [CALL], 40: [status(Death(40))]}
    written = writes(lambda now: events.get(now, []), until=50)
    assert written == {13: Schedule(47, is_still=True), 30: Schedule(30), 40: Schedule(20)}


def test_a_rank_that_stays_quiet_is_soon_back_to_one_write_a_minute():
    written = writes(lambda now: [status(Stack(now))], until=300)
    assert [now for now in written if now > 60] == [120, 180, 240]


class FailingBucket(Bucket):
    """Its writes wait while it is shut, and fail while it has a failure."""

    def __init__(self):
        super().__init__()
        self.failure, self.is_open = None, threading.Event()
        self.is_open.set()
        self.is_writing = threading.Event()

    def put(self, key, data):
        self.is_writing.set()
        self.is_open.wait()
        if self.failure:
            raise self.failure
        super().put(key, data)


@pytest.fixture
def out(monkeypatch):
    monkeypatch.setattr(timetable, "_FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr(timetable, "LEAST_PAUSE", 0)
    return Location(FailingBucket(), "traces")


def stored_calls(out):
    return len(load_run(out).cell(1).ranks[0].events)


def test_the_trace_catches_up_when_the_store_returns(out):
    out.storage.failure = StoreFailure("access is forbidden", "Ask for it.")
    rank = CopiedRank(out)
    rank.call(5)
    rank.flush(last=True)
    warning = "cannot write the trace to bucket://traces: access is forbidden. The job goes on. Ask for it."
    assert (rank.copy.place, rank.copy.warning) == (None, warning)
    out.storage.failure = None
    eventually(lambda: not rank.copy.error)
    assert stored_calls(out) == 5


def test_a_store_that_hangs_holds_up_no_flush_and_the_last_only_for_a_while(out, monkeypatch):
    monkeypatch.setattr(trace_copy, "_PATIENCE", 0.05)
    out.storage.is_open.clear()
    rank = CopiedRank(out)
    rank.flush()
    assert not rank.copy.error
    rank.flush(last=True)
    assert rank.copy.error == "the store does not answer"
    out.storage.is_open.set()
    eventually(lambda: not rank.copy.error)


def test_a_write_that_has_hung_for_long_is_not_given_the_whole_patience_again(out, monkeypatch):
    monkeypatch.setattr(trace_copy, "_PATIENCE", 10**6)
    monkeypatch.setattr(trace_copy, "_PATIENCE_AFTER_FAILURE", 0)
    monkeypatch.setattr(trace_copy, "_STUCK_SECONDS", 0)
    out.storage.is_open.clear()
    rank = CopiedRank(out)
    rank.flush()
    out.storage.is_writing.wait()
    rank.flush(last=True)
    assert rank.copy.error == "the store does not answer"
    out.storage.is_open.set()
    eventually(lambda: not rank.copy.error)


@pytest.mark.parametrize("gets_sigterm", ["agent", "rank"])
def test_a_busy_rank_is_stored_at_sigterm(out, monkeypatch, gets_sigterm):
    monkeypatch.setattr(timetable, "PERIOD", 10**6)
    rank = CopiedRank(out)
    rank.flush(last=True)
    rank.call(5)
    rank.flush()
    assert stored_calls(out) == 0
    if gets_sigterm == "agent":
        rank.copy.hurry()
    else:
        rank.watch.got_sigterm = True
        rank.flush()
    eventually(lambda: stored_calls(out) == 5)


def test_a_bucket_that_was_cleared_gets_the_whole_trace_again(out):
    rank = CopiedRank(out)
    rank.call(30_000)
    rank.flush(last=True)
    assert any("/segments/" in key for key in out.storage.objects)
    out.storage.objects.clear()
    rank.flush(last=True)
    assert stored_calls(out) == 30_000


def test_a_request_without_an_answer_is_given_up_and_those_behind_it_do_not_wait(monkeypatch):
    monkeypatch.setattr(deadlines, "REQUEST_SECONDS", 0.05)
    monkeypatch.setattr(deadlines, "_REST_SECONDS", 1000)
    requests, answer, made = deadlines.Deadlines(), threading.Event(), []
    for request in (answer.wait, lambda: made.append("second")):
        with pytest.raises(StoreFailure, match="does not answer"):
            requests.run(request)
    answer.set()
    assert not made


def test_a_store_that_hangs_for_days_leaves_only_so_many_threads_behind(monkeypatch):
    monkeypatch.setattr(deadlines, "REQUEST_SECONDS", 0.01)
    monkeypatch.setattr(deadlines, "_REST_SECONDS", 0)
    monkeypatch.setattr(deadlines, "_MOST_THREADS", 2)
    requests, answer, made = deadlines.Deadlines(), threading.Event(), []

    def request():
        made.append("one")
        answer.wait()

    for number in range(1, 5):
        with pytest.raises(StoreFailure, match="does not answer"):
            requests.run(request)
        eventually(lambda number=number: len(made) == min(number, 2))
    answer.set()

    def is_answered():
        with contextlib.suppress(StoreFailure):
            return requests.run(answer.is_set)

    eventually(is_answered)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each agent warns")
def test_one_agent_of_a_host_warns_for_each_job():
    job = secrets.randbits(60)
    assert [is_first_on_this_host(topic) for topic in (job, job, job + 1)] == [True, False, True]


def placement_in(out):
    return Placement(StartRecording(str(out), 300, False, "alone", "same-id", None, None, None), out)


def test_a_claim_whose_answer_was_lost_is_not_taken_for_another_process(out):
    placement, identity = placement_in(out), Identity(1, 2, time.time_ns(), run="name")
    assert placement.in_named_run(identity) == placement.in_named_run(identity)
    assert placement_in(out).in_named_run(identity).restart == 1


@pytest.mark.parametrize(
    ("seconds_ago", "journal", "is_joined"), [(40, b"", True), (40, encode(Death(1)), False), (100, b"", False)]
)
def test_a_late_process_joins_the_start_up_folder_of_ranks_that_may_still_wait(out, seconds_ago, journal, is_joined):
    first = placement_in(out).starting(0, 2)
    layout.snapshot_in(layout.rank_folder(first.folder, 0), 1).put(pack({records.STATUS: journal}))
    out.storage.time += seconds_ago
    assert (placement_in(out).starting(1, 2).folder == first.folder) == is_joined
