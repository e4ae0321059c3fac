"""A damaged trace gives its own verdict or a note of damage: never another cause, and never a traceback."""

import random
import re
import shutil
from pathlib import Path

import pytest

import allranks
from allranks.report import evidence_of
from allranks.trace import layout, records
from allranks.trace.changes import Change, Tail
from allranks.trace.checksums import CHECKSUMS, WRITING
from allranks.trace.entries.cells import Begin
from allranks.trace.reading import stored_run
from allranks.trace.reading.load import load_run
from allranks.trace.records import Kind, State
from allranks.trace.storage import locate
from allranks.trace.writing.in_place import InPlaceWriter
from allranks.trace.writing.live import Journal, Ring
from allranks.trace.writing.save import save
from allranks.views.html import verdict_html
from tests.made_up import Job
from tests.on_disk import write_cell
from tests.ranks import eventually
from tests.recording.jobs import has_ended, recorded
from tests.trace import damage
from tests.trace.test_tails import SHORT_TAILS, long_job

STORED = Path(__file__).with_name("format-1")
NOTE = re.compile("damaged|torn|missing|holds nothing")

LOOP = """import os, time
import numpy as np
from mpi4py import MPI
comm, x = MPI.COMM_WORLD, np.zeros(2)
for step in range(50):
    comm.Allreduce(MPI.IN_PLACE, x)
    comm.Sendrecv_replace(x, (comm.rank + 1) % 3, source=(comm.rank - 1) % 3)
"""
ENDINGS = {
    "none": "comm.Barrier()",
    "absent": "if comm.rank == 0: comm.Barrier()",
    "mismatch": "comm.Allreduce(MPI.IN_PLACE, x, MPI.MAX if comm.rank == 1 else MPI.SUM)",
    "blocked": "time.sleep(600) if comm.rank == 1 else comm.Barrier()",
    "error": "1 / (comm.rank - 1)\ncomm.Barrier()",
    "crash": "os._exit(3) if comm.rank == 1 else comm.Barrier()",
}
HANGS = ("absent", "blocked", "error")  # these wait for the timeout


def without_checksums(trace):
    """As earlier releases wrote it."""
    for path in trace.glob(f"rank-*/{CHECKSUMS}"):
        path.unlink()
    return trace


def damaged_copies(trace, scratch, count, ways=damage.WAYS):
    """Yields the report on each copy that is not refused as a whole, and what was done to it."""
    for seed in range(count):
        copy = Path(shutil.copytree(trace, scratch / "copy"))
        what = f"seed {seed}: {damage.damage(random.Random(seed), copy, ways)}"
        try:
            report = allranks.load(copy)
        except allranks.AllranksError as error:
            assert "damaged" in str(error), what
        else:
            assert verdict_html(*evidence_of(report))
            yield report, f"{what}\n{report}"
        shutil.rmtree(copy)


