"""Cells in a JupyterLab with default settings: their prompt, completions and output."""

import pytest
from playwright.sync_api import expect

from tests.views.lab import NOTEBOOK, Lab, serve

pytestmark = pytest.mark.exhaustive  # other tests have the same features in a kernel without a browser

SETUP = """%%allranks
import os, time, jax, matplotlib.pyplot as plt
from IPython.display import HTML
def wait_for(file):
    while not os.path.exists(file):
        time.sleep(0.05)"""
BACKGROUND = """%%allranks --background
display(HTML("<b>begun</b>"))
wait_for("{gate}")
print("went on")
if jax.process_index(): raise ValueError("late")"""
SEEN = {"use_inner_text": True}


@pytest.fixture(scope="module")
def lab(chromium, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with serve(folder) as address:
        lab = Lab(chromium, address, folder)
        lab.run("%load_ext allranks\n%ranks start 2")
        expect(lab.run(SETUP)).to_contain_text("no divergence: 2 ranks")
        yield lab
        lab.page.close()


def reload(lab):
    lab.page.reload()
    lab.page.wait_for_function(f"{NOTEBOOK}?.sessionContext?.isReady")


def answer(area, line):
    box = area.locator(".jp-Stdin-input").element_handle()
    box.fill(line)
    box.press("Enter")
    # JupyterLab removes the box half a second later and moves the focus, which would close a completer.
    area.page.wait_for_function("box => !box.isConnected", arg=box)


def type_in_new_cell(lab, text):
    lab.page.locator(".jp-Notebook .jp-Cell .cm-content").last.click()
    lab.page.keyboard.press("Control+a")
    lab.page.keyboard.insert_text(text)


def test_a_session_at_the_prompt(lab):
    function = "def f(v):\n    print('inside')\n    breakpoint()\n    return v"
    area = lab.run(f"%%allranks\n{function}\nprint('got', f(jax.process_index()))", wait=False)
    prompt = area.locator(".jp-Stdin-prompt")
    expect(prompt).to_have_text("(Pdb ranks 0-1)")
    expect(area).to_contain_text("[ranks 0-1] inside")
    for line, seen in [("p v", "[rank 0] 0\n[rank 1] 1"), ("p v < 5", "[ranks 0-1] True"), ("up", "-> print('got'")]:
        answer(area, line)
        expect(area).to_contain_text(f"(Pdb ranks 0-1)  {line}", **SEEN)
        expect(area).to_contain_text(seen, **SEEN)
    answer(area, "ranks 1")
    expect(prompt).to_have_text("(Pdb rank 1)")
    answer(area, "continue")
    expect(prompt).to_have_text("(Pdb rank 0)")
    answer(area, "continue")
    expect(area).to_contain_text("no divergence", **SEEN)
    assert [area.inner_text().count(text) for text in ("inside", "] got 0", "] got 1")] == [1, 1, 1]


def test_interrupt_at_the_prompt_ends_the_cell_and_debug_returns_there(lab):
    area = lab.run("%%allranks\nanswer = 42\nbreakpoint()\nanswer = 0", wait=False)
    area.locator(".jp-Stdin-prompt").wait_for()
    lab.command("notebook:interrupt-kernel")
    expect(area).to_contain_text("The cell was interrupted.", **SEEN)
    area = lab.run("%ranks debug", wait=False)
    answer(area, "p answer")
    expect(area).to_contain_text("[ranks 0-1] 42", **SEEN)
    answer(area, "quit")
    expect(lab.run("%%allranks\nanswer")).to_contain_text("[ranks 0-1] 42")


def test_tab_and_shift_tab_know_the_ranks_names(lab):
    page, cell = lab.page, lab.page.locator(".jp-Notebook .jp-Cell .cm-content").last
    type_in_new_cell(lab, "%%allranks\njax.process_")
    page.keyboard.press("Tab")
    expect(page.locator(".jp-Completer-item").get_by_text("process_index", exact=True)).to_be_visible()
    page.locator(".jp-Completer-item").get_by_text("process_count", exact=True).click()
    expect(cell).to_have_text("%%allranksjax.process_count")
    page.keyboard.press("Shift+Tab")
    expect(page.locator(".jp-Tooltip")).to_contain_text("jax.process_count(backend")
    page.keyboard.press("Escape")
    type_in_new_cell(lab, "%ranks start --runt")
    page.keyboard.press("Tab")
    page.locator(".jp-Completer-item").get_by_text("--runtime").click()
    expect(cell).to_have_text("%ranks start --runtime")


def test_colours_and_figures_show_while_the_cell_runs_and_once_after_it(lab):
    code = r"print('\x1b[31mred'); plt.figure(figsize=(3, 1)); plt.plot([1, 2]); plt.show(); wait_for('drawn')"
    area = lab.run(f"%%allranks\n{code}", wait=False)
    for ending in ("", "no divergence"):
        expect(area).to_contain_text(ending, **SEEN)
        expect(area.locator("img")).to_have_count(1)
        expect(area.get_by_text("red", exact=True)).to_have_css("color", "rgb(231, 92, 88)")
        (lab.folder / "drawn").touch()


@pytest.mark.parametrize("reloaded", [False, True])
def test_the_verdict_of_a_background_cell_comes_in_place(lab, reloaded):
    area = lab.run(BACKGROUND.format(gate=reloaded)).first
    expect(area.locator("b")).to_have_text("begun")
    if reloaded:
        lab.save()
        reload(lab)
    expect(area).to_contain_text("still running", **SEEN)
    (lab.folder / str(reloaded)).touch()
    expect(area).to_contain_text("rank 1 raised ValueError: late", **SEEN)
    expect(area).not_to_contain_text("still running", **SEEN)
    assert area.inner_text().count("[ranks 0-1] went on") == area.locator("b:visible", has_text="begun").count() == 1
    if not reloaded:
        assert "widget-view" not in lab.save()


def test_a_notebook_saved_while_a_background_cell_ran_says_so_without_its_kernel(lab):
    area = lab.run(BACKGROUND.format(gate="never")).first
    expect(area.locator("b")).to_have_text("begun")
    lab.save()
    lab.page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")
    reload(lab)
    expect(area).to_contain_text("`%ranks status` gives it", **SEEN)
    expect(area).to_contain_text("widget")
    assert "widget" not in area.inner_text()
