"""The folders of several hosts are read as one run."""

import dataclasses
import json

import pytest

import allranks
from allranks.trace.entries.cells import Cut
from allranks.trace.reading.load import load_run
from allranks.trace.records import STATUS, State
from allranks.trace.storage import locate
from allranks.trace.writing.live import encode
from allranks.trace.writing.save import save_rank
from tests.made_up import EPOCH, Job
from tests.on_disk import write_cell

HANG = Job(3, recorded=True).mpi(range(3)).mpi([0, 1], line=7, state=State.ENTERED).end([2]).cell(after=9)
HEALTHY = Job(3, recorded=True).mpi(range(3)).end().cell()


def write(folder, cell, ranks, created=1):
    write_cell(folder, dataclasses.replace(cell, ranks={rank: cell.ranks[rank] for rank in ranks}))
    (folder / "trace.json").write_text(json.dumps({"format": 1, "size": cell.size, "created": created}))
    return folder


def essentials(report):
    return report.cause, report.culprits, report.site.line


def test_folders_are_taken_together_also_from_a_folder_above_them(tmp_path):
    first = write(tmp_path / "pods/pod0/trace/run-a", HANG, [0, 1])
    second = write(tmp_path / "pods/pod1/trace/run-a", HANG, [2])
    expected = str(allranks.load(write(tmp_path / "shared", HANG, range(3))))
    assert str(allranks.load(first, second)) == expected
    assert str(allranks.load(second.parent, first.parent, first.parent)) == expected
    assert str(allranks.load(tmp_path / "pods")) == expected
    assert allranks.load(first).cause == "none"


def test_hosts_that_count_an_mpi_launch_differently_give_their_newest(tmp_path):
    write(tmp_path / "pod0/run-3-ranks-x.1", HEALTHY, [0, 1], created=1)
    write(tmp_path / "pod0/run-3-ranks-x.2", HANG, [0, 1], created=2)
    write(tmp_path / "pod1/run-3-ranks-x.1", HANG, [2], created=2)
    report = allranks.load(tmp_path)
    assert essentials(report) == ("absent", [2], 7)
    assert "This is the newest, run-3-ranks-x.2." in report.notes[0]


def test_an_older_job_is_left_out_though_its_hosts_clock_is_ahead(tmp_path):
    write(tmp_path / "pod0/run-old", HEALTHY, [0, 1], created=1)
    write(tmp_path / "pod0/run-new", HANG, [0, 1], created=2)
    old = write(tmp_path / "pod1/run-old", HEALTHY, [2], created=10**15)
    write(tmp_path / "pod2/run-new", HANG, [2], created=2)
    report = allranks.load(tmp_path)
    assert essentials(report) == ("absent", [2], 7)
    assert f"were left out: {old}." in report.notes[0]


def test_renamed_folders_are_one_job_unless_they_hold_a_rank_twice(tmp_path):
    folders = [write(tmp_path / name, HANG, ranks) for name, ranks in {"a": [0, 1], "b": [2], "c": [2]}.items()]
    assert essentials(allranks.load(*folders[:2])) == ("absent", [2], 7)
    with pytest.raises(allranks.AllranksError, match="both hold a rank 2"):
        allranks.load(*folders)


def test_a_rank_that_never_heard_of_the_abort_has_not_crashed(tmp_path):
    job = Job(2, recorded=True, timeout=5).mpi([0, 1]).mpi([0], state=State.ENTERED).dies([1], after=8)
    write(tmp_path / "pod1/run-a", job.cell(after=9), [1])
    waiting = write(tmp_path / "pod0/run-a", job.cell(after=9), [0])
    assert allranks.load(tmp_path).cause == "crash"
    files = load_run(waiting).files_of(0)
    files[STATUS] += encode(Cut(1, EPOCH + 6 * 10**9, "timeout"))
    save_rank(locate(waiting), 0, files)
    report = allranks.load(tmp_path)
    assert (report.cause, report.culprits) == ("blocked", [1])
