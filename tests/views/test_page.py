"""The offline file, in Chromium."""

import json

import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.views import palette
from allranks.views.library import library
from allranks.views.model import Model
from allranks.views.page import page
from tests.views.browser import Board, Tab
from tests.views.scenes import (
    SPELLED,
    compared,
    hostile,
    hostile_comparison,
    hostile_delay,
    slow_loader,
    training,
    under_way,
    wrong_sum,
)
from tests.views.untraced import untraced_calls


def opened(chromium, folder, cell, verdict):
    file = folder / "report.html"
    file.write_text(page(cell, verdict), encoding="utf-8")
    tab = Tab(chromium)
    tab.page.goto(file.as_uri())
    tab.page.wait_for_selector("[data-drawn]")
    yield Board(tab.page.locator(".allranks-dashboard"))
    tab.page.close()
    assert tab.errors == tab.outside == []


@pytest.fixture(scope="module")
def long_run(chromium, tmp_path_factory):
    """20,000 collectives, a millisecond apart, and then a minute's hang."""
    cell = training(4, 20_001)
    yield from opened(chromium, tmp_path_factory.mktemp("page"), cell, diagnose(cell))


@pytest.fixture
def board(long_run):
    long_run.press("Divergence")
    long_run.node.press("Escape")
    return long_run


@pytest.fixture(scope="module")
def show(chromium):
    """Draws further cells on one page, since loading plotly.js takes most of the time."""
    tab = Tab(chromium)
    tab.page.clock.install()
    tab.page.set_content("<!doctype html><main></main>")
    tab.page.add_script_tag(content=f"{library()}\nwindow.mount = mount;", type="module")
    tab.page.wait_for_function("window.mount")
    script = """([model, live]) => {
      window.shown?.close();
      window.shown = mount(document.querySelector("main"), () => {});
      return shown.show(JSON.parse(model), 1, live);
    }"""

    def show(cell, verdict=None, live=False):
        tab.page.evaluate(script, [json.dumps(Model(cell, verdict or diagnose(cell), live=live).json()), live])
        return Board(tab.page.locator(".allranks-dashboard"))

    yield show
    tab.page.close()
    assert tab.errors == tab.outside == []


@pytest.fixture
def hostile_board(chromium, tmp_path):
    yield from opened(chromium, tmp_path, *hostile())


def test_it_opens_with_the_culprit_and_its_call_highlighted(board):
    assert board.rows() == ["ranks 0,2-3", "▶ rank 1"]
    assert [band["y0"] for band in board.shapes("culprit")] == [1]
    assert [mark["x0"] for mark in board.shapes("mark")] == pytest.approx([20.002, 20.003], abs=2e-4)
    assert board.labels() == ["all-reduce f32[4]", "all-reduce f32[]"]
    for panel in ("collectives", "shapes"):
        assert [line[1] for line in board.lines(panel, "divergence")] == ["20001"]
    assert board.lines("source", "divergence") == [["5", "print(norm(x))", "◀ rank 1"]]


def test_hovering_gives_operation_shape_line_and_duration(board):
    title, name, line, facts, rank = board.hover(1, 20.0014)
    assert (title, name, line, rank) == ("all-gather f32[6,4]", "solve", "train.py:4  x = f4(x)", "rank 1")
    assert facts.endswith(" µs, collective 20000")


def test_a_click_selects_the_call_in_the_other_panels(board):
    board.click(1, 20.0014)
    assert [line[-1] for line in board.lines("collectives", "selected")] == ["all-gather f32[6,4]  solve  train.py:4"]
    assert [line[-1] for line in board.lines("shapes", "selected")] == ["all-gather f32[6,4]"]
    assert [line[1] for line in board.lines("source", "selected")] == ["x = solve(x)"]
    assert board.node.locator("th.ar-selected").all_text_contents() == ["rank 1", "rank 1"]


def test_a_click_in_a_panel_selects_the_rank_and_the_line(board):
    board.node.locator(".ar-compiles").get_by_text("norm").click()
    assert [band["y0"] for band in board.shapes("selected row")] == [1]
    assert [line[0] for line in board.lines("source", "selected")] == ["5"]


