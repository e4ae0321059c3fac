"""Traces on a file system that fails, and traces that have lost files."""

import errno
import os
from pathlib import Path

import pytest

import allranks
from allranks.trace.reading import retries
from tests.made_up import Job
from tests.on_disk import write_cell

FILES = ["status.jsonl", "tables.jsonl", "host.ring", "mpi.ring", "clock"]


@pytest.fixture
def trace(tmp_path):
    """A healthy job, in a folder as `record` lays it out."""
    job = Job(8)
    write_cell(tmp_path / "run-1", job.launch(job.all).mpi(job.all, group="mpi").end().cell())
    return tmp_path


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    seconds = []
    monkeypatch.setattr(retries.time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def fail(monkeypatch):
    """Make a function fail some times for the paths with this ending. Returns the failures that are still to come."""

    def patch(owner, name, ending, times, code=errno.EIO):
        real, left = getattr(owner, name), [code] * times

        def flaky(file, *arguments, **options):
            path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else str(file)
            if left and path.endswith(ending):
                raise OSError(left.pop(), os.strerror(code), path)
            return real(file, *arguments, **options)

        monkeypatch.setattr(owner, name, flaky)
        return left

    return patch


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize(
    ("owner", "name", "ending"),
    [
        *((os, name, f"rank-1/{file}") for name in ("open", "pread") for file in FILES),
        (os, "scandir", "run-1"),
        (os, "scandir", "rank-1"),
        (os, "open", "trace.json"),
    ],
)
def test_a_read_that_fails_for_a_while_is_retried(trace, fail, owner, name, ending, code):
    expected = str(allranks.load(trace))
    left = fail(owner, name, ending, times=3, code=code)
    assert str(allranks.load(trace)) == expected
    assert not left


def test_a_failed_search_for_the_runs_is_retried(trace, fail):
    left = fail(os, "scandir", trace.name, times=3)
    assert allranks.load(trace).notes == left == []


def test_short_reads_are_continued(trace, monkeypatch):
    expected, pread = str(allranks.load(trace)), os.pread
    monkeypatch.setattr(os, "pread", lambda fd, length, offset: pread(fd, min(length, 50), offset))
    assert str(allranks.load(trace)) == expected


@pytest.mark.parametrize("file", FILES)
def test_a_file_that_stays_unreadable_is_named_and_blames_nobody(trace, fail, file):
    fail(os, "pread", f"rank-1/{file}", times=100)
    report = allranks.load(trace)
    assert report.summary.startswith("no finding, but evidence is missing")
    assert f"The file {file} of rank 1 could not be read: Input/output error." in report.notes


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["removed", "emptied"])
def test_a_lost_file_is_mentioned_and_blames_nobody(trace, lose, file):
    lose(trace / "run-1" / "rank-1" / file)
    report = allranks.load(trace)
    assert report.summary.startswith("no finding, but evidence is missing")
    assert any("of rank 1" in note for note in report.notes)


def test_an_outage_is_an_error_after_a_few_seconds_in_all(trace, fail, pauses):
    fail(os, "pread", "status.jsonl", times=1000)
    with pytest.raises(allranks.AllranksError, match=r"Input/output error\. Try again"):
        allranks.load(trace)
    assert 1 <= sum(pauses) <= 5


def test_a_refusal_is_not_retried(trace, fail, pauses):
    fail(os, "open", "status.jsonl", times=1000, code=errno.EACCES)
    with pytest.raises(allranks.AllranksError, match="Check its permissions"):
        allranks.load(trace)
    assert not pauses
