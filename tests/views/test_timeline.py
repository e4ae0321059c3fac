import dataclasses
import io

import pytest
from PIL import Image

from allranks.diagnosis.verdict import diagnose
from allranks.trace.entries.cells import Return
from allranks.trace.records import Kind, State
from allranks.trace.tables import Operation
from allranks.views.folds import MAX_FOLDS
from allranks.views.model import Model
from allranks.views.picture import draw
from allranks.views.spans import STYLES
from tests.made_up import EPOCH, MILLISECOND, Job
from tests.views.scenes import extra_norm, training
from tests.views.untraced import untraced_calls

TITLE = 26  # pixels above the picture's first row


def timeline_of(cell):
    return Model(cell, diagnose(cell)).timeline


def labels(cell):
    return [row.label for row in timeline_of(cell).rows]


def milliseconds(cell, row=0):
    spans = timeline_of(cell).rows[row].spans.tolist()
    return [(STYLES[style], start / MILLISECOND, end / MILLISECOND) for start, end, style, _ in spans]


def test_ranks_that_behave_alike_share_a_row():
    assert labels(training(1_024, 10)) == ["ranks 0,2-1023", "rank 1"]


def test_ranks_that_all_differ_fill_a_bounded_number_of_rows():
    job = Job(100)
    for rank in job.all:
        job.compile([rank], line=rank + 1)
    rows = timeline_of(job.end().cell()).json()["rows"]
    assert len(rows) == MAX_FOLDS
    assert (rows[-1]["label"], rows[-1]["note"]) == ("ranks 15-99", "these ranks may differ; only rank 15 is drawn")


def test_each_device_of_a_deep_trace_has_a_row():
    job = Job(1).launch([0])
    for device in (0, 1, 0):
        job.add([0], Kind.MARK, Operation("psum"), device=device)
    rows = timeline_of(job.end().cell()).rows
    assert [(row.label, len(row.spans)) for row in rows] == [("rank 0", 1), ("device 0", 2), ("device 1", 1)]


def test_a_record_is_a_wait_and_then_the_call_and_stays_open_until_now():
    job = Job(1).launch([0], entered=EPOCH + 1_250_000).launch([0], state=State.REFUSED, entered=0)
    assert milliseconds(job.launch([0], state=State.HELD).cell(after=1)) == [
        ("wait", 1, 1.25),
        ("collective", 1.25, 1.5),
        ("stopped", 2, 2.5),
        ("open", 3, 1_004),
    ]


@pytest.mark.parametrize(("host", "start"), [("host", 1), ("other", 0)])
def test_only_ranks_on_one_host_share_their_time_zero(host, start):
    cell = Job(2).compile([0], "f").compile([1], "g").end().cell()
    cell.ranks[1] = dataclasses.replace(cell.ranks[1], origin=EPOCH + MILLISECOND, host=host)
    assert milliseconds(cell, row=1) == [("compile", start, start + 0.5)]


def test_the_marks_are_on_the_calls_at_which_the_ranks_part():
    marks = timeline_of(extra_norm()).marks
    assert [(mark.row, mark.start, mark.text, mark.culprit) for mark in marks] == [
        (0, 0.008, "all-reduce f32[4]", False),
        (1, 0.009, "all-reduce f32[]", True),
    ]


def test_a_culprit_that_died_is_marked_from_its_last_call_to_its_death():
    job = Job(3).launch(range(3)).launch([0, 1], state=State.ENTERED).dies([2], after=0.5)
    (mark,) = [mark for mark in timeline_of(job.cell(after=1)).marks if mark.culprit]
    assert (mark.row, mark.start, mark.end, mark.call) == (1, 0.0015, 0.5, None)


def test_a_rank_that_did_not_run_the_cell_has_a_row_that_says_so():
    cell = Job(2, idle=frozenset([1])).launch([0], state=State.HELD).cell()
    del cell.ranks[1]
    assert [row["note"] for row in timeline_of(cell).json()["rows"]] == ["", "did not run this cell"]


def test_it_opens_on_the_divergence_however_long_the_hang():
    timeline = timeline_of(extra_norm(steps=500))
    assert timeline.extent > 60
    assert timeline.opening == pytest.approx((0.986, 1.0115))
    assert timeline.layer(*timeline.opening)["grain"] == 0


def test_it_opens_wide_enough_to_show_where_a_peer_ended():
    job = Job(2).launch([0], state=State.HELD).set([1], returned=Return(1, EPOCH + 2 * 10**9), ended=True)
    assert timeline_of(job.cell(after=60)).opening == (0, 3)


def test_dense_spans_are_merged_without_losing_any_and_separate_again_on_zoom():
    timeline = timeline_of(training(4, 20_000))
    whole = timeline.layer(0, timeline.extent)
    assert len(whole["spans"]) < 20
    assert sum(span.merged for span in whole["spans"]) == sum(len(row.spans) for row in timeline.rows)
    close = timeline.layer(5.00099, 5.01099)
    assert [span.merged for span in close["spans"]] == [1] * 40


def test_thousands_of_launches_in_flight_are_merged_too():
    job = Job(1)
    for _ in range(3_000):
        job.launch([0], state=State.PENDING)
    timeline = timeline_of(job.cell(after=20))
    assert len(timeline.layer(0, timeline.extent)["spans"]) < 200


def test_an_untraced_call_has_its_own_style_and_says_that_its_peers_are_unknown():
    cell = untraced_calls()
    timeline = timeline_of(cell)
    assert milliseconds(cell) == [("untraced", 1, 1.5), ("open", 2, 1_003)]
    done, waiting = timeline.layer(0, timeline.extent)["calls"]
    assert (done["title"], done["status"], done["lane"], done["counts"]) == ("Win_fence", "", "", "")
    assert waiting["status"] == "not finished; the trace cannot say which ranks it waits for"


def test_the_picture_draws_an_untraced_call_in_its_own_colour():
    cell = untraced_calls()
    image = Image.open(io.BytesIO(draw(Model(cell, diagnose(cell, patience=0.5))))).convert("RGB")
    first_row = image.crop((0, TITLE, image.width, TITLE + 42))
    assert (0x8A, 0x9A, 0x2B) in [colour for _, colour in first_row.getcolors()]


def test_the_picture_is_small_and_marks_the_culprits_row_alone():
    cell = training(64, 1_000)
    png = draw(Model(cell, diagnose(cell)))
    image = Image.open(io.BytesIO(png)).convert("RGB")
    red = {y for y in range(image.height) for x in range(image.width) if image.getpixel((x, y)) == (0xE5, 0x48, 0x4D)}
    assert {(y - TITLE) // 42 for y in red} == {1}
    assert len(png) < 6_000
