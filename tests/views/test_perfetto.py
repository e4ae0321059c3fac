import itertools
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.findings import Verdict
from allranks.diagnosis.verdict import diagnose
from allranks.trace.records import ANY, Kind
from allranks.trace.tables import Operation
from allranks.views.perfetto import Export
from tests.made_up import EPOCH, Job
from tests.views.scenes import extra_norm
from tests.views.untraced import untraced_calls


def events(cell, phase, verdict=None):
    trace = json.loads("".join(Export(cell, verdict or Verdict(Evidence(cell))).text()))
    return [event for event in trace["traceEvents"] if event["ph"] == phase]


def test_a_record_is_a_wait_and_a_call_in_microseconds():
    cell = Job(1).launch([0], entered=EPOCH + 1_200_000, line=7).cell()
    wait, call = events(cell, "X")
    assert (wait["name"], wait["ts"], wait["dur"]) == ("wait for all-reduce f32[4]", 1_000, 200)
    assert (call["name"], call["ts"], call["dur"]) == ("all-reduce f32[4]", 1_200, 300)
    assert call["args"]["line"] == "train.py:7"


def test_an_untraced_call_is_a_slice_without_a_group_or_position():
    done, waiting = events(untraced_calls(), "X")
    assert (done["name"], done["cat"], done["ts"], done["dur"]) == ("Win_fence", "untraced", 1_000, 500)
    assert (waiting["cat"], waiting["dur"]) == ("open", 1_001_000)
    assert waiting["args"] == {"kind": "untraced", "state": "entered", "peers": "unknown", "line": "train.py:4"}


def test_ranks_and_devices_are_named():
    cell = Job(2).launch([0]).add([1], Kind.MARK, Operation("psum"), device=3).cell()
    names = [(event["pid"], event["args"]["name"]) for event in events(cell, "M") if "name" in event["args"]]
    assert sorted(names) == [(1, "cell"), (1, "rank 0"), (2, "device 3"), (2, "rank 1")]


def test_the_divergence_is_flagged_on_each_rank():
    cell = extra_norm()
    flags = [(event["pid"], event["ts"], event["args"]["culprit"]) for event in events(cell, "i", diagnose(cell))]
    assert flags == [(1, 8_000, False), (2, 9_000, True), (3, 8_000, False)]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(*[st.integers(0, 9_000)] * 3).map(sorted), max_size=12))
def test_slices_on_one_track_nest_however_the_records_overlap(times):
    job = Job(1)
    for start, entered, end in times:
        job.launch([0], start=EPOCH + start, entered=EPOCH + entered, end=EPOCH + end)
    slices = events(job.cell(), "X")
    assert sum(event["cat"] == "collective" for event in slices) == len(times)
    for first, second in itertools.permutations(slices, 2):
        if first["tid"] == second["tid"]:
            assert not first["ts"] < second["ts"] < first["ts"] + first["dur"] < second["ts"] + second["dur"]


def test_a_file_past_the_limit_keeps_the_divergence_and_the_last_calls_and_says_so():
    job = Job(3)
    for step in range(1, 101):
        job.mpi([0, 1]).mpi([2], count=9 if step == 30 else 4)
    cell = job.end().cell()
    export = Export(cell, diagnose(cell), max_records=12)
    trace = json.loads("".join(export.text()))
    own = [event for event in trace["traceEvents"] if event["pid"] == 3]
    assert [event["args"]["position"] for event in own if event["ph"] == "X"] == [29, 30, 31, 100]
    assert "96 records are left out" in [event["name"] for event in own]
    assert trace["otherData"]["left out"].startswith("This file holds 12 of 300 records")


def test_like_calls_keep_their_own_tags_and_positions_and_any_text():
    job = Job(2).send(0, 1, tag=0).send(0, 1, tag=7).receive(0, 1, tag=ANY).mpi([0]).mpi([0]).barrier([0], "5% {0} %d")
    found = [(event["name"], event["args"].get("position")) for event in events(job.cell(), "X")]
    assert [name for name, _ in found[:3]] == [
        "Send f32[4] to rank 1 tag 0",
        "Send f32[4] to rank 1 tag 7",
        "Recv f32[4] from rank 1",
    ]
    assert [position for _, position in found[3:5]] == [1, 2]
    assert found[5][0] == "barrier '5% {0} %d'"


def test_open_requests_get_a_track_each_which_later_ones_use_again():
    job = Job(2)
    for burst, request in itertools.product((0, 10**9), range(50)):
        start = EPOCH + burst + request * 1_000
        job.send(0, 1, start=start, entered=start, end=start + 1_000_000)
    tracks = [event["tid"] for event in events(job.cell(), "X")]
    assert len(set(tracks)) == 50 and tracks[50:] == tracks[:50]
    assert {event.get("tid") for event in events(job.cell(), "M")} >= set(tracks)
