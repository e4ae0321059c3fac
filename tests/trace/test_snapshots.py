"""A rank's files as whole objects: what is read is what was written, at a bounded cost, and damage is named."""

import os
import time

import pytest

from allranks.errors import AllranksError
from allranks.trace import layout, records, snapshots
from allranks.trace.changes import Change
from allranks.trace.entries.cells import Begin
from allranks.trace.entries.process import Identity, Message, Stack
from allranks.trace.entries.startup import MPI_INIT, Join
from allranks.trace.reading.latest_snapshot import LatestSnapshot
from allranks.trace.reading.load import load_run
from allranks.trace.reading.rings import read_ring
from allranks.trace.records import State
from allranks.trace.snapshots import Schedule
from allranks.trace.storage.interface import Location
from allranks.trace.tables import Operation, Source
from allranks.trace.writing import snapshot_writer
from allranks.trace.writing.latest import latest_files
from allranks.trace.writing.live import encode
from allranks.trace.writing.save import save
from allranks.trace.writing.snapshot_writer import SnapshotWriter
from tests.made_up import EPOCH, Job
from tests.on_disk import write_cell
from tests.store.live import LiveFiles
from tests.trace.bucket import Bucket
from tests.trace.test_storage import STORED, report_of

HOST_RING = records.RINGS[0]


class LiveRank(LiveFiles):
    """A rank whose snapshots the test writes."""

    def __init__(self, run):
        super().__init__(capacity=4096)
        self.folder = layout.rank_folder(run, 0)
        self.writer = SnapshotWriter(self.folder)

    def write(self):
        self.writer.apply(self.tail.changes())
        self.writer.write()

    def stored(self):
        return LatestSnapshot(self.folder, self.folder.list())

    def is_stored(self):
        stored = self.stored()
        for name in (HOST_RING, records.STATUS):
            data = stored.read(name)
            if data.rstrip(b"\0") != os.pread(self.fds[name], 1 << 24, 0).rstrip(b"\0"):
                return False
        return True


@pytest.fixture
def bucket():
    return Location(Bucket(), "traces")


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(snapshot_writer, "_MOST_RECENT_BYTES", 16 << 10)
    monkeypatch.setattr(snapshot_writer, "_KEPT_RECENT_BYTES", 8 << 10)


def test_each_snapshot_gives_the_files_as_they_were(bucket):
    rank = LiveRank(bucket)
    rank.call(1, State.PENDING)
    for number, calls in enumerate([0, 1, 510, 1, 3000, 7, 9000, 600, 600, 600, 0]):
        rank.call(calls)
        if number == 5:  # its block lies in a segment by now
            rank.rings[HOST_RING].advance(1, State.DONE)
        rank.status.add(Message(number, rank.dice.randbytes(10 * calls).hex()))
        rank.write()
        assert rank.is_stored()
    assert rank.stored().read(HOST_RING, 61_000, 900) == os.pread(rank.fds[HOST_RING], 900, 61_000)


def test_an_old_job_costs_no_more_than_a_young_one(bucket):
    rank, store = LiveRank(bucket), bucket.storage
    costs = []
    for _ in range(4):
        store.requests.clear()
        store.bytes_written = 0
        for _ in range(30):
            rank.call(300)
            rank.write()
        costs.append((store.bytes_written, store.requests["put"], len(store.objects)))
    young, *_, old = costs
    assert old == pytest.approx(young, rel=0.35)
    assert len(store.objects) < 10


def test_no_object_is_written_twice_and_a_failed_write_is_made_up_for(bucket, monkeypatch):
    rank, store, written = LiveRank(bucket), bucket.storage, []

    def put(key, data):
        written.append(key)
        Bucket.put(store, key, data)
        if len(written) in (1, 3, 4):
            raise ConnectionError("the answer was lost")

    monkeypatch.setattr(store, "put", put)
    for _ in range(3):
        rank.call(2000)
        with pytest.raises(ConnectionError):
            rank.write()
    rank.writer.check()
    rank.call(4096)
    rank.write()
    assert rank.is_stored()
    assert len(set(written)) == len(written)
    assert sorted(store.objects) == sorted(written[-2:])


def test_what_someone_has_deleted_is_written_again(bucket):
    rank = LiveRank(bucket)
    rank.call(4000)
    rank.write()
    assert rank.writer.check()
    layout.segment_in(rank.folder, 1).delete()
    assert not rank.writer.check()
    rank.write()
    assert rank.is_stored()


def test_a_reader_follows_a_writer_that_deletes_what_it_was_reading(bucket):
    rank = LiveRank(bucket)
    rank.call(4000)
    rank.write()
    listing, opened_early = rank.folder.list(), rank.stored()
    rank.call(5000)
    rank.write()
    for reader in (opened_early, LatestSnapshot(rank.folder, listing)):
        assert read_ring(reader.read(HOST_RING)).events["serial"][-1] == 9000
        assert not reader.missing


