"""How agents meet, without any process: in a folder, and by roll call in a store."""

import contextlib
import os
import socket
import threading
import time

import pytest

from allranks.agent.to_storage.meeting import folder, key_values, roll_call
from allranks.agent.to_storage.meeting.folder import FolderMeeting
from allranks.agent.to_storage.meeting.key_values import KeyValueStorage
from allranks.agent.to_storage.meeting.roll_call import PollingPace, RollCallMeeting
from allranks.agent.to_storage.meeting.sharing import count_ranks
from allranks.agent.to_storage.placement import RankPlace
from allranks.diagnosis.verdict import diagnose
from allranks.protocol.channel import Channel
from allranks.protocol.posts import Conclusion, Inquiry, RollCall
from allranks.rank.probes.frames import register_source
from allranks.trace import layout, records, snapshots
from allranks.trace.changes import Change
from allranks.trace.entries.variables import Question
from allranks.trace.reading.load import load_run
from allranks.trace.records import State
from allranks.trace.snapshots import Schedule
from allranks.trace.storage import locate
from allranks.trace.storage.interface import Location
from allranks.trace.tables import Source
from allranks.trace.writing.live import Ring, encode
from allranks.trace.writing.snapshot_writer import SnapshotWriter
from tests.made_up import Job
from tests.on_disk import write_cell
from tests.trace.bucket import Bucket

AT_ONCE = PollingPace(running=0.01, stuck=0.01, timeout=5)


def descriptors(files):
    fds = {name: Ring(1).fd for name in records.RINGS}
    for name, data in files.items():
        fds[name] = os.memfd_create(name)
        os.write(fds[name], data)
    return fds


def meetings_of(tmp_path, cell, size=None):
    run, store = load_run(write_cell(tmp_path / "trace", cell)), locate(tmp_path / "store")
    fds = {rank: descriptors(run.files_of(rank)) for rank in run.ranks}
    return [RollCallMeeting(store, rank, size or cell.size, fds[rank], AT_ONCE, lambda: None) for rank in fds]


@contextlib.contextmanager
def following(meetings):
    def follow():
        while not is_over.wait(0.01):
            for meeting in meetings:
                list(meeting.news(quiet=0))

    is_over, thread = threading.Event(), threading.Thread(target=follow)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def stall():
    return Job(3, recorded=True, timeout=5).launch(range(3)).launch([0, 1], state=State.ENTERED).cell(after=9)


def test_a_roll_call_gives_the_whole_job_and_leaves_one_state_for_each_rank(tmp_path):
    meetings = meetings_of(tmp_path, stall())
    with following(meetings):
        verdicts = [diagnose(meeting.read_job()) for meeting in meetings]
    assert [(verdict.cause, verdict.findings[0].culprits) for verdict in verdicts] == [("blocked", (2,))] * 3
    assert sorted(os.listdir(tmp_path / "store/.states")) == ["0", "1", "2"]
    assert sorted(os.listdir(tmp_path / "store/.marks")) == ["0-3", "1-3", "2-3"]


def test_the_store_gets_no_string_of_the_source_and_the_judge_has_it_whole_wherever_hosts_keep_it(tmp_path):
    meetings, text = meetings_of(tmp_path, stall()), 'login("hf_x9Kq7ZpLm2")  # hf_x9Kq7ZpLm2\n'
    for meeting in meetings:
        os.write(meeting._fds[records.TABLES], encode(Source(f"/host-{meeting.rank}/job.py", text)))
    with following(meetings):
        cell = meetings[1].read_job()
    assert list(cell.tables.sources.values()) == [text] * 3
    for state in (tmp_path / "store/.states").iterdir():
        tables = snapshots.unpack(state.read_bytes())[records.TABLES]
        assert (b"login" in tables, b"x9Kq" in tables) == (True, False)


