import json

import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.trace.cell import LOG
from allranks.trace.entries.base import Frame
from allranks.trace.entries.process import Stack, Thread
from allranks.trace.records import Flag, Kind, State
from allranks.trace.tables import Collective, Operation
from allranks.views.model import Model
from tests.made_up import EPOCH, Job
from tests.views.scenes import extra_norm, training, under_way


def model_of(cell):
    return Model(cell, diagnose(cell)).json()


def panels_of(cell, **options):
    """The tables of each panel, by its name."""
    return {panel["name"]: panel["tables"] for panel in Model(cell, diagnose(cell), **options).json()["panels"]}


def cells(cell, panel, **options):
    return [line["cells"] for table in panels_of(cell, **options)[panel] for line in table["lines"]]


def test_a_loop_is_folded_and_the_divergence_stands_side_by_side():
    (table,) = panels_of(extra_norm(steps=500))["collectives"]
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
    tables = panels_of(job.cell())["collectives"]
    assert [table["caption"] for table in tables] == ["group pair (0-1)", "group 0-2"]


def test_the_source_marks_the_line_and_says_who_stands_where():
    (table,) = panels_of(extra_norm())["source"]
    assert [(line["look"], line["cells"]) for line in table["lines"] if "look" in line] == [
        ("differs", ["3", "x = step(x)", "◀ ranks 0,2"]),
        ("divergence", ["5", "print(norm(x))", "◀ rank 1"]),
    ]


def test_of_a_long_file_only_the_lines_near_calls_are_shown():
    job = Job(2).launch([0, 1], line=100).launch([0, 1], line=900)
    job.tables.sources["train.py"] = "pass\n" * 1_000
    numbers = [line[0] for line in cells(job.end().cell(), "source")]
    assert numbers == [*map(str, range(95, 106)), "⋮", *map(str, range(895, 906))]


def test_every_line_that_communicates_can_be_selected_in_a_long_file():
    job = Job(2)
    for line in range(30, 900, 30):
        job.launch(job.all, line=line)
    job.tables.sources["train.py"] = "pass\n" * 1_000
    panels = panels_of(job.end().cell())
    listed, shown = ({line.get("line") for line in panels[name][0]["lines"]} for name in ("communication", "source"))
    assert len(listed) == 29
    assert listed <= shown


def test_a_flagged_gather_is_listed_however_many_larger_rows_there_are():
    job = Job(2)
    for line in range(1, 41):
        job.launch(job.all, shape="f32[9000,1000]", line=line)
    gather = Collective("all-gather", "f32[1000,1000]", whole=True)
    job.add(job.all, Kind.COLLECTIVE, Operation("step", (gather,)), line=50, flags=Flag.LAUNCH)
    (table,) = panels_of(job.end().cell())["communication"]
    assert [line["line"] for line in table["lines"] if "look" in line] == [50]
    assert table["footer"] == "and 11 more rows"


def test_a_compile_with_a_reason_comes_first():
    assert cells(extra_norm(), "compiles") == [
        ["rank 1", "norm", "train.py:5", "500 µs", "x was f32[4], is f32[5]"],
        ["ranks 0-2", "step", "train.py:2", "500 µs", ""],
    ]


def test_a_trace_is_listed_only_where_no_compile_followed():
    job = Job(1).add([0], Kind.TRACE, Operation("f", reason="new shape")).compile([0], "f", "new shape")
    job.add([0], Kind.TRACE, Operation("g", reason="new dtype"))
    assert [line[1] for line in cells(job.end().cell(), "compiles")] == ["f", "trace g"]


def test_a_call_that_is_merely_open_gets_no_word_in_the_verdict():
    verdict = model_of(Job(2).launch([0, 1], state=State.ENTERED).cell(after=3))["verdict"]
    assert "no finding so far" in verdict
    assert "So far" not in verdict


def test_a_long_wait_that_may_yet_end_shows_a_note_the_waiters_and_the_stack():
    stack = Stack(EPOCH, (Thread("MainThread", True, (Frame("train.py", 7, "load", "queue.get()"),)),))
    cell = Job(3).launch([0, 1], state=State.HELD).set([2], stack=stack).cell(after=5)
    assert "note: So far: rank 2 stays in host code" in model_of(cell)["verdict"]
    assert "(blocked" not in model_of(cell)["verdict"]
    assert cells(cell, "waiting") == [["ranks 0-1", "rank 2", "all-reduce f32[4]", "train.py:1", "5.0 s"]]
    assert cells(cell, "stacks") == [["train.py:7", "load", "queue.get()"]]


