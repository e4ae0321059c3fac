"""The dashboard of real ranks, in a JupyterLab with default settings. The tests share one notebook, and add cells."""

import re
from pathlib import Path

import nbformat
import pytest
from nbconvert import HTMLExporter
from nbformat.sign import NotebookNotary
from playwright.sync_api import expect

from tests.views.browser import Tab
from tests.views.lab import NOTEBOOK, Lab, serve

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SETUP = """%%allranks
import os, time
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
rows = NamedSharding(Mesh(np.array(jax.devices()), ("i",)), P("i"))
x = jax.make_array_from_process_local_data(rows, np.ones((2, 4), np.float32))
step = jax.jit(lambda x: x - 0.1 * x.mean(0))"""
HANG = """%%allranks --expect absent --out report
for i in range(5):
    x = step(x).block_until_ready()
    if i == 3 and jax.process_index() == 1:
        print(float(jnp.linalg.norm(x)))"""
SLOW = """%%allranks --background
while jax.process_index() == 0 and not os.path.exists("first"): time.sleep(0.05)
while jax.process_index() == 0 and not os.path.exists("second"): time.sleep(0.05)
x = step(x).block_until_ready()
while not os.path.exists("third"): time.sleep(0.05)"""
HEALTHY_LOOP = """%%allranks --background
from jax.experimental import multihost_utils
heavy = jax.jit(lambda x: x + 0 * jnp.sin(x.mean() + jnp.ones((1500, 1500))).sum())
while not multihost_utils.broadcast_one_to_all(os.path.exists("enough")):
    time.sleep(0.1 * jax.process_index())
    x = heavy(x).block_until_ready()"""
UNDER_WAY = f"""import itertools, os, sys; sys.path.append({str(ROOT)!r})
from allranks.report import diagnose; from allranks.views import dashboard; from tests.views.scenes import under_way
cells = map(under_way, itertools.count())
look = lambda _: (cell := next(cells), diagnose(cell))
dashboard._UPDATE_INTERVAL = 0.3
dashboard.dashboard(dict, look, lambda _: not os.path.exists("ended"), 1)"""
STEP, NORM = "x = step(x).block_until_ready()", "print(float(jnp.linalg.norm(x)))"
PICTURES = ".jp-OutputArea img"