def test_a_click_on_what_was_communicated_selects_its_line(board):
    board.panel("communication").get_by_text("all-gather", exact=True).click()
    assert board.selected_source() == ["x = solve(x)"]
    assert [line[0] for line in board.lines("communication", "selected")] == ["train.py:4"]


@pytest.mark.parametrize(
    ("panel", "text", "row", "time"),
    [
        ("collectives", "all-gather f32[6,4]", 1, 20.0013),  # the last of a loop, on the culprit
        ("shapes", "all-gather f32[6,4]", 1, 0.0033),  # the first
        ("compiles", "step", 0, 0.00125),
        ("source", "x = solve(x)", 1, 20.0013),
        ("communication", "train.py:4", 1, 20.0013),
    ],
)
def test_a_click_in_a_panel_boxes_the_call_and_brings_it_into_view(board, panel, text, row, time):
    board.pan(0.1, 0.9)
    board.panel(panel).get_by_text(text).first.click()
    left, right = board.window()
    assert left < time < right
    boxed_row, middle = board.selected_box()
    assert middle == pytest.approx(time, abs=2e-4)
    assert boxed_row == row


def test_the_culprits_call_stays_red_while_it_is_selected(board):
    line = board.panel("collectives").locator("tr.ar-divergence")
    background = line.evaluate("row => getComputedStyle(row).background")
    line.locator("td").last.click()
    (box,), mark = board.shapes("selected"), board.shapes("mark")[1]
    assert box["y0"] < mark["y0"] < mark["y1"] < box["y1"]
    assert mark["line"]["color"] == palette.CULPRIT
    assert [band["fillcolor"] for band in board.shapes("selected row")] == ["rgba(0,0,0,0)"]
    assert line.evaluate("row => getComputedStyle(row).background") == background


@pytest.mark.parametrize("how", ["button", "key"])
def test_a_selection_can_be_cleared(board, how):
    board.click(1, 20.0014)
    assert board.selected_rows() == ["▶ rank 1"]
    if how == "button":
        board.press("Clear selection")
    else:
        board.node.page.keyboard.press("Escape")
    assert board.shapes("selected") == board.selected_rows() == []
    assert board.node.locator(".ar-selected").count() == 0


@pytest.mark.parametrize(("start", "end"), [(0.5, 0.3), (0.02, 0.22), (0.98, 0.78)])
def test_a_drag_anywhere_on_the_axis_moves_the_window_and_keeps_its_width(board, start, end):
    left, right = board.window()
    board.pan(start, end)
    shift = (start - end) * (right - left)
    assert board.window() == pytest.approx([left + shift, right + shift], abs=(right - left) / 300)


def test_a_drag_with_shift_pans_too(board):
    left, right = board.window()
    board.node.page.keyboard.down("Shift")
    board.drag((left + right) / 2, left + (right - left) / 4)
    board.node.page.keyboard.up("Shift")
    assert board.window() == pytest.approx([left + (right - left) / 4, right + (right - left) / 4], abs=1e-4)


def test_a_pan_stops_at_the_end_of_the_cell(board):
    board.press("Whole cell")
    _, end = board.window()
    board.drag(50, 75)
    left, right = board.window()
    assert [left, right] == pytest.approx([50, 75], abs=0.2)
    board.pan(0.9, 0.1)
    after = board.window()
    assert (after[1] - after[0], after[1]) == (pytest.approx(right - left), pytest.approx(end, abs=1))


def test_zooming_separates_merged_spans_from_what_the_file_holds(board):
    board.press("Whole cell")
    assert board.bars("collective") == 2
    board.drag(14, 19)
    board.drag(16, 16.2)
    assert board.bars("collective") == pytest.approx(2 * 200, rel=0.1)


def test_an_untraced_call_is_drawn_and_explained(show):
    board = show(untraced_calls(after=0))
    assert board.bars("untraced MPI call") == 1
    title, _, facts, _ = board.hover(0, 0.0025)
    assert (title, facts) == ("Win_fence", "1.0 ms, not finished; the trace cannot say which ranks it waits for")


