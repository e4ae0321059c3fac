"""The panels of two runs' comparison, and their picture."""

import dataclasses
import io
import json
import math

import pytest
from PIL import Image, ImageColor

from allranks.diagnosis.numbers.outcome import RunComparison
from allranks.views import palette
from allranks.views.logarithmic import LogScale
from allranks.views.model import Model
from allranks.views.page import page
from allranks.views.picture import draw
from tests.views.scenes import compared, wrong_sum


def panels(comparison):
    return {panel["name"]: panel for panel in Model(*compared(comparison)).json()["panels"]}


def looks(table):
    return [(line["cells"][3], line.get("look")) for line in table["lines"]]


def agreeing(launches):
    return dataclasses.replace(wrong_sum(launches, first=launches + 1), difference=None, agreement="all is well")


def test_a_comparison_shows_nothing_that_is_about_one_run():
    model = Model(*compared(wrong_sum())).json()
    assert (model["name"], model["timeline"]) == ("In[4] and In[5]", None)
    assert [panel["name"] for panel in model["panels"]] == ["differences", "within", "source"]


def test_each_tick_of_the_scale_is_where_its_share_is():
    scale = LogScale([0, 3e-4, 0.02])
    assert scale.ticks() == [(0, "0"), (0.25, "0.01%"), (0.5, "0.1%"), (0.75, "1%"), (1, "10%")]
    assert [scale.height(share) for share in (0, 1e-4, 1e-3, 1e-2, 0.1)] == pytest.approx([0, 0.25, 0.5, 0.75, 1])


@pytest.mark.parametrize("shares", [[], [0], [1], [1e-300, 0.5], [math.inf, 1e-7], [math.nan, 1e-7]])
def test_the_scale_holds_any_share_and_keeps_zero_apart(shares):
    scale = LogScale(shares)
    assert 2 <= len(scale.ticks()) <= 6
    assert all(0 < scale.height(share) <= 1 for share in shares if share)


def test_the_chart_has_each_launch_against_its_allowance_and_marks_the_first_that_differs():
    shown = panels(wrong_sum())["differences"]
    mark, gaps, allowed = shown["charts"][0]["series"]
    assert (mark["label"], mark["times"]) == ("the first difference: launch 9 of step", [8.5])
    assert gaps["median"][:2] == [0, 0]
    assert [gap > limit for gap, limit in zip(gaps["median"], allowed["median"][1:])] == [False] * 8 + [True] * 12
    assert [look for _, look in looks(shown["tables"][0])] == [None, None, "divergence", "differs", "differs"]


@pytest.mark.parametrize(("position", "name"), [(2, "launch 9 of step"), (8, "launch 109 of step")])
def test_the_mark_finds_its_launch_though_the_name_is_shared_or_another(position, name):
    comparison = wrong_sum()
    comparison.calls[position] = comparison.calls[position]._replace(name=name)
    assert panels(comparison)["differences"]["charts"][0]["series"][0]["times"] == [8.5]


def test_the_operation_comes_before_the_arrays_and_alone_is_marked_as_the_cause():
    operations, results, inputs = panels(wrong_sum())["within"]["tables"]
    assert looks(operations) == [("dot_general", None), ("psum", "divergence"), ("sub", "differs")]
    assert operations["lines"][1]["cells"] == ["50%", "0.0001%", "", "psum", "f32[4]", "train.py:8"]
    assert looks(results) == [("result[1]", "differs"), ("result[0]", None)]
    assert looks(inputs) == [("params[0]", None), ("params[1]", None)]


def test_without_operations_an_input_is_the_cause_or_else_a_result():
    comparison = wrong_sum()
    difference = comparison.difference = dataclasses.replace(comparison.difference, operations=())
    assert looks(panels(comparison)["within"]["tables"][0])[0] == ("result[1]", "divergence")
    difference.inputs[1] = difference.inputs[1]._replace(name="deep." * 50 + "bias", gap=0.3, is_blamed=True)
    name, look = looks(panels(comparison)["within"]["tables"][0])[0]
    assert (name[:5], name[-9:], len(name), look) == ("deep.", "deep.bias", 100, "divergence")


def test_thousands_of_launches_and_leaves_make_a_small_model_that_keeps_what_stands_out():
    comparison = wrong_sum(launches=20_000, first=12_345, leaves=3_000)
    comparison.calls[777] = comparison.calls[777]._replace(gap=9e-6)
    shown = panels(comparison)
    mark, gaps, _ = shown["differences"]["charts"][0]["series"]
    assert {777.5, *mark["times"]} < set(gaps["times"])
    assert mark["times"] == [12_344.5]
    assert shown["within"]["tables"][1]["footer"] == "and 2,996 more results, 1,496 of them with a difference"
    assert len(json.dumps(shown)) < 20_000
    assert len(draw(Model(*compared(comparison)))) < 25_000


def test_runs_that_agree_get_the_chart_and_no_mark():
    shown = panels(agreeing(4))
    assert len(shown["differences"]["charts"][0]["series"]) == 2
    assert looks(shown["differences"]["tables"][0]) == [("launch 3 of step", None), ("launch 4 of step", None)]
    assert shown["within"]["tables"] == []


def test_runs_with_nothing_in_common_still_have_a_page_and_a_picture():
    cell, verdict = compared(RunComparison(("1 device", "4"), loose_end="nothing was compared"))
    assert "no finding, but nothing was compared" in page(cell, verdict)
    assert Image.open(io.BytesIO(draw(Model(cell, verdict)))).height < 50


def test_the_picture_has_the_chart_and_marks_the_cause():
    def colours(comparison):
        picture = Image.open(io.BytesIO(draw(Model(*compared(comparison))))).convert("RGB")
        return {colour for _, colour in picture.getcolors()}

    marks = {ImageColor.getrgb(palette.CULPRIT), palette.on_white(palette.CULPRIT, 0.2)}
    assert marks <= colours(wrong_sum())
    assert not marks & colours(agreeing(1))
    assert ImageColor.getrgb(palette.SELECTED) in colours(agreeing(1))