def check_damage(trace, scratch, count):
    whole = allranks.load(trace)
    for report, what in damaged_copies(trace, scratch, count):
        assert report.cause in (whole.cause, "none"), what
        assert str(report) == str(whole) or NOTE.search(" ".join(report.notes)), what
    assert str(allranks.load(without_checksums(trace))) == str(whole)
    # Without checksums a changed byte may pass for a fact, but a loss does not.
    for report, what in damaged_copies(trace, scratch, count // 2, (damage.remove, damage.cut, damage.zero)):
        assert report.cause in (whole.cause, "none"), what
    assert sum(1 for _ in damaged_copies(trace, scratch, count // 2)) > count // 4


@pytest.mark.parametrize("name", ["format-1/jax", "format-1/mpi", "format-1-a4e341e/mpi-hang"])
def test_damage_to_a_saved_trace(tmp_path, name):
    save(load_run(STORED.parent / name), tmp_path / "trace")
    check_damage(tmp_path / "trace", tmp_path, 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cause", ["none", "mismatch", "crash", *(pytest.param(cause, marks=pytest.mark.exhaustive) for cause in HANGS)]
)
def test_damage_to_a_recorded_trace(tmp_path, cause):
    with recorded(tmp_path, LOOP + ENDINGS[cause], 3, "mpi", flags=["--timeout", 2, "--abort"]) as [job]:
        job.wait(100)
        eventually(lambda: has_ended(tmp_path))
    [trace] = tmp_path.glob("trace/run-*")
    assert allranks.load(trace).cause == cause
    check_damage(Path(shutil.copytree(trace, tmp_path / "whole")), tmp_path, 150)


@pytest.mark.parametrize("size", [1, 2, 30])
def test_a_wrong_size_is_noted_and_changes_nothing_else(tmp_path, size):
    trace = Path(shutil.copytree(STORED / "jax", tmp_path / "trace"))
    (trace / layout.MANIFEST).write_text(f'{{"format": 1, "size": {size}, "created": 0}}')
    report = allranks.load(trace)
    assert report.findings == allranks.load(STORED / "jax").findings
    assert report.notes == [f"trace.json is damaged: its size is {size}, and the ranks say 3."]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_intact_ranks_that_contradict_each_other_still_get_their_verdict(tmp_path):
    trace = write_cell(tmp_path, Job(4).mpi([0, 1, 2]).mpi([3], count=9).end().cell())
    flip(trace / "rank-0" / "mpi.ring", records.HEADER_SIZE + records.OFFSET["signature"])
    report = allranks.load(trace)
    assert (report.cause, report.culprits) == ("mismatch", [3])
    assert report.notes[0] == "The file mpi.ring of rank 0 is damaged."


def test_a_ring_that_has_grown_without_its_writer_is_damaged(tmp_path):
    trace = write_cell(tmp_path, Job(2).mpi([0, 1]).end().cell())
    with open(trace / "rank-1" / "host.ring", "ab") as ring:
        ring.write(bytes(50))
    assert "The file host.ring of rank 1 is damaged." in allranks.load(trace).notes


def test_a_ring_of_an_earlier_release_whose_count_is_lost_is_not_taken_for_empty(tmp_path):
    trace = without_checksums(write_cell(tmp_path, Job(2).mpi([0, 1]).end().cell()))
    flip(trace / "rank-1" / "mpi.ring", records.COUNT_AT)
    report = allranks.load(trace)
    assert (report.cause, report.notes[-1]) == ("none", "The last records of rank 1 are torn or missing.")


def test_of_a_large_trace_what_is_read_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_run, "ReadBudget", lambda: SHORT_TAILS)
    trace = write_cell(tmp_path, long_job().mpi(range(40)).end().cell())
    flip(trace / "rank-7" / "mpi.ring", -records.RECORD.size + records.OFFSET["signature"])
    report = allranks.load(trace)
    assert report.cause == "none"
    assert "The file mpi.ring of rank 7 is damaged." in report.notes


class LiveRank:
    def __init__(self, trace):
        self.ring, status = Ring(capacity=300), Journal()
        fds = {name: Ring(1).fd for name in records.RINGS} | {records.TABLES: Journal().fd}
        self.tail = Tail(fds | {records.RINGS[0]: self.ring.fd, records.STATUS: status.fd})
        status.add(Begin(1, 0))
        layout.ensure_manifest(locate(trace), 1)
        self.copy = InPlaceWriter(layout.rank_folder(locate(trace), 0))
        self.copy.apply(self.tail.changes())

    def work(self, calls):
        for _ in range(calls):
            self.ring.advance(self.ring.count, State.DONE) if self.ring.count else None
            self.ring.append(Kind.LOCAL, State.ENTERED, 0, 1, 0, 0)
        self.copy.apply(self.tail.changes())


def test_a_trace_that_grows_and_wraps_while_it_is_read_is_not_damaged(tmp_path):
    rank = LiveRank(tmp_path)
    for calls in (1, 200, 150, 1000, 0, 7):
        opened_before = load_run(tmp_path)
        rank.work(calls)
        assert not opened_before.cell(1).damaged
        assert not load_run(tmp_path).cell(1).damaged


def test_a_writer_that_fails_halfway_leaves_no_damage(tmp_path):
    rank = LiveRank(tmp_path)
    rank.work(5)
    with pytest.raises(NotADirectoryError):
        rank.copy.apply([Change(records.RINGS[0], records.HEADER_SIZE + 8, b"new"), Change("clock/no", 0, b"")])
    assert (tmp_path / "rank-0" / CHECKSUMS).read_bytes().startswith(WRITING)
    cell = load_run(tmp_path).cell(1)
    assert (len(cell.ranks[0].events), cell.damaged) == (5, set())
