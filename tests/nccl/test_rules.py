"""A verdict claims no more than NCCL's counts prove."""

import json

import msgspec
import pytest

from allranks.agent.nccl.answers import from_json, from_text
from allranks.diagnosis.verdict import diagnose
from allranks.report import Report
from allranks.trace.entries.nccl import NcclProcess, NcclStatus
from allranks.trace.records import State
from allranks.trace.sightings import ThreadState
from tests.made_up import EPOCH, Job
from tests.nccl.service import HOST, as_json, as_text
from tests.peek.test_rules import on_accelerators, report_on

LATER = EPOCH + 10**9
PIDS = [100, 101, 102, 103]


def in_json(*counts):
    return from_json(as_json(list(zip(PIDS, counts))).encode(), PIDS[0])


def in_text(*counts):
    return from_text(as_text(list(zip(PIDS, counts))).encode())


def report_with(first, second=None, *, time=LATER, processes=None):
    job = Job(4, timeout=5).launch(range(4), state=State.ENTERED)
    for rank, process in enumerate(processes or [NcclProcess(LATER, pid, (HOST,)) for pid in PIDS]):
        job.set([rank], nccl_process=process)
    cell = job.set([0], nccl=NcclStatus(time, (first, second or first), 1)).cell(after=9)
    return Report(cell, diagnose(cell))


@pytest.mark.parametrize("answer", [in_json, in_text])
@pytest.mark.parametrize(
    ("counts", "culprits", "says"),
    [
        ((41, 41, 40, 41), [2], "none has come out; rank 2 (GPU 2) never launched NCCL's AllReduce 41"),
        ((1, 0, 1, 1), [1], "rank 1 (GPU 1) never launched NCCL's AllReduce 1"),
        ((41, 41, 41, None), [3], "NCCL gets no answer from rank 3"),
        ((41, 41, 41, 41), [], "equal on all ranks, which proves nothing"),
        ((40, 40, 41, 40), [], "41 on rank 2 (GPU 2)"),
    ],
)
def test_counts_that_stay_put_name_only_who_is_behind_or_silent(answer, counts, culprits, says):
    report = report_with(answer(*counts))
    assert (report.cause, report.culprits) == ("runtime", culprits)
    assert says in str(report)


def test_counts_that_change_or_a_rank_that_answers_once_blame_nobody():
    assert "still launched" in str(report_with(in_json(41, 41, 40, 41), in_json(45, 45, 44, 45)))
    assert report_with(in_json(41, 41, 40, 41), in_json(45, 45, 44, 45)).culprits == []
    assert report_with(in_json(41, 41, 41, None), in_json(41, 41, 41, 41)).culprits == []


def test_a_rank_that_is_behind_since_it_waits_in_another_communicator_is_not_blamed():
    status = json.loads(as_json([(101, 8), (102, 7)]))  # rank 1 waits here
    [other] = json.loads(as_json([(101, 2), (100, 3)]))["communicators"]
    status["communicators"].append({**other, "hash": "0x5"})
    assert report_with(from_json(json.dumps(status).encode(), 100)).culprits == [2]


def test_ranks_with_one_pid_in_containers_are_told_apart_by_their_addresses():
    status = json.loads(as_json([(7, 41), (7, 40), (7, 41), (7, 41)]))
    for member in status["communicators"][0]["ranks"]:
        member["host"] = f"10.0.0.{3 - member['rank']}"
    answer = from_json(json.dumps(status).encode(), 7)
    processes = [NcclProcess(LATER, 7, (f"10.0.0.{rank}",)) for rank in range(4)]
    assert report_with(answer, processes=processes).culprits == [2]
    unknown = report_with(answer, processes=[*processes[:2], NcclProcess(LATER, 7), processes[3]])
    assert unknown.culprits == []
    assert "process 7 on 10.0.0.2 (GPU 1) never launched" in str(unknown)


def test_a_pid_that_only_one_rank_has_needs_no_address():
    processes = [NcclProcess(LATER, pid, ("10.0.0.1",)) for pid in PIDS]
    assert report_with(in_json(41, 41, 40, 41), processes=processes).culprits == [2]


def test_a_rank_that_waits_elsewhere_is_cleared_among_any_number_of_communicators():
    status = json.loads(as_json([(101, 2), (100, 3)]))
    [first], [last] = status["communicators"], json.loads(as_json([(101, 8), (102, 7)]))["communicators"]
    status["communicators"] = [*({**first, "hash": f"0x{index}"} for index in range(300)), {**last, "hash": "0xf"}]
    assert report_with(from_json(json.dumps(status).encode(), 100)).culprits == [2]


def test_peek_does_not_blame_a_rank_that_is_behind_since_it_still_compiles():
    status, sightings = NcclStatus(1, (in_json(41, 40),) * 2, 5), []
    for pid, seen in zip(PIDS, on_accelerators(5, 5)):
        sightings.append(msgspec.structs.replace(seen, nccl_process=NcclProcess(1, pid, (HOST,)), nccl=status))
    compiling = msgspec.structs.replace(sightings[1].place, state=ThreadState.COMPILING)
    sightings[1] = msgspec.structs.replace(sightings[1], place=compiling, busy=True, computes=True)
    assert report_on(sightings[0], sightings[1]).cause == "none"


def test_an_answer_from_before_the_last_call_says_nothing():
    assert "NCCL" not in str(report_with(in_json(41, 41, 40, 41), time=EPOCH))


@pytest.mark.parametrize(
    ("status", "cause", "culprits", "says"),
    [
        (NcclStatus(1, (in_json(41, 40),) * 2, 5), "runtime", [1], "rank 1 (GPU 1) never launched"),
        (NcclStatus(1, (in_json(41, 41),) * 2, 5), "none", [], "proves nothing"),
        (NcclStatus(1, failure="it did not answer in time"), "none", [], "but it did not answer in time."),
    ],
)
def test_peek_finds_a_hang_among_ranks_that_wait_for_their_gpus_only_by_the_counts(status, cause, culprits, says):
    sightings = []
    for pid, seen in zip(PIDS, on_accelerators(5, 5)):
        sightings.append(msgspec.structs.replace(seen, nccl_process=NcclProcess(1, pid, (HOST,)), nccl=status))
    report = report_on(*sightings)
    assert (report.cause, report.culprits) == (cause, culprits)
    assert says in str(report)
