"""Lost time on the timeline, the panels of delays and of the run's history, and their picture."""

import dataclasses
import io
import json
import re

import pytest
from PIL import Image, ImageColor

from allranks.diagnosis.verdict import diagnose
from allranks.trace.entries.memory import DeviceMemory, LimitOf
from allranks.views import palette
from allranks.views.model import Model
from allranks.views.picture import draw
from allranks.views.spans import LOST
from tests.delays.simulation import Reduce, Simulation, Work
from tests.made_up import Job, memory_samples
from tests.views.scenes import extra_norm, slow_loader


def model_of(cell, **options):
    return Model(cell, diagnose(cell), **options)


def panel(cell, name):
    return {panel["name"]: panel for panel in model_of(cell).json()["panels"]}[name]


def labels(chart):
    return [series["label"] for series in chart["series"]]


def test_lost_time_is_drawn_and_named_on_the_late_ranks_row_alone():
    timeline = model_of(slow_loader(4)).json()["timeline"]
    assert [(row["label"], row["lost"], row["culprit"]) for row in timeline["rows"]] == [
        ("ranks 0,2-3", "", False),
        ("rank 1", "lost 3.9 s: f8  train.py:8, waiting, not computing", False),
    ]
    lost = [span for span in timeline["layers"][0]["spans"] if span.style == LOST]
    assert {span.row for span in lost} == {1}
    assert [span.end - span.start for span in lost] == pytest.approx([0.08] * 49, rel=0.05)


def test_the_lost_time_of_a_long_run_is_merged_like_any_span():
    timeline = model_of(slow_loader(2, steps=700)).timeline
    lost = [span for span in timeline.layer(0, timeline.extent)["spans"] if span.style == LOST]
    assert len(lost) < 10
    assert sum(span.merged for span in lost) == 699


def test_the_late_rank_is_compared_with_a_peer_line_by_line():
    (table,) = panel(slow_loader(4), "delays")["tables"]
    assert table["caption"] == "rank 1 (node-1) held the job up for 3.9 s of 10.8 s, in 50 of 50 steps"
    assert table["header"] == ["lost", "rank 1", "a peer", "", "doing", "where"]
    differs, same = table["lines"]
    assert differs["cells"] == ["3.9 s", "5.8 s", "2.0 s", "", "waiting, not computing", "f8  train.py:8  work8()"]
    assert (differs["look"], differs["bar"]) == ("late", pytest.approx((1 / 3, 2 / 3), abs=0.02))
    assert (same["cells"][0], same["line"], same["bar"][1], "look" in same) == ("", 1, 0, False)


def test_a_delay_that_gets_no_note_is_listed_but_not_marked():
    def program(rank):
        for _ in range(50):
            yield Work(0.1 + 0.003 * rank)
            yield Reduce()

    cell = Simulation(2, program).cell()
    (line,) = panel(cell, "delays")["tables"][0]["lines"]
    assert (line["cells"][:3], "look" in line) == (["0.15 s", "2.9%", "rank 1"], False)
    assert not any(row.lost for row in model_of(cell).timeline.rows)


def test_the_panel_says_what_was_not_measured():
    cell = slow_loader(2)
    ranks = {rank: dataclasses.replace(seen, timing=None) for rank, seen in cell.ranks.items()}
    (remark,) = panel(dataclasses.replace(cell, ranks=ranks), "delays")["remarks"]
    assert remark.startswith("Lines and reasons were not measured")
    assert panel(slow_loader(1, late=()), "delays")["remarks"][0].startswith("Delays were not measured")
    assert panel(slow_loader(2, late=()), "delays")["remarks"][0].startswith("No rank was seen to hold the others up")


def test_a_hang_at_the_start_gets_no_word_on_delays():
    shown = panel(extra_norm(), "delays")
    assert shown["tables"] == shown["remarks"] == []


