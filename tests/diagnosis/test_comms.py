"""The table of what a cell communicated, and the counts of the quiet line, on made-up and stored traces."""

from pathlib import Path

import pytest

import allranks
from allranks.diagnosis.traffic.comms import rows
from allranks.diagnosis.verdict import diagnose
from allranks.english import size_text
from allranks.report import Report, evidence_of
from allranks.trace.entries.base import Frame
from allranks.trace.records import Flag, Kind, State
from allranks.trace.shapes import bytes_of
from allranks.trace.tables import MOST_COLLECTIVES, Collective, Operation
from allranks.views.comms import comms_table
from tests.made_up import Job

TESTS = Path(__file__).parents[1]


def launch(job, *collectives, ranks=None, devices=(), **record):
    operation = Operation("step", collectives, devices=devices)
    return job.add(ranks or job.all, Kind.COLLECTIVE, operation, flags=Flag.LAUNCH, **record)


def report(job):
    cell = job.end().cell()
    return Report(cell, diagnose(cell))


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        *{"f32[]": 4, "bf16[3,5]": 30, "pred[7]": 7, "c128[2]": 32, "f8e4m3fn[9]": 9, "f32[0,4]": 0}.items(),
        *{"s4[5]": 3, "u2[8]": 2, "f4e2m1fn[6]": 3, "f32[<=8]": 32, "(f32[2], (s64[], token[]))": 16}.items(),
        *{"": None, "3 items": None, "(f32[2], f32[3": None}.items(),
    ],
)
def test_the_size_of_a_shape(shape, size):
    assert bytes_of(shape) == size


def test_sizes_are_in_powers_of_a_thousand():
    sizes = [0, 999, 1000, 999_949, 999_950, 2**22, 10**19]
    assert list(map(size_text, sizes)) == ["0 B", "999 B", "1.0 kB", "999.9 kB", "1.0 MB", "4.2 MB", "10,000.0 PB"]


@pytest.mark.parametrize(
    ("context", "calls", "note"),
    [
        ("in a loop of 1 step", 2, ""),
        ("in the condition of a loop of 4 steps, in a loop of 3 steps", 30, ""),
        ("in a loop of 4 steps, in a loop", 8, "in a loop whose trip count is unknown, counted once"),
        ("in branch 1, in a loop of 3 steps", 6, "in a branch, counted as taken"),
    ],
)
def test_the_table_and_the_quiet_line_count_the_same_trips(context, calls, note):
    collective = Collective("all-reduce", "f32[4]", context=context)
    found = report(launch(launch(Job(2), collective), collective))
    assert found.comms[["calls", "total", "note"]].to_numpy().tolist() == [[calls, 16 * calls, note]]
    assert f" {calls} collectives" in found.summary


def test_the_largest_total_comes_first_and_a_collective_without_a_line_has_that_of_its_launch():
    small = Collective("all-reduce", "f32[4]", context="in a loop of 9 steps", frame=Frame("model.py", 3, "loss"))
    found = rows(launch(Job(2), Collective("all-gather", "f32[8]"), small, line=7).cell())
    assert [(str(row.frame), row.total) for row in found] == [("model.py:3", 144), ("train.py:7", 32)]


def test_calls_that_never_began_are_left_out_and_open_ones_are_named():
    job = Job(2).launch([0, 1], line=1, state=State.PENDING)
    for state in (State.HELD, State.REFUSED, State.FAILED):
        job.launch([0, 1], line=2, state=state)
    assert [(row.frame.line, row.note) for row in rows(job.cell())] == [(1, "not all calls have finished")]


def test_ranks_that_differ_get_rows_of_their_own():
    job = Job(4).mpi(range(4)).mpi([0, 1], line=2, members=[0, 1]).mpi([0, 1], line=2, members=[0, 1])
    found = report(job.mpi([2, 3], line=2, members=[2, 3]))
    assert found.comms[["line", "calls", "ranks", "note"]].to_numpy().tolist() == [
        [2, 2, "0-1", "among ranks 0-1"],
        [1, 1, "0-3", ""],
        [2, 1, "2-3", "among ranks 2-3"],
    ]
    assert "3 collectives" in found.summary
    assert comms_table(job.cell()).caption == "train.py communicated 48 B on ranks 0-1, and less on the others."


def test_subgroups_and_collectives_within_a_rank_are_named():
    job = launch(Job(4), *(Collective("all-reduce", "f32[]", groups=g) for g in ("0-1 | 2-3", "0 | 1 | 2 | 3")))
    found = report(job.mpi([0], members=[0], count=1))
    assert found.comms.note.tolist() == ["among ranks 0-1 | 2-3", "within one rank", "within one rank"]
    assert "1 collective (and 2 within a rank)," in found.summary


