"""What a front end shows of a cell's output, through a real kernel."""

import re

import pytest

from tests.kernel import Kernel

pytestmark = pytest.mark.slow

SETUP = """%%allranks
import io, os, sys, time, jax
from IPython.display import HTML, Markdown, clear_output
rank = jax.process_index()
def wait_for(file):
    while not os.path.exists(file):
        time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("output"))
    assert kernel.run(SETUP).error is None
    yield kernel
    kernel.close()


def lines(kernel, code, **options):
    """What stays above the verdict."""
    result = kernel.run(f"%%allranks\n{code}", **options)
    assert result.error is None
    return "".join(bundle["text/plain"] for bundle in result.outputs[:-1]).splitlines()


def test_colours_are_kept_and_end_with_their_line(kernel):
    assert lines(kernel, r"print('\x1b]0;title\a\x1b[32ma\nb\x1b[0m')") == [
        "[ranks 0-1] \x1b[32ma\x1b[0m",
        "[ranks 0-1] \x1b[32mb\x1b[0m",
    ]


@pytest.mark.parametrize("wait", [False, True])
def test_a_loop_that_clears_leaves_its_last_round(kernel, wait):
    code = f"for i in range(300):\n    clear_output(wait={wait})\n    print(i)\n    print(-i, file=sys.stderr)"
    assert {re.sub(r"\[.*\] ", "", line) for line in lines(kernel, code)} == {"299", "-299"}


def test_one_rank_clears_only_its_own(kernel):
    assert lines(kernel, "print('a')\nif rank: clear_output()\nprint('b')") == ["[rank 0] a", "[ranks 0-1] b"]


def test_an_update_replaces_its_display_and_in_a_later_cell_shows_there_once(kernel):
    assert lines(kernel, "h = display(1, display_id=True)\nprint('x')\nh.update(2)") == [
        "[ranks 0-1] 2",
        "[ranks 0-1] x",
    ]
    assert lines(kernel, "h.update(3)\nh.update(4)") == ["[ranks 0-1] 4"]


def test_many_displays_leave_the_last_ones_and_one_notice(kernel):
    notice, *rest = lines(kernel, "for i in range(60): display(i)")
    assert notice.startswith("... Left out: 10 displays of ranks 0-1. Until the ranks stop")
    assert rest == [f"[ranks 0-1] {i}" for i in range(10, 60)]


def test_figures_in_a_loop_show_at_once_and_the_last_one_stays(kernel, tmp_path):
    code = f"""%%allranks --ranks 0
import matplotlib.pyplot as plt
for i in range(2):
    clear_output(wait=True)
    plt.plot([0, i]); plt.show()
    print("frame", i)
    wait_for(f"{tmp_path}/{{i}}")"""
    result = kernel.run(code, lambda text: "frame" in text and (tmp_path / text[-1]).touch())
    drawn = [update["data"].get("text/html", "") for update in result.of("update_display_data")]
    frames = [re.findall(r'<img src="data:image/png;base64,(.*?)"', markup) for markup in drawn if "frame" in markup]
    [first], [last] = frames[0], frames[-1]
    assert first != last
    assert [bundle["image/png"] for bundle in result.outputs if "image/png" in bundle] == [last]
    assert result.outputs[0] == {"text/plain": ""}


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_nested_bars_are_two_and_then_one(kernel, tmp_path, module):
    code = f"""from {module} import tqdm
for i in tqdm(range(2), desc="outer", disable=rank > 0, mininterval=0):
    for j in tqdm(range(3), desc="inner", disable=rank > 0, mininterval=0, leave=False):
        if (i, j) == (1, 2): wait_for("{tmp_path}/seen")"""
    both = r"\[rank 0\] outer:  50%.*\n\[rank 0\] inner:  67%.*"
    [line] = lines(kernel, code, on_update=lambda text: re.fullmatch(both, text) and (tmp_path / "seen").touch())
    assert line.startswith("[rank 0] outer: 100%")


def test_a_rich_progress_bar_moves_and_clears_nothing_else(kernel, tmp_path):
    code = f"""%%allranks --ranks 0