def test_markup_and_escapes_stay_text_in_every_panel_and_fit_a_narrow_window(hostile_board):
    board = hostile_board
    for panel in ("top", "collectives", "source", "shapes", "stacks", "waiting", "communication", "compiles"):
        assert SPELLED[:70] in board.node.locator(f".ar-{panel}").text_content()
    assert board.labels() == [SPELLED[:59] + "…"] * 2
    assert board.hover(0, 0.0022)[0].startswith(SPELLED)
    assert board.node.locator("img, script").count() == 0
    assert board.node.page.evaluate("window.ran") is None
    board.narrow()
    assert board.cut_off() == []


def test_a_kernel_that_does_not_answer_is_not_waited_for_for_ever(show):
    status = show(under_way(0), live=True).node.locator(".ar-status")
    assert status.text_content() == "● running"
    status.page.clock.fast_forward(11_000)
    assert status.text_content().startswith("No answer from the kernel.")


def test_lost_time_is_drawn_named_and_linked_to_its_line(show):
    board = show(slow_loader(4))
    assert board.bars("lost time") == 49
    assert board.labels() == ["lost 3.9 s: f8  train.py:8, waiting, not computing"]
    assert board.hover(1, 4.36) == ["lost time", "waiting, not computing", "train.py:8  work8()", "80.0 ms", "rank 1"]
    board.click(1, 4.36)
    assert board.selected_source() == ["work8()"]
    assert board.lines("delays", "selected") == board.lines("delays", "late")


def test_the_charts_are_drawn_and_their_legends_select_the_line(show):
    board = show(slow_loader(4, growing=[2]))
    memory = board.panel("history").locator(".ar-chart").last
    plot = memory.locator(".ar-chart-plot")
    assert plot.locator(".ytick text").all_text_contents() == ["0 GB", "1 GB", "2 GB", "3 GB", "4 GB"]
    assert plot.evaluate("plot => plot.data.at(-1).line.color") == palette.GROWS
    assert plot.evaluate("plot => plot.layout.shapes.map((shape) => shape.y0)") == [4]
    memory.get_by_text("rank 2: grows").click()
    assert board.selected_source() == ["work12()"]


def test_markup_stays_text_in_delays_and_charts_and_fits_a_narrow_window(show):
    board = show(hostile_delay())
    for part in ("verdict", "delays", "history", "plot"):
        assert "<img src=x onerror=window.ran=1>" in board.panel(part).text_content()
    board.hover(1, 4.36)
    board.narrow()
    assert board.node.locator("img, script").count() == 0
    assert board.node.page.evaluate("window.ran") is None
    assert board.cut_off() == []


def test_a_comparison_has_its_own_panels_and_links_them_to_the_source(show):
    board = show(*compared(wrong_sum()))
    assert not board.plot.is_visible()
    plot = board.panel("differences").locator(".ar-chart-plot")
    assert plot.locator(".ytick text").all_text_contents() == ["0", "0.000001%", "0.0001%", "0.01%", "1%", "100%"]
    assert plot.locator(".point").count() == 21
    board.panel("within").get_by_text("psum").click()
    assert board.lines("source", "selected") == board.lines("source", "divergence") == [["8", "    work8()", ""]]
    board.panel("differences").get_by_text("the first difference: launch 9").click()
    assert board.selected_source() == ["work20()"]
    board.node.press("+")
    board.panel("source").get_by_text("work9()").click()
    assert [line[3] for line in board.lines("within", "selected")] == ["sub"]


def test_markup_stays_text_in_a_comparison_and_fits_a_narrow_window(show):
    board = show(*compared(hostile_comparison()))
    for part in ("verdict", "chart-legend", "differences", "within", "source"):
        assert SPELLED in board.panel(part).text_content()
    board.narrow()
    assert board.node.locator("img, script").count() == 0
    assert board.node.page.evaluate("window.ran") is None
    assert board.cut_off() == []