@pytest.fixture(scope="module")
def session(chromium, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with serve(folder) as address:
        lab = Lab(chromium, address, folder)
        lab.run("%load_ext allranks\n%ranks start 2")
        expect(lab.run(SETUP)).to_contain_text("no divergence: 2 ranks")
        expect(lab.run(HANG)).to_contain_text("rank 1 issues a collective")
        lab.hang = lab.show()
        lab.show("report.dashboard()")
        yield lab
        lab.page.close()


@pytest.fixture
def lab(session):
    yield session
    # JupyterLab's own debugger says this if a kernel is shut down just after its start.
    errors = [error for error in session.errors if not error.startswith("Could not restore the debugger state")]
    session.errors.clear()
    assert errors == session.outside == []


def test_the_dashboard_highlights_the_rank_and_the_call_that_diverge(lab):
    board = lab.hang
    assert board.rows() == ["rank 0", "▶ rank 1"]
    assert [band["y0"] for band in board.shapes("culprit")] == [1]
    assert board.labels() == ["all-reduce f32[4]", "all-reduce f32[]"]
    assert [line[3:] for line in board.lines("shapes", "divergence")] == [board.labels()]
    assert [line[1].strip() for line in board.lines("source", "divergence")] == [NORM]
    assert [row.inner_text() for row in board.panel("waiting").locator("td:nth-child(2)").all()] in (
        ["rank 1, at a different call", "rank 0, at a different call"],
        ["rank 0, at a different call", "rank 1, at a different call"],
    )


def test_the_picture_is_hidden_while_the_dashboard_is_drawn(lab):
    expect(lab.page.locator(PICTURES).first).to_be_hidden()
    expect(lab.hang.node).to_be_visible()


def test_a_click_on_the_timeline_selects_the_call_in_the_panels(lab):
    board = lab.hang
    mark = board.shapes("mark")[1]
    board.click(1, (mark["x0"] + mark["x1"]) / 2)
    assert board.lines("collectives", "selected") == board.lines("collectives", "divergence")
    assert board.lines("source", "selected") == board.lines("source", "divergence")
    assert board.node.locator("th.ar-selected").all_text_contents() == ["rank 1", "rank 1"]


@pytest.mark.parametrize("panel", ["collectives", "shapes"])
def test_a_click_on_a_ranks_call_selects_that_ranks_line(lab, panel):
    board = lab.hang
    cells = board.panel(panel).locator("tr.ar-divergence td")
    for column, line, row in [(4, NORM, "▶ rank 1"), (3, STEP, "rank 0"), (0, NORM, "▶ rank 1")]:
        cells.nth(column).click()
        assert (board.selected_source(), board.selected_rows()) == ([line], [row])


@pytest.mark.parametrize("panel", ["waiting", "compiles"])
def test_a_click_on_a_row_selects_its_line(lab, panel):
    for place, line in [("In[3]:3", STEP), ("In[3]:5", NORM)]:
        lab.hang.panel(panel).get_by_text(place).first.click()
        assert lab.hang.selected_source() == [line]


def test_a_click_on_what_was_communicated_selects_its_line_in_the_cell_that_defined_it(lab):
    lab.hang.panel("communication").locator("tbody tr", has_text="f32[4]").first.click()
    assert lab.hang.selected_source() == [SETUP.splitlines()[-1]]


def test_a_click_on_a_source_line_selects_its_calls(lab):
    lab.hang.panel("source").get_by_text(NORM).click()
    assert lab.hang.lines("collectives", "selected") == lab.hang.lines("collectives", "divergence")


def test_a_panel_folds_and_unfolds(lab):
    panel = lab.hang.panel("source")
    panel.locator("summary").click()
    expect(panel.get_by_text(NORM)).to_be_hidden()
    panel.locator("summary").click()
    expect(panel.get_by_text(NORM)).to_be_visible()


def test_the_buttons_zoom_and_the_axis_pans(lab):
    board = lab.hang
    opening = board.window()
    board.press("Whole cell")
    start, end = board.window()
    board.pan(0.5, 0.3)
    assert board.window() == pytest.approx([start, end])
    board.press("+")
    board.pan(0.5, 0.7)
    left, right = board.window()
    assert right - left == pytest.approx((end - start) / 3)
    board.press("\N{MINUS SIGN}")
    assert board.window() == pytest.approx([start, end])
    board.press("Divergence")
    assert board.window() == opening


def test_the_keys_zoom_after_a_click(lab):
    board = lab.hang
    board.press("Whole cell")
    start, end = board.window()
    board.click(0, (start + end) / 2)
    lab.page.keyboard.press("+")
    left, right = board.window()
    assert right - left == pytest.approx((end - start) / 3)
    lab.page.keyboard.press("-")
    assert board.window() == pytest.approx([start, end])


def test_the_picker_names_all_cells_and_the_notebook_saves_the_one_that_is_picked(lab):
    board = lab.show()
    picker, picture = board.node.locator("select"), lab.page.locator(PICTURES).last
    assert picker.locator("option").all_text_contents()[:2] == ["In[2]", "In[3]: absent"]
    before = picture.get_attribute("src")
    picker.focus()
    picker.select_option(label="In[2]")
    expect(board.node.locator(".allranks-verdict")).to_contain_text("no divergence")
    expect(board.plot.locator(".ytick")).to_have_text(["ranks 0-1"])
    expect(picture).to_be_hidden()
    assert picture.get_attribute("src") != before
    assert picture.get_attribute("src").partition(",")[2] in lab.save()
    lab.page.keyboard.press("ArrowDown")
    expect(board.node.locator(".allranks-verdict")).to_contain_text("rank 1 issues a collective")


@pytest.mark.exhaustive
def test_a_background_cell_is_followed_live_with_fresh_stacks(lab):
    lab.run(SLOW)
    board = lab.show()
    status, verdict = board.node.locator(".ar-status"), board.node.locator(".allranks-verdict")
    stacks = board.panel("stacks")
    expect(status).to_have_text("● running")
    expect(stacks).to_contain_text(re.compile(r"rank 0, taken \d+\.\d s ago.*first.*rank 1, taken.*step\(x\)"))
    (lab.folder / "first").touch()
    expect(stacks).to_contain_text('"second"')
    expect(verdict).to_contain_text(re.compile('So far: rank 0 stays in host code.*"second"', re.S))
    (lab.folder / "second").touch()
    expect(verdict).to_contain_text("1 collective,")
    expect(stacks).to_contain_text(re.compile('ranks 0-1, taken.*"third"'))
    expect(stacks).not_to_contain_text("step(x)")
    expect(status).to_have_text("● running")
    (lab.folder / "third").touch()
    expect(status).to_be_empty()
    expect(stacks).to_be_hidden()


def test_a_healthy_loop_never_shows_a_finding_while_it_runs(lab):
    lab.run(HEALTHY_LOOP)
    board = lab.show()
    status, verdict = board.node.locator(".ar-status"), board.node.locator(".allranks-verdict")
    expect(status).to_have_text("● running")
    seen, layout = set(), board.layout()
    while len(seen) < 6:  # each update counts more collectives
        text = verdict.inner_text()
        assert text.startswith("no finding so far") and "So far:" not in text, text
        assert not board.shapes("culprit") and not board.lines("collectives", "differs")
        assert board.layout() == layout
        seen.add(text)
        lab.page.wait_for_timeout(100)
    (lab.folder / "enough").touch()
    expect(verdict).to_contain_text("no divergence")


def test_updates_leave_everything_as_the_user_has_set_it(lab):
    board = lab.show(UNDER_WAY)
    source, stacks = (board.panel(name).locator(".ar-body") for name in ("source", "stacks"))
    board.drag(0.1, 0.5)
    board.panel("compiles").get_by_text("step").click()
    board.panel("shapes").locator("summary").click()
    source.evaluate("body => body.scrollTop = 700")
    lab.page.wait_for_function("body => (body.scrollTop = 40, body.scrollTop)", arg=stacks.element_handle())

    def state():
        return board.window(), board.selected_box(), board.selected_source(), source.evaluate("body => body.scrollTop")

    # Below its top, the dashboard shrinks to its content when the cell ends.
    board.node.locator(".ar-top").evaluate("top => top.scrollIntoView({ block: 'center' })")
    before, layout, top = state(), board.layout(), board.node.bounding_box()["y"]
    for _ in range(4):
        board.wait_for_update()
        assert (state(), board.layout(), stacks.evaluate("body => body.scrollTop")) == (before, layout, 40)
    (lab.folder / "ended").touch()  # the kernel then replaces the picture, to which the dashboard moves
    expect(board.node.locator(".ar-status")).to_be_empty()
    assert state() == before
    assert board.node.bounding_box()["y"] == top
    expect(board.panel("shapes").locator("table")).to_be_hidden()


def test_a_zoom_brings_detail_from_the_kernel(lab):
    board = lab.show(
        f"import sys; sys.path.append({str(ROOT)!r})\n"
        "from allranks.report import Report, diagnose; from tests.views.scenes import training\n"
        "cell = training(4, 4_001); Report(cell, diagnose(cell)).dashboard()"
    )
    board.press("Whole cell")
    assert board.bars("collective") == 2
    board.drag(1, 3)
    board.drag(2, 2.1)
    lab.page.wait_for_function("plot => plot.data[0].x.length > 5 * 150", arg=board.plot.element_handle())
    assert board.bars("collective") == pytest.approx(2 * 100, rel=0.15)


def test_a_dashboard_works_inside_another_widget(lab):
    board = lab.show("import ipywidgets; ipywidgets.VBox([report.dashboard()])")
    assert board.rows() == ["rank 0", "▶ rank 1"]
    lab.command("notebook:move-cursor-up")
    lab.command("notebook:clear-cell-output")  # JupyterLab cannot save that other widget


@pytest.mark.exhaustive
def test_ten_dashboards_add_little_to_the_saved_notebook(lab):
    before = len(lab.save())
    output = lab.run("for _ in range(10):\n    display(report.dashboard())")
    expect(output.locator("[data-drawn]")).to_have_count(10)
    assert len(lab.save()) - before < 10 * 8_000


def assert_shows_what_was_saved(node):
    """Of the notebook's first five cells: a verdict, and two dashboards as pictures."""
    expect(node.locator(".allranks-verdict").last).to_contain_text("rank 1 issues a collective")
    expect(node.locator(PICTURES)).to_have_count(2)
    for picture in node.locator(PICTURES).all():
        expect(picture).to_be_visible()
        assert picture.evaluate("image => image.naturalWidth") == 760
    assert not re.search("model not found|Loading widget", node.text_content())


def first_cells(lab):
    notebook = nbformat.reads(lab.save(), as_version=4)
    del notebook.cells[5:]
    return notebook


@pytest.mark.parametrize(
    ("trusted", "kernel"),
    [
        (False, False),
        (True, True),
        pytest.param(True, False, marks=pytest.mark.exhaustive),
        pytest.param(False, True, marks=pytest.mark.exhaustive),
    ],
)
def test_a_saved_notebook_reopens_with_its_verdicts_and_pictures(lab, trusted, kernel):
    notebook, name = first_cells(lab), f"saved-{trusted}-{kernel}.ipynb"
    notebook.metadata.title = name  # trust goes by content
    nbformat.write(notebook, lab.folder / name)
    if trusted:
        NotebookNotary(data_dir=str(lab.folder / "JUPYTER_DATA_DIR")).sign(notebook)
    with lab.opened(name, kernel=kernel) as tab:
        assert lab.page.evaluate(f"{NOTEBOOK}.model.cells.get(3).trusted") == trusted
        assert_shows_what_was_saved(tab)
    if not kernel:  # the extension for widgets raises this in any notebook without a kernel
        lab.errors[:] = [error for error in lab.errors if "null (reading 'kernel')" not in error]


def test_nbconvert_keeps_the_verdicts_and_pictures(lab, chromium):
    tab = Tab(chromium)  # which refuses the page's requests for MathJax and the like
    tab.page.set_content(HTMLExporter().from_notebook_node(first_cells(lab))[0])
    assert_shows_what_was_saved(tab.page.locator("body"))
    tab.page.close()


@pytest.mark.exhaustive
def test_after_a_reload_the_dashboards_work_again_while_their_kernel_lives(lab):
    lab.save()
    lab.page.reload()
    lab.wait_for_kernel()
    lab.hang.node.wait_for()
    assert lab.hang.rows() == ["rank 0", "▶ rank 1"]
    expect(lab.page.locator(PICTURES).first).to_be_hidden()


def test_after_a_restart_a_dashboard_says_that_its_kernel_is_gone(lab):
    lab.page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel()")
    expect(lab.hang.node.locator(".ar-status")).to_contain_text("The kernel has restarted")
    expect(lab.hang.node.locator("select")).to_be_disabled()
    lab.hang.press("Whole cell")
    assert lab.hang.rows() == ["rank 0", "▶ rank 1"]