from rich.progress import track
print("before")
for i in track(range(2)):
    if i: wait_for("{tmp_path}/seen")"""
    result = kernel.run(code, lambda text: "50%" in text and (tmp_path / "seen").touch())
    assert result.text.startswith("[rank 0] before\n[rank 0]\nWorking...")
    assert re.findall(r"\d+%", result.text) == ["100%"]
    assert result.text.count("[rank 0]") == 2


def test_a_background_cell_says_that_it_runs_and_shows_html(kernel, tmp_path):
    code = f"""%%allranks --background
import pandas as pd
display(HTML("<b>bold</b>"), pd.DataFrame({{"a": [1]}}), Markdown("# Title"))
wait_for("{tmp_path}/seen")"""
    result = kernel.follow(kernel.run(code), lambda result: "<table" in result.outputs[0].get("text/html", ""))
    assert "still running" in result.outputs[1]["text/plain"]
    (tmp_path / "seen").touch()
    output, verdict, *rest = kernel.follow(result, lambda result: "text/markdown" in result.outputs[-1]).outputs
    assert output["text/html"].count("<b>bold</b>") == output["text/html"].count("<table") == 1
    assert verdict["text/plain"].startswith("no divergence")
    assert [bundle["text/plain"] for bundle in rest[:2]] == ["", "[ranks 0-1]"]
    assert result.of("display_data")[-1]["data"]["text/markdown"] == "# Title"
    assert len({m["parent_header"]["msg_id"] for m in result.messages if m["msg_type"] == "display_data"}) == 1


def test_pauses_leave_each_line_once_and_no_blank_outputs(kernel, tmp_path):
    result = kernel.run(f"""
import pathlib, time
from allranks.cluster.output.screens import NotebookScreen
screen = NotebookScreen()
for step in range(4):
    screen.open("!", pathlib.Path("{tmp_path}/cell")).add(0, b"step %d\\n" % step, b"")
    time.sleep(0.6 * (step == 2))
    screen.update("")
    screen.close()
    screen.close()""")
    assert result.text == "".join(f"[rank 0] step {step}\n" for step in range(4))
    assert [bundle for bundle in result.outputs if not bundle.get("text/plain")][:2] == [{"text/plain": ""}, {}]
    assert result.outputs.count({"text/plain": ""}) == 1
    assert "[rank 0] step 2" in [update["data"].get("text/plain") for update in result.of("update_display_data")]


@pytest.mark.parametrize(
    "code",
    [
        "sys.stdout.close(); sys.stderr.close()",
        "sys.stdout = sys.stderr = None",
        "del sys.stdout",
        "sys.stdout = sys.stderr = type('Sink', (), {'write': len})()",
        "sys.stdout = sys.stderr = io.StringIO()",
        "sys.stdout = open(os.devnull, 'w')",
        "sys.stdout.detach()",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "os.close(1); os.close(2)",
        "sys.stdout.close(); os.close(1)",
        "os.close(1); taken = open(os.devnull, 'w')",
    ],
)
@pytest.mark.tolerates("flush the prints", "find the file behind", "write to the cell's stream")
def test_a_cell_that_breaks_its_streams_ends_and_the_next_one_prints(kernel, code):
    assert lines(kernel, f"print('first')\n{code}\n'value'") == ["[ranks 0-1] first", "[ranks 0-1] 'value'"]
    assert lines(kernel, "print('out')") == ["[ranks 0-1] out"]
    assert lines(kernel, "print('err', file=sys.stderr)") == ["[ranks 0-1] err"]
    if "taken" in code:
        lines(kernel, "taken.close()")
    assert lines(kernel, "os.write(1, b'native');") == ["[ranks 0-1] native"]


@pytest.mark.tolerates("find the file behind")
def test_a_stream_that_passes_its_text_on_stays_and_capture_still_captures(kernel):
    tee = """class Tee:
    def __init__(self, *files): self.files = files
    def write(self, text): [file.write(text) for file in self.files]
    def flush(self): pass
log = io.StringIO()
sys.stdout = Tee(sys.stdout, log)"""
    lines(kernel, tee)
    assert lines(kernel, "print('both')\nlog.getvalue()") == ["[ranks 0-1] both", r"[ranks 0-1] 'both\n'"]
    assert lines(kernel, "%%capture caught\nprint('hidden')") == []
    assert lines(kernel, "caught.stdout") == [r"[ranks 0-1] 'hidden\n'"]
