import json

from allranks.diagnosis.verdict import diagnose
from allranks.trace.entries import Frame, Operation, Stack, Thread
from allranks.trace.records import Kind, State
from allranks.views.model import Model
from tests.made_up import EPOCH, MILLISECOND, Job
from tests.views.scenes import extra_norm, training


def model_of(cell):
    return Model(cell, diagnose(cell)).json()


def cells(cell, panel):
    return [line["cells"] for table in model_of(cell)["panels"][panel] for line in table["lines"]]


def test_a_loop_is_folded_and_the_divergence_stands_side_by_side():
    (table,) = model_of(extra_norm(steps=500))["panels"]["collectives"]
    assert table["header"] == ["", "position", "", "ranks 0,2", "rank 1"]
    sides = ["all-reduce f32[4]  step  train.py:3\nnot finished", "all-reduce f32[]  norm  train.py:5\nnot finished"]
    assert [line["cells"] for line in table["lines"]] == [
        ["", "1-1000", "x 500", "all-reduce f32[4]  step  train.py:3"],
        ["", "", "", "all-gather f32[6,4]  solve  train.py:4"],
        ["▶", "1001", "", *sides],
    ]


def test_calls_that_never_repeat_are_cut_off_with_their_number():
    job = Job(2)
    for count in range(1, 101):
        job.mpi(job.all, count=count)
    lines = cells(job.end().cell(), "collectives")
    assert (lines[0][-1], lines[1][1], lines[-1][1]) == ("76 earlier collectives", "77", "100")


def test_later_rows_that_differ_are_marked_differently_from_the_first():
    job = Job(2).mpi([0], count=1).mpi([0], count=2).mpi([1], count=2).mpi([1], count=1).mpi([0, 1])
    assert [line[0] for line in cells(job.end().cell(), "collectives")] == ["▶", "≠", ""]


def test_the_shape_table_has_each_distinct_collective_once_and_the_divergence_first():
    assert cells(extra_norm(steps=500), "shapes") == [
        ["▶", "1001", "1", "all-reduce f32[4]", "all-reduce f32[]"],
        ["", "1", "500", "all-reduce f32[4]"],
        ["", "2", "500", "all-gather f32[6,4]"],
    ]


def test_the_group_in_which_ranks_part_comes_before_busier_ones():
    job = Job(3).mpi(range(3)).mpi(range(3))
    for rank in (0, 1):
        job.mpi([rank], count=rank + 1, members=[0, 1], group="pair", state=State.HELD)
    tables = model_of(job.cell())["panels"]["collectives"]
    assert [table["caption"] for table in tables] == ["group pair (0-1)", "group 0-2"]


def test_the_source_marks_the_line_and_says_who_stands_where():
    (table,) = model_of(extra_norm())["panels"]["source"]
    assert [(line["look"], line["cells"]) for line in table["lines"] if "look" in line] == [
        ("differs", ["3", "x = step(x)", "◀ ranks 0,2"]),
        ("divergence", ["5", "print(norm(x))", "◀ rank 1"]),
    ]


def test_of_a_long_file_only_the_lines_near_calls_are_shown():
    job = Job(2).launch([0, 1], line=100).launch([0, 1], line=900)
    job.tables.sources["train.py"] = "pass\n" * 1_000
    numbers = [line[0] for line in cells(job.end().cell(), "source")]
    assert numbers == [*map(str, range(95, 106)), "⋮", *map(str, range(895, 906))]


def test_a_compile_with_a_reason_comes_first():
    assert cells(extra_norm(), "compiles") == [
        ["rank 1", "norm", "train.py:5", "500 µs", "x was f32[4], is f32[5]"],
        ["ranks 0-2", "step", "train.py:2", "500 µs", ""],
    ]


def test_a_trace_is_listed_only_where_no_compile_followed():
    job = Job(1).add([0], Kind.TRACE, Operation("f", reason="new shape")).compile([0], "f", "new shape")
    job.add([0], Kind.TRACE, Operation("g", reason="new dtype"))
    assert [line[1] for line in cells(job.end().cell(), "compiles")] == ["f", "trace g"]


def test_a_wait_that_may_yet_end_shows_the_suspicion_the_waiters_and_the_stack():
    stack = Stack(EPOCH, (Thread("MainThread", True, (Frame("train.py", 7, "load", "queue.get()"),)),))
    cell = Job(3).launch([0, 1], state=State.HELD).set([2], stack=stack).cell(after=5)
    assert "So far: " in model_of(cell)["verdict"]
    assert cells(cell, "waiting") == [["ranks 0-1", "rank 2", "all-reduce f32[4]", "train.py:1", "5.0 s"]]
    assert cells(cell, "stacks") == [["train.py:7", "load", "queue.get()"]]


def test_the_stragglers_panel_says_how_long_the_others_waited():
    late = EPOCH + 901 * MILLISECOND
    job = Job(3).launch([0, 1], end=late + 1).launch([2], start=late, entered=late, end=late + 1)
    assert cells(job.end().cell(after=1), "stragglers") == [["rank 2", "900.0 ms"]]


def test_a_log_has_no_times_to_show():
    job = Job(2, cut="log").mpi([0], end=EPOCH + 10**9).mpi([1]).mpi([0], state=State.ENTERED)
    cell = job.cell(after=5)
    assert not model_of(cell)["timeline"]["timed"]
    assert cells(cell, "stragglers") == []
    assert cells(cell, "waiting") == [["rank 0", "rank 1", "Allreduce f32[4] SUM", "train.py:1"]]


def test_a_cell_without_records_has_a_row_and_no_panels():
    model = model_of(Job(2).end().cell())
    assert [row["label"] for row in model["timeline"]["rows"]] == ["ranks 0-1"]
    assert not any(model["panels"].values())


def test_a_million_events_on_a_thousand_ranks_make_a_small_model():
    assert len(json.dumps(model_of(training(1_024, 1_000)))) < 30_000