@pytest.mark.parametrize("harm", ["remove", "cut", "change", "empty"])
def test_each_damaged_object_is_named_and_no_other_rank_is_blamed(bucket, monkeypatch, harm):
    monkeypatch.setattr(snapshot_writer, "_MOST_RECENT_BYTES", 300)
    monkeypatch.setattr(snapshot_writer, "_KEPT_RECENT_BYTES", 0)
    save(load_run(STORED / "jax"), bucket)
    expected = report_of(load_run(bucket))
    keys = [key for key in bucket.storage.objects if "/rank-2/" in key]
    assert len(keys) > 2
    for key in keys:
        file = Location(bucket.storage, key)
        data = file.read()
        file.put({"cut": data[:-1], "change": data[:40] + bytes([data[40] ^ 1]) + data[41:]}.get(harm, b""))
        if harm == "remove":
            file.delete()
        report = report_of(load_run(bucket))
        name = key.partition("/rank-2/")[2].removesuffix("-1")
        assert any(note.startswith(f"The file {name}") and " of rank 2 " in note for note in report.notes), key
        assert set(report.culprits) <= set(expected.culprits)
        file.put(data)


def test_a_snapshot_that_is_being_written_gives_way_to_the_one_before(bucket):
    save(load_run(STORED / "jax"), bucket)
    folder = layout.rank_folder(bucket, 2)
    layout.snapshot_in(folder, 2).put(layout.snapshot_in(folder, 1).read()[:500])
    cell = load_run(bucket).cell(1)
    assert (cell.untraced, cell.damaged) == ({2}, set())
    assert "The file snapshot-2 of rank 2 is damaged or still being written, so an older was read." in cell.gaps


def test_a_snapshot_that_claims_a_huge_file_is_refused_before_it_is_unpacked(bucket):
    size = layout.MAX_FILE_SIZE + 1
    blocks = [snapshots.Block(0, 0, 1, 0)] * len(snapshots.block_numbers(0, size))
    index = snapshots.Index({records.STATUS: snapshots.FileIndex(size, blocks)})
    layout.write_manifest(bucket, 1)
    layout.snapshot_in(layout.rank_folder(bucket, 0), 1).put(snapshots.Snapshot(index, b"").encode())
    with pytest.raises(AllranksError, match="damaged on every rank"):
        load_run(bucket)


def test_a_small_state_that_would_unpack_to_a_huge_one_is_refused():
    small = snapshots.Snapshot.decode(snapshots.pack({records.STATUS: bytes(1 << 20)}))
    files = dict.fromkeys(map(str, range(100)), small.contents.files[records.STATUS])
    with pytest.raises(snapshots.Damaged):
        snapshots.unpack(snapshots.Snapshot(snapshots.Index(files), small.blocks).encode())


@pytest.mark.parametrize(
    ("age", "schedule", "culprits", "note"),
    [
        (1, Schedule(60), [1], None),
        (30, Schedule(60, is_still=True), [1], None),
        (5, Schedule(60), [], "The trace of rank 1 is older than the others'"),
        (90, Schedule(60, is_still=True), [], "The trace of rank 1 stops 90 s before the others'"),
    ],
)
def test_a_rank_is_blamed_only_if_its_snapshot_still_holds(bucket, tmp_path, age, schedule, culprits, note):
    cell = Job(2, recorded=True, timeout=10).mpi([0, 1]).mpi([0], state=State.ENTERED).cell(after=200)
    run = load_run(write_cell(tmp_path, cell))
    layout.write_manifest(bucket, 2)
    for rank, seen in cell.ranks.items():
        files = run.files_of(rank)
        files[records.STATUS] += encode(Join(EPOCH, MPI_INIT, rank=rank, size=2, state="done"))
        files[records.CLOCK] = b"%d\n" % (seen.now - rank * age * 10**9)
        writer = SnapshotWriter(layout.rank_folder(bucket, rank))
        writer.apply(Change(name, 0, data) for name, data in files.items())
        writer.write(schedule)
    report = report_of(load_run(bucket))
    assert report.culprits == culprits
    assert note is None or any(note in each for each in report.notes)


@pytest.mark.parametrize("calls", [0, 5, 100, 4100, 9000])
def test_the_end_of_a_trace_reads_like_a_ring_that_has_wrapped(bucket, calls):
    rank = LiveRank(bucket)
    rank.status.add(Begin(1, time.time_ns()))
    rank.call(calls)
    files = latest_files(rank.fds, most_records=100)
    assert snapshots.unpack(snapshots.pack(files)) == files
    layout.write_manifest(bucket, 1)
    layout.snapshot_in(layout.rank_folder(bucket, 0), 7).put(snapshots.pack(files))
    seen = load_run(bucket).cell(1).ranks[0]
    assert seen.events["seq"].tolist() == list(range(1, calls + 1))[-100:]
    assert (seen.overwritten, seen.damaged) == (calls > 100, False)


def test_the_end_of_a_long_journal_keeps_what_a_verdict_needs(bucket):
    rank = LiveRank(bucket)
    needed = [Identity(0, 2, 1), Stack(2), Message(1000, "x" * 100)]
    for entry in [*needed[:2], *(Message(number, "x" * 100) for number in range(1001))]:
        rank.status.add(entry)
    rank.tables.add(Operation("step", text="x" * 5000), id=3)
    rank.tables.add(Source("train.py", "step()"))
    files = latest_files(rank.fds, most_journal_bytes=1000)
    assert len(files[records.STATUS]) <= 1000
    assert all(encode(entry) in files[records.STATUS] for entry in needed)
    assert files[records.TABLES] == encode(Operation("step"), id=3) + encode(Source("train.py", "step()"))