def test_the_charts_name_the_odd_ranks_and_put_the_others_in_a_band():
    steps, memory = panel(slow_loader(4, growing=[2]), "history")["charts"]
    own = "own time, without waits"
    assert labels(steps) == [f"rank 1: {own}", f"ranks 0,2-3: {own}", "ranks 0-3: the whole step"]
    assert steps["unit"] == "ms"
    assert [series["median"][-1] for series in steps["series"]] == pytest.approx([220, 140, 220], rel=0.02)

    growing, others = memory["series"]
    assert re.fullmatch(r"rank 2: grows by (99|100)\.\d MB/s at train.py:12, 24 s from the limit", growing["label"])
    assert (memory["unit"], growing["median"][-1]) == ("GB", pytest.approx(1.58, abs=0.03))
    assert others["label"] == "ranks 0-1,3: at most 560.0 MB, on rank 3"
    assert [edge[0] for edge in others["band"]] == [0.5, 0.56]
    assert memory["limit"] == (4, "the cgroup's limit of 4.0 GB")


def memory_chart(samples, field="host_memory"):
    cell = Job(1).launch([0]).set([0], **{field: samples}).cell(after=10)
    (chart,) = panel(cell, "history")["charts"]
    return chart


def test_a_shared_limit_is_drawn_where_the_rank_would_reach_it():
    chart = memory_chart(memory_samples(lambda _: 2e9, 10, limit=8e9, others=lambda _: 5e9))
    assert chart["limit"] == (3, "the cgroup's limit of 8.0 GB, less what others use: 3.0 GB")


def test_a_distant_limit_is_named_but_does_not_flatten_the_chart():
    samples = memory_samples(lambda _: 3e9, 10, limit=80e9, of=LimitOf.DEVICE, kind=DeviceMemory)
    chart = memory_chart(samples, "device_memory")
    assert (chart["title"], chart["top"]) == ("Memory on the device", pytest.approx(3, rel=0.1))
    assert chart["limit"][1] == "the device's limit of 80.0 GB (above the chart)"


def test_the_source_marks_the_lines_that_lose_time_and_memory():
    (table,) = panel(slow_loader(4, growing=[2]), "source")["tables"]
    marked = {line["line"]: line["cells"][2] for line in table["lines"] if "look" in line}
    assert marked == {8: "◀ late: rank 1", 12: "◀ grows: rank 2"}


def test_the_evidence_for_a_finding_comes_before_the_delays():
    assert model_of(slow_loader(2)).json()["panels"][0]["name"] == "delays"
    assert model_of(extra_norm()).json()["panels"][0]["name"] == "collectives"


def test_a_thousand_ranks_make_few_rows_and_lines_and_a_small_picture():
    cell = slow_loader(1_024, late=range(8, 16), growing=range(512, 1_024))
    verdict = diagnose(cell)
    model = Model(cell, verdict)
    assert [row.label for row in model.timeline.rows] == ["ranks 0-7,16-1023", "ranks 8-15"]
    assert model.timeline.rows[1].lost.text.startswith("ranks 8-15 lost 3.9 s")
    assert [[len(series.ranks) for series in chart.series] for chart in model.history.charts] == [
        [8, 1_016, 1_024],
        [512, 512],
    ]
    assert len(json.dumps(model.json())) < 30_000
    assert len(draw(model)) < 25_000
    assert [row.label for row in Model(cell, verdict, live=True).timeline.rows] == ["ranks 0-7,9-1023", "rank 8"]


def test_the_picture_has_the_note_the_lost_time_and_the_charts():
    def picture(model):
        return Image.open(io.BytesIO(draw(model))).convert("RGB")

    def colours(model):
        return {colour for _, colour in picture(model).getcolors()}

    odd = {ImageColor.getrgb(palette.LATE), ImageColor.getrgb(palette.GROWS)}
    model = model_of(slow_loader(2, growing=[0]))
    assert odd <= colours(model)
    assert not odd & colours(model_of(slow_loader(2, late=())))
    silent = Model(model.cell, dataclasses.replace(model.verdict, notes=()))
    assert picture(model).height >= picture(silent).height + 2 * 16
