import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import allranks
from allranks.report import evidence_of
from allranks.trace import layout, records
from allranks.trace.changes import Tail
from allranks.trace.entries.startup import JAX_INIT, Join
from allranks.trace.reading.load import load_run
from allranks.trace.reading.rings import read_ring
from allranks.trace.reading.run import Run
from allranks.trace.records import Kind, State
from allranks.trace.writing.live import Journal, Ring, encode
from allranks.trace.writing.save import save
from allranks.views.html import verdict_html
from tests.made_up import EPOCH, Job
from tests.on_disk import write_cell

STORED = Path(__file__).with_name("format-1")


@pytest.fixture
def trace(tmp_path):
    return Path(shutil.copytree(STORED / "jax", tmp_path / "trace"))


def test_the_mirror_of_a_ring_follows_wraps_and_changes_in_place():
    ring = Ring(capacity=8)
    others = {name: Ring(1).fd for name in records.RINGS[1:]} | {
        name: Journal().fd for name in (records.TABLES, records.STATUS)
    }
    tail, run = Tail({"host.ring": ring.fd, **others}), Run(1)
    for burst in (3, 7, 20, 1):
        serials = [ring.append(Kind.COLLECTIVE, State.ENTERED, 0, 1, 0, 0) for _ in range(burst)]
        run.apply(0, tail.changes())
        for serial in serials:
            ring.advance(serial, State.DONE)
        run.apply(0, tail.changes())
        events, torn, *_ = read_ring(run.ranks[0].files["host.ring"])
        assert events["serial"].tolist() == list(range(max(1, ring.count - 7), ring.count + 1))
        assert set(events["state"]) == {State.DONE}
        assert not torn


def test_a_trace_with_a_rank_missing_is_analysed_and_says_so(trace):
    shutil.rmtree(trace / "rank-2")
    report = allranks.load(trace)
    assert (report.cause, report.culprits) == ("absent", [0])
    assert report.notes == ["The trace holds nothing of rank 2."]


def test_a_torn_last_record_is_skipped_and_mentioned(trace):
    ring = trace / "rank-2" / "host.ring"
    ring.write_bytes(ring.read_bytes()[:-50])
    report = allranks.load(trace)
    assert (report.cause, report.culprits) == ("absent", [0])
    assert report.notes == ["The last records of rank 2 are torn or missing."]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (json.dumps({"format": 3}), "has format 3, and this allranks reads up to format 2. Upgrade"),
        (json.dumps({"format": 1, "size": 10**6, "created": 0}), "the limit is 65,536"),
        ("{", "is damaged"),
    ],
)
def test_a_manifest_that_cannot_be_used_is_refused_by_name(trace, manifest, message):
    (trace / "trace.json").write_text(manifest)
    with pytest.raises(allranks.AllranksError, match=message):
        allranks.load(trace)


def test_a_trace_past_the_size_limit_is_refused_before_it_is_read(trace):
    with open(trace / "rank-0" / "host.ring", "ab") as ring:
        ring.truncate(layout.MAX_FILE_SIZE + 1)
    with pytest.raises(allranks.AllranksError, match="past the limits of 512 MiB"):
        allranks.load(trace)


def test_saving_into_a_used_folder_keeps_both_runs_apart(trace):
    second = str(save(load_run(STORED / "mpi"), trace))
    assert allranks.load(trace).cause == allranks.load(second).cause == "order"
    assert "holds 2 runs" in allranks.load(trace).notes[0]
    shutil.rmtree(second)
    assert allranks.load(trace).cause == "absent"


FILES = sorted(str(path.relative_to(STORED)) for path in STORED.glob("*/**/*") if path.is_file())
damages = st.lists(
    st.tuples(st.floats(0, 1), st.binary(max_size=9) | st.sampled_from([b"9", b"-", b"null"])), max_size=6
)


@settings(derandomize=True, deadline=None, max_examples=250, database=None)
@given(st.sampled_from(FILES), damages, st.just(1.0) | st.floats(0, 1))
def test_any_damage_gives_a_verdict_or_a_clear_error(name, changes, kept):
    data = bytearray((STORED / name).read_bytes())
    for place, junk in changes:
        at = int(place * len(data))
        data[at : at + len(junk)] = junk
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(STORED / name[:3], Path(scratch, name[:3])))
        Path(scratch, name).write_bytes(data[: int(kept * len(data))])
        try:
            report = allranks.load(copy)
        except allranks.AllranksError as error:
            assert scratch in str(error)
        else:
            assert str(report).startswith(report.summary[:4])
            assert verdict_html(*evidence_of(report))
            assert len(report.events) > 0


@pytest.mark.parametrize(
    ("later_entries", "cause"),
    [
        ([{"state": "done"}, {"formed_size": 2}], "error"),
        ([{"formed_size": 2}, {"state": "done"}], "error"),
        ([{"state": "failed"}, {"formed_size": 2}], "mismatch"),
    ],
)
def test_a_rank_that_joins_while_its_agent_finds_the_job_formed_is_not_left_outside(tmp_path, later_entries, cause):
    trace = write_cell(tmp_path, Job(2, recorded=True).launch([0, 1]).raises([1]).cell())
    with open(trace / "rank-1" / records.STATUS, "ab") as journal:
        for fields in [{}, *later_entries]:
            journal.write(encode(Join(EPOCH, JAX_INIT, rank=1, size=2, **fields)))
    assert allranks.load(trace).cause == cause
