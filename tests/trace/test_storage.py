"""Traces and agents need no more of a storage than an object store has. A folder behaves like one."""

import stat
import time
from pathlib import Path

import pytest

from allranks.agent.to_storage.noticeboard import Noticeboard
from allranks.agent.to_storage.placement import Placement, vacate
from allranks.diagnosis.verdict import diagnose
from allranks.errors import AllranksError
from allranks.protocol.rank import StartRecording
from allranks.report import Report
from allranks.trace import layout
from allranks.trace.entries.process import Identity
from allranks.trace.reading.load import load_run
from allranks.trace.storage import locate
from allranks.trace.storage.interface import Location
from allranks.trace.storage.mounted import MountedBucket
from allranks.trace.writing.save import save
from tests.on_disk import write_cell
from tests.trace.bucket import Bucket
from tests.trace.test_releases import TRACES
from tests.trace.test_tails import SHORT_TAILS, long_job

STORED = Path(__file__).with_name("format-1")


@pytest.fixture
def bucket():
    return Location(Bucket(), "traces")


@pytest.fixture(params=["bucket", "folder", "mounted bucket", "fsspec"])
def top(request, bucket, tmp_path):
    if request.param == "mounted bucket":
        return Location(MountedBucket(str(tmp_path / "traces")))
    if request.param == "fsspec":
        return locate(f"memory:/{tmp_path}")
    return bucket if request.param == "bucket" else locate(tmp_path / "traces")


def report_of(run):
    cell = run.cell(run.most_telling_cell())
    return Report(cell, diagnose(cell))


def placement_in(top):
    return Placement(StartRecording(str(top), 300, False, "alone", "same-id", None, None, None), top)


def test_files_are_put_read_in_part_listed_and_deleted(top):
    file = top / "run" / "a"
    file.put(b"old")
    file.put(b"0123456789")
    (top / "run" / "ab" / "c").put()
    (top / "run" / "b").put(b"b")
    assert [file.read(), file.read(2, 3), file.read(8, 5), file.read(20)] == [b"0123456789", b"234", b"89", b""]
    assert (top / "run").list("a") == ({"a": file.info()}, ["ab"])
    assert file.info().size == 10
    for gone in (file, file, top / "run" / "ab" / "c"):
        gone.delete()
    assert (top / "run").list() == ({"b": (top / "run" / "b").info()}, [])
    for operation in (file.read, file.info, (top / "run" / "ab").list):
        with pytest.raises(FileNotFoundError):
            operation()


def test_only_the_first_creates_a_file(top):
    assert [(top / "lock").create(text) for text in (b"first", b"second")] == [True, False]
    assert (top / "lock").read() == b"first"


def test_a_folder_keeps_runs_from_other_users(tmp_path):
    (locate(tmp_path / "out") / "run" / "rank" / "file").put(b"data")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in sorted((tmp_path / "out").rglob("*"))]
    assert modes == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace.name)
def test_a_trace_gives_the_same_report_from_a_bucket(bucket, trace):
    expected = report_of(load_run(trace))
    assert save(load_run(trace), bucket) == bucket
    report = report_of(load_run(bucket))
    assert report.findings == expected.findings != []
    assert report.notes == expected.notes
    assert len(report.events) == len(expected.events)


def test_the_newest_of_several_runs_in_a_bucket_is_opened(bucket):
    with pytest.raises(AllranksError, match="bucket://traces does not exist"):
        load_run(bucket)
    save(load_run(STORED / "jax"), bucket)
    second = save(load_run(STORED / "mpi"), bucket)
    report = report_of(load_run(bucket))
    assert report.cause == "order"
    assert report.notes == [f"bucket://traces holds 2 runs. This is the newest, {second.name}."]


def test_a_folder_that_was_copied_to_a_bucket_opens(bucket):
    for file in (STORED / "jax").rglob("*"):
        if file.is_file():
            (bucket / str(file.relative_to(STORED / "jax"))).put(file.read_bytes())
    assert str(report_of(load_run(bucket))) == str(report_of(load_run(STORED / "jax")))


def test_the_tails_of_a_large_trace_are_read_from_a_bucket(bucket, tmp_path):
    save(load_run(write_cell(tmp_path, long_job(20, count=9).end().cell())), bucket)
    run = load_run(bucket)
    run.budget = SHORT_TAILS
    cell = run.cell(1)
    assert any(seen.unread for seen in cell.ranks.values())
    [finding] = Report(cell, diagnose(cell)).findings
    assert (finding.cause, finding.culprits, finding.position) == ("mismatch", [5], 20)


def test_agents_take_turns_and_clear_the_old_ones(top):
    first, second = Noticeboard(top), Noticeboard(top)
    assert [first.take_turn(7), second.take_turn(7), second.take_turn(7, ".waiting")] == [True, False, True]
    assert second.take_turn(10)
    assert list(top.list().files) == [".turn-10"]
    assert not first.is_aborted()
    second.order_abort()
    assert first.is_aborted()


def test_a_second_process_of_a_rank_is_placed_as_its_restart(top):
    identity = Identity(1, 2, time.time_ns(), run="name")
    places = [placement_in(top).in_named_run(identity) for _ in range(2)]
    assert [place.trace_folder.name for place in places] == ["run-name", "restart-1-of-rank-1"]


def test_an_earlier_job_in_a_bucket_is_passed_over(bucket):
    def join(rank):
        place = placement_in(bucket).in_mpi_world(Identity(rank, 2, 0), time.time_ns())
        layout.ensure_manifest(place.folder, place.size)
        return place.folder

    earlier = join(0)
    bucket.storage.time += 3600
    assert join(1) == join(0) != earlier


def test_a_start_up_folder_goes_with_its_last_rank(top):
    (top / "other").put()
    places = [placement_in(top).starting(0, 2) for _ in range(2)]
    assert [place.rank for place in places] == [0, 2]
    layout.ensure_manifest(places[0].folder, 3)
    places[0].board.prepare()
    vacate(places[0])
    assert top.list().folders == ["run-start-same-id.1"]
    vacate(places[1])
    assert top.list().folders == []