def test_a_stack_says_how_old_it_is_and_one_that_was_passed_shows_only_while_it_is_fresh():
    stack = Stack(EPOCH, (Thread("MainThread", True, (Frame("train.py", 7, "load", "queue.get()"),)),))

    def captions(after, live):
        cell = Job(2).set([0], stack=stack).set([1], passed_stack=stack).cell(after=after)
        return [table["caption"] for table in panels_of(cell, live=live)["stacks"]]

    assert captions(1, live=True) == ["ranks 0-1, taken 1.0 s ago, innermost first"]
    assert captions(5, live=True) == ["rank 0, taken 5.0 s ago, innermost first"]
    assert captions(1, live=False) == ["rank 0, taken 1.0 s before the trace ends, innermost first"]


@pytest.mark.parametrize(("size", "rows"), [(3, ["rank 0", "rank 1", "rank 2"]), (20, ["ranks 0-19"])])
def test_in_a_running_cell_a_rank_that_is_behind_neither_differs_nor_changes_the_rows(size, rows):
    for update in range(4):
        cell = under_way(update, size)
        assert [row.label for row in Model(cell, diagnose(cell), live=True).timeline.rows] == rows
        (table,) = panels_of(cell, live=True)["collectives"]
        assert table["header"][3:] == [f"ranks 0-{size - 1}"]
        assert [(line["cells"][1], line["look"]) for line in table["lines"]] == [(f"1-{20 + update}", "repeated")]


def awaited(job):
    return {line[0]: line[1] for line in cells(job.cell(after=5), "waiting")}


def test_ranks_at_different_calls_have_not_all_arrived():
    job = Job(3).launch([0], state=State.HELD).launch([1], shape="f32[]", state=State.HELD)
    assert awaited(job) == {
        "rank 0": "rank 2; rank 1, at a different call",
        "rank 1": "rank 2; rank 0, at a different call",
    }
    assert awaited(job.launch([2], state=State.HELD))["rank 1"] == "ranks 0,2, at a different call"
    job = Job(2).mpi([0], state=State.ENTERED).mpi([1], dtype="i32", state=State.ENTERED)
    assert awaited(job)["rank 0"] == "rank 1, at a different call"


def test_only_ranks_in_one_call_have_all_arrived():
    assert awaited(Job(2).launch([0, 1], state=State.ENTERED)) == {"ranks 0-1": "all have arrived"}
    job = Job(2).add([0], Kind.UNTRACED, Operation("Win_fence"), state=State.ENTERED)
    assert awaited(job) == {"rank 0": "the trace cannot say"}


@pytest.mark.parametrize(
    ("operands", "name"),
    [(["x"], "step"), (["p[0]"], "step(p[0])"), (["p[0]", "p[1]"], "step(p[0]) | step(p[1])")],
)
def test_a_loop_stays_one_row_when_its_operands_are_no_longer_named(operands, name):
    job = Job(2)
    for number in range(600):
        job.launch(job.all, operands=[operands[number % len(operands)]] if number < 256 else ())
    cell = job.end().cell()
    assert cells(cell, "collectives") == [["", "1-600", "x 600", f"all-reduce f32[4]  {name}  train.py:1"]]
    assert cells(cell, "shapes") == [["", "1", "600", "all-reduce f32[4]"]]
    model = model_of(cell)
    keys = {call["key"] for call in model["timeline"]["layers"][0]["calls"]}
    assert [*keys] == panels_of(cell)["collectives"][0]["lines"][0]["keys"]


def test_a_log_has_no_times_to_show():
    job = Job(2, source=LOG).mpi([0], end=EPOCH + 10**9).mpi([1]).mpi([0], state=State.ENTERED)
    cell = job.cell(after=5)
    assert not model_of(cell)["timeline"]["timed"]
    assert cells(cell, "delays") == []
    assert cells(cell, "waiting") == [["rank 0", "rank 1", "Allreduce f32[4] SUM", "train.py:1"]]


def test_a_cell_without_records_has_a_row_and_no_panels():
    model = model_of(Job(2).end().cell())
    assert [row["label"] for row in model["timeline"]["rows"]] == ["ranks 0-1"]
    assert not any(panel["tables"] or panel["charts"] or panel["remarks"] for panel in model["panels"])


def test_a_million_events_on_a_thousand_ranks_make_a_small_model():
    assert len(json.dumps(model_of(training(1_024, 1_000)))) < 30_000