def test_messages_are_counted_once_and_sized_at_their_senders():
    found = report(Job(3).send(0, 1).send(0, 2).receive(1, 0, count=99).receive(2, 0, count=99))
    assert found.summary == "no divergence: 3 ranks, 2 messages, 0 compiles"
    assert found.comms.note.tolist() == ["to ranks 1-2", "from rank 0; its size is listed at the sender"]
    assert found.comms.total.sum() == 32


@pytest.mark.parametrize("guard", [True, False])
def test_a_wait_is_given_only_where_it_is_the_rows_own(guard):
    job = launch(Job(2, guard=guard), Collective("all-gather", "f32[9]"), Collective("all-reduce", "f32[8]"))
    job.launch([0, 1], shape="f32[7]").mpi([0, 1], count=6).mpi([0, 1], "Iallreduce", count=5)
    comms = report(job).comms
    assert comms.waited.notna().tolist() == [False, False, guard, True, False]
    assert comms.program_waited.notna().tolist() == [guard, guard, guard, False, False]
    assert comms.waited[3] == pytest.approx(0.0005)
    assert ("A wait in brackets" in comms_table(job.cell()).caption) == guard


def test_a_flagged_row_is_marked_and_advised_on():
    gathers = [("f32[4096,256]", False), ("f32[1024,256]", True), ("f32[8]", True)]
    table = comms_table(launch(Job(2), *(Collective("all-gather", s, whole=w) for s, w in gathers)).cell())
    assert table.header == ["line", "code", "kind", "shape", "bytes", "calls", "total", "note"]
    assert table.rows[1][3:] == ["f32[1024,256]", "1.0 MB", "1", "1.0 MB", "rebuilds the whole array"]
    assert (table.marked, [frame.line for frame in table.frames]) == ({1}, [1, 1, 1])
    assert "out_shardings" in table.caption


@pytest.mark.parametrize(("devices", "flagged"), [((0, 1), True), ((0, 1, 2, 3), False)])
def test_an_older_trace_flags_a_gather_that_is_sure_to_span_all_devices(devices, flagged):
    [row] = rows(launch(Job(2), Collective("all-gather", "f32[1000000]", groups="0-1"), devices=devices).cell())
    assert row.flagged == flagged


def test_what_is_lost_is_said():
    job = launch(Job(2), *[Collective("all-reduce", "f32[]")] * MOST_COLLECTIVES).set([1], overwritten=True)
    found = report(job)
    assert "at least 2,000 collectives" in found.summary
    assert found.comms.attrs["caveats"] == [
        "The first records of rank 1 were overwritten, so calls and totals are lower bounds.",
        "Only the first 2,000 collectives of step are listed.",
    ]
    assert comms_table(job.cell()).caption.endswith(" ".join(found.comms.attrs["caveats"]))


def test_nothing_is_claimed_only_of_a_whole_trace():
    assert comms_table(Job(2).end().cell()).caption == "train.py communicated nothing."
    assert comms_table(Job(2).cell()).caption == "train.py communicated nothing so far."
    assert comms_table(Job(2, gaps=("Lost.",)).cell()).caption == "The trace shows no communication. Lost."
    assert report(Job(2)).comms["bytes"].tolist() == []


@pytest.mark.parametrize(("name", "row"), [("jax", [23, "all-gather", 96, 5]), ("mpi", [22, "Allreduce", 4, 1])])
def test_stored_traces_of_format_1(name, row):
    comms = allranks.load(TESTS / "trace" / "format-1" / name).comms
    assert comms[["line", "kind", "bytes", "calls"]].to_numpy().tolist() == [row]


def test_a_log_gives_calls_but_neither_sizes_nor_waits():
    found = allranks.load(TESTS / "logs" / "samples" / "healthy_training.log")
    assert f" {found.comms.calls.sum()} collectives" in found.summary
    assert found.comms.waited.isna().all()
    assert found.comms[found.comms.kind == "Allreduce"]["bytes"].isna().tolist()[:1] == [True]
    assert "no sizes" in comms_table(evidence_of(found)[0]).caption


def test_an_older_trace_gets_the_note_on_recompiles_from_its_reasons():
    job = Job(2)
    for n in range(5):
        job.compile([0, 1], reason=f"argument x was f32[{n}] and is now f32[{n + 1}]").compile([0, 1], "<lambda>")
    [note] = report(job.compile([0, 1], reason="argument y was s32[] and is now f32[]")).notes
    assert note.startswith("JAX compiled step 6 times at train.py:1: argument x was f32[4] and is now f32[5].")