def test_ranks_that_miss_one_roll_call_together_may_be_at_work(tmp_path, monkeypatch):
    monkeypatch.setattr(roll_call, "_GRACE_SECONDS", 0)
    judge, *busy = meetings_of(tmp_path, stall())
    for meeting in busy:
        list(meeting.news(quiet=0))
    assert [judge.has_job_halted(judge.read_job(), seconds=5) for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize("is_still", [True, False])
def test_the_snapshot_of_a_rank_that_does_not_answer_counts_only_if_it_stood_still(tmp_path, monkeypatch, is_still):
    monkeypatch.setattr(roll_call, "_GRACE_SECONDS", 0)
    *answering, silent = meetings_of(tmp_path, stall())
    list(silent.news(quiet=0))
    bucket = Location(Bucket(), "run")
    layout.write_manifest(bucket, 3)
    writer = SnapshotWriter(layout.rank_folder(bucket, 2))
    writer.apply(Change(name, 0, data) for name, data in load_run(tmp_path / "trace").files_of(2).items())
    writer.write(Schedule(30, is_still))
    monkeypatch.setattr(answering[0], "_own_folder", lambda: bucket)
    assert (2 in answering[0].read_job().untraced) != is_still


def test_a_job_that_is_never_called_stores_one_mark_for_each_rank(tmp_path):
    meetings = meetings_of(tmp_path, stall())
    for meeting in meetings * 3:
        time.sleep(AT_ONCE.running)
        assert not list(meeting.news(quiet=0))
    assert sorted(path.name for path in (tmp_path / "store").rglob("*") if path.is_file()) == ["0-0", "1-0", "2-0"]


def test_the_state_of_a_rank_in_a_large_job_is_small_however_old_the_job(tmp_path):
    job = Job(1, recorded=True)
    for _ in range(5000):
        job.launch([0])
    [meeting] = meetings_of(tmp_path, job.cell(), size=1024)
    meeting.posts.add(RollCall())
    list(meeting.news(quiet=0))
    assert (tmp_path / "store/.states/0").stat().st_size < 16 << 10


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_rank_that_does_not_answer_is_not_blamed(tmp_path, monkeypatch, is_spoilt):
    monkeypatch.setattr(roll_call, "_GRACE_SECONDS", 0)
    meetings = meetings_of(tmp_path, stall())
    call = meetings[0].posts.add(RollCall())
    for meeting in meetings:
        list(meeting.news(quiet=0))
    marks = tmp_path / "store/.marks"
    for rank in range(3 if is_spoilt else 2):  # as if these had answered the next call already
        (marks / f"{rank}-{call + 1}").touch()
    (marks / "7-9").touch()
    (marks / "junk").touch()
    if is_spoilt:
        (tmp_path / "store/.states/2").write_bytes(b"junk")
    verdict = diagnose(meetings[0].read_job())
    assert (verdict.cause, verdict.findings[0].culprits) == ("blocked", ())
    assert "The trace of rank 2 stops early, because it does not answer" in " ".join(verdict.notes)


def test_only_the_programs_own_conditions_are_passed_on_and_junk_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(roll_call, "_ANSWER_SECONDS", 0)
    register_source("made_up.py", "step = 1\nif step > 2:\n    pass\n")
    own = (Question("made_up.py", "<module>", 2, "step > 2"), Question("made_up.py", "<module>"))
    foreign = (Question("made_up.py", "<module>", 2, "step > 3"), Question(__file__ + "x", "<module>", 1, "os"))
    meeting = meetings_of(tmp_path, stall())[0]
    meeting.board.post(".post-1", b"[junk")
    meeting.posts.add(Inquiry((*own, *foreign), ()))
    meeting.order_abort()
    assert list(meeting.news(quiet=0)) == [Inquiry(own, ()), Conclusion(ends_job=True)]


def test_a_rank_that_never_replies_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(key_values, "_REPLY_SECONDS", 0.05)
    ours, ranks = socket.socketpair()
    storage = KeyValueStorage(Channel(ours))
    with pytest.raises(TimeoutError):
        storage.put("more than the socket holds", bytes(1 << 22))
    with pytest.raises(TimeoutError):
        storage.read("behind it")
    ranks.close()
    with pytest.raises(OSError):
        storage.read("after its end")


def test_a_folder_is_shared_once_it_holds_all_ranks_and_one_listing_serves_all(tmp_path):
    place = RankPlace(locate(tmp_path), 0, 3)
    for rank in (0, 2):
        (tmp_path / f"rank-{rank}").mkdir()
    assert [count_ranks(place, 3, may_list=True), count_ranks(place, 3, may_list=False)] == [2, 1]
    (tmp_path / "rank-1").mkdir()
    assert [count_ranks(place, 3, may_list=may_list) for may_list in (False, True, False)] == [1, 3, 3]


@pytest.mark.parametrize("writers_clock", [0, 4_000_000_000])
def test_progress_is_timed_by_the_readers_own_clock(tmp_path, monkeypatch, writers_clock):
    def has_halted_at(moment):
        monkeypatch.setattr(folder.time, "monotonic", lambda: moment)
        return meeting.has_job_halted(None, seconds=10)

    def mark(stamp):
        meeting.mark_progress()
        os.utime(tmp_path / ".progress", (0, writers_clock + stamp))

    meeting = FolderMeeting(RankPlace(locate(tmp_path), 0, 2))
    assert [has_halted_at(0), has_halted_at(50)] == [False, False]  # nothing is known without a stamp
    mark(5)
    assert [has_halted_at(100), has_halted_at(109)] == [False, False]
    mark(1)  # from a host whose clock is behind
    assert [has_halted_at(111), has_halted_at(120), has_halted_at(121)] == [False, False, True]
