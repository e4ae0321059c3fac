"""The last states of made-up ranks, on their way through a log."""

import ast
import json
import random
from pathlib import Path

import numpy as np
import pytest

import allranks
from allranks.agent.to_storage.standing import Standing
from allranks.diagnosis.verdict import diagnose
from allranks.source.skeleton import merge_skeletons, skeleton
from allranks.trace.entries.process import Message, ProcessState
from allranks.trace.entries.startup import MPI_INIT, Join
from allranks.trace.entries.variables import Question, Reading, Variables
from allranks.trace.last_state.abridging import abridge
from allranks.trace.last_state.calls import latest_records, pack_calls, unpack_rings
from allranks.trace.last_state.lines import StateName, to_lines
from allranks.trace.reading.load import load_run
from allranks.trace.reading.rings import read_ring
from allranks.trace.records import STATUS, TABLES, State
from allranks.trace.redaction import redact_files, redact_source
from allranks.trace.tables import Source
from allranks.trace.writing.live import encode
from tests.made_up import EPOCH, Job
from tests.on_disk import write_cell


def loop(job, steps):
    for _ in range(steps):
        job.mpi(job.all, line=3).send(0, 1, line=4).receive(1, 0, line=5)
    return job


def hang():
    return loop(Job(3, recorded=True, timeout=5), 3).mpi([0, 2], line=7, state=State.ENTERED).end([1]).cell(after=9)


def ran_on():
    """The ranks diverged hundreds of calls before they hang."""
    job = loop(Job(3, recorded=True, timeout=5), 2000)
    job.mpi([0, 2], line=3).mpi([1], reduction="MAX", line=3)
    return loop(job, 400).mpi([0], line=9, state=State.ENTERED).cell(after=9)


def death():
    return loop(Job(3, recorded=True), 3).mpi([1, 2], state=State.ENTERED).dies([0]).cell()


def stored(folder, cell):
    return load_run(write_cell(folder, cell))


def state_lines(run, rank, job="0000000a", stamp=1):
    files = run.files_of(rank)
    files[STATUS] += encode(Join(EPOCH, MPI_INIT, rank=rank, size=run.size, state="done"))
    return to_lines(StateName(job, rank, stamp), abridge(files, run.size).pack())


def all_lines(run, **name):
    return [line for rank in run.ranks for line in state_lines(run, rank, **name)]


def report_on(folder, *logs):
    paths = [folder / f"{number}.log" for number in range(len(logs))]
    for path, lines in zip(paths, logs):
        path.write_text("".join(line + "\n" for line in lines), newline="")
    return allranks.load(*paths)


@pytest.mark.parametrize("make", [hang, ran_on, death])
def test_the_states_give_the_verdict_of_the_traces_in_a_few_short_lines(tmp_path, make):
    run = stored(tmp_path / "trace", make())
    logs = [state_lines(run, rank) for rank in run.ranks]
    assert all(len(lines) <= 2 and max(map(len, lines)) < 1000 for lines in logs)
    from_traces = allranks.load(tmp_path / "trace")
    assert from_traces.findings
    assert report_on(tmp_path, *logs).findings == from_traces.findings


def test_records_come_back_as_they_were_but_for_older_times(tmp_path):
    files = stored(tmp_path, ran_on()).files_of(0)
    calls = latest_records(files, 1000)
    before = read_ring(files["mpi.ring"]).events[-1000:]
    after = read_ring(unpack_rings(pack_calls(calls, starts=[calls[500]["start"]]))["mpi.ring"]).events
    timeless = [name for name in before.dtype.names if name not in ("start", "entered", "end")]
    assert after[timeless].tolist() == before[timeless].tolist()
    assert after[[0, 500, -8, -1]].tolist() == before[[0, 500, -8, -1]].tolist()
    assert (np.diff(after["start"]) > 0).all()


@pytest.mark.parametrize(
    "form",
    [
        "[pod/train-0-abcde/main] 2031-01-02T03:04:05.678901234Z {}",
        " 2: {}",
        "[1,2]<stderr>:{}\r",
        "[2] step 7: 40%|####   | {}",
        "\x1b[36m(Worker pid=12)\x1b[0m {}",
        json.dumps({"textPayload": "@", "severity": "ERROR"}).replace("{", "{{").replace("}", "}}").replace("@", "{}"),
    ],
)
def test_labels_order_and_repeats_change_nothing(tmp_path, form):
    lines = all_lines(stored(tmp_path / "trace", hang()))
    mixed = [form.format(line) for line in lines] * 2 + ["loss 0.5"] * 3
    random.Random(0).shuffle(mixed)
    assert report_on(tmp_path, mixed, mixed[:2]).findings == allranks.load(tmp_path / "trace").findings


def test_a_rank_without_a_state_is_not_blamed(tmp_path):
    run = stored(tmp_path / "trace", hang())
    report = report_on(tmp_path, state_lines(run, 0), state_lines(run, 2))
    assert report.cause == "none"
    assert "These logs hold no state of rank 1." in " ".join(report.notes)


def test_a_state_that_was_taken_back_does_not_count(tmp_path):
    run = stored(tmp_path / "trace", hang())
    taken_back = [to_lines(StateName("0000000a", rank, 2), b"")[0] for rank in run.ranks]
    assert report_on(tmp_path, all_lines(run) + taken_back[1:2]).cause == "none"
    assert report_on(tmp_path, taken_back + all_lines(run)).cause == "none"
    assert report_on(tmp_path, taken_back + all_lines(run, stamp=3)).cause == "absent"


@pytest.mark.parametrize("spoil", [lambda line: line[:-40] + ".", lambda line: line.replace("1of1", "1of2")])
def test_a_damaged_state_is_said_to_be_and_no_older_one_takes_its_place(tmp_path, spoil):
    run = stored(tmp_path / "trace", hang())
    [line] = state_lines(run, 1, stamp=2)
    report = report_on(tmp_path, [*all_lines(run), spoil(line)])
    assert report.cause == "none"
    assert "The last state of rank 1 is cut short or damaged in the log." in report.notes


def test_of_two_attempts_the_later_in_the_log_counts_whatever_the_clocks_say(tmp_path):
    first = all_lines(stored(tmp_path / "first", death()), job="0000000b", stamp=9)
    second = all_lines(stored(tmp_path / "second", hang()))
    assert report_on(tmp_path, first + second).cause == "absent"


def test_a_rank_that_the_runtime_ends_for_a_frozen_one_is_not_blamed():
    words = "F0102 client.h:80] Terminating process because the JAX distributed service detected fatal errors."
    job = Job(2, recorded=True, timeout=300).launch([0, 1]).launch([0], state=State.ENTERED)
    job.dies([0], "aborted", after=100).set([0], messages=(Message(EPOCH, words),))
    verdict = diagnose(job.set([1], condition=ProcessState(EPOCH, "stopped")).cell(after=30))
    assert (verdict.cause, verdict.findings[0].culprits) == ("runtime", (1,))


SCRIPT = '''\
"""Trains."""
TOKEN = os.environ.get("TOKEN", "hf_x9Kq7ZpLm2") or "hf_x9Kq7ZpLm2"  # hf_x9Kq7ZpLm2

def load(path="hf_x9Kq7ZpLm2"):
    if path.endswith(".npy") and login(b"hf_x9Kq7ZpLm2", f"{path}?hf_x9Kq7ZpLm2"):
        return 1

@decorated("hf_x9Kq7ZpLm2")
def train(batch, mode):
    print(f"""hf_x9Kq7ZpLm2 é
    {batch}""", batch["x"], batch["hf_x9Kq7ZpLm2"])
    if mode == "eval":
        step(batch,
             "hf_x9Kq7ZpLm2")
'''


def test_a_skeleton_keeps_lines_and_the_names_in_conditions_and_no_other_text():
    redacted = redact_source(SCRIPT)
    assert "x9Kq" not in redacted
    of_train, of_load = skeleton(redacted, [13]), skeleton(redacted, [6])
    assert "load" not in of_train
    merged = merge_skeletons([of_train, of_load]).split("\n")
    assert merged[4] == """    if path.endswith(".npy") and login('...', '...'):"""
    assert merged[11] == '    if mode == "eval":'
    assert 'batch["x"]' in merged[10]


def test_redacted_real_files_have_their_statements_on_their_lines():
    def statements(text):
        nodes = ast.walk(ast.parse(text))
        return [(type(node), node.lineno, node.end_lineno) for node in nodes if isinstance(node, ast.stmt)]

    for path in sorted(Path(__file__).parent.glob("test_l*.py")):
        text = path.read_text()
        assert statements(redact_source(text)) == statements(text), path


def test_a_token_in_a_condition_stays_out_of_the_log_and_the_reason_is_still_given(tmp_path):
    source = 'if key == "hf_x9Kq7ZpLm2" and step > 2:\n    comm.Allreduce(x)\n'
    question = Question("train.py", "<module>", 1, "key == 'hf_x9Kq7ZpLm2' and step > 2")
    cell = Job(2, recorded=True, timeout=5).mpi([0], line=2, state=State.ENTERED).end([1]).cell(after=9)
    run, lines = stored(tmp_path / "trace", cell), []
    for rank in run.ranks:
        values = {"key": "'hf_x9Kq7ZpLm2'", "step": str(3 - rank)}
        answers = Variables(1, (Reading(question, 2, str(rank == 0), values),), unasked=True)
        files = run.files_of(rank)
        files[TABLES] += encode(Source("train.py", source))
        files[STATUS] += encode(answers)
        state = abridge(files, run.size)
        assert "x9Kq" not in repr(state) + repr(redact_files(files))
        lines += to_lines(StateName("0000000a", rank, 1), state.pack())
    text = " ".join(str(report_on(tmp_path, lines)).split())
    assert "diverge at train.py:1 if key == '...' and step > 2:" in text
    assert "step 3 on rank 0, 2 on rank 1" in text


def waiting_after(job, line):
    for _ in range(3):
        job.mpi(job.all, line=3)
    return job.mpi([0], line=line, state=State.ENTERED).cell(after=900)


@pytest.mark.parametrize(
    ("cell", "holds_up_all"),
    [
        (waiting_after(Job(3), line=3), True),
        (waiting_after(Job(3), line=4), False),  # the others may do the rest of the work
        (waiting_after(Job(3).mpi(range(3), "Split", line=1), line=3), False),  # or work in a group of their own
    ],
)
def test_without_a_verdict_only_a_wait_that_all_ranks_share_may_end_the_job(tmp_path, cell, holds_up_all):
    standing = Standing(stored(tmp_path, cell).files_of(0), is_stopped=False)
    assert standing.holds_up_all(3) == holds_up_all
