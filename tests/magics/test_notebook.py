"""The magics, in a real kernel."""

import json
import re
from pathlib import Path

import psutil
import pytest

import allranks
from tests.kernel import Kernel
from tests.ranks import JAX_SETUP, eventually, sample


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    kernel.first = kernel.run("%%allranks\n" + JAX_SETUP)
    yield kernel
    kernel.close()


def test_the_first_cell_starts_two_ranks_with_progress_and_the_kernel_never_imports_jax(kernel):
    assert "two local ones are started" in kernel.first.text
    assert any("engines are up" in update["data"]["text/plain"] for update in kernel.first.of("update_display_data"))
    assert kernel.run("import sys; 'jax' in sys.modules").text == "False"


def test_equal_output_folds_and_a_healthy_cell_ends_with_one_line(kernel):
    result = kernel.run("%%allranks\nprint('all')\nprint('only', rank)\nos.write(1, b'native\\n')\nfloat(x.sum())")
    assert result.text == (
        "[ranks 0-1] all\n[rank 0] only 0\n[rank 1] only 1\n[ranks 0-1] native\n[ranks 0-1] 6.0\n"
        "no divergence: 2 ranks, 1 collective, 1 compile"
    )


def test_output_streams_while_the_cell_runs(kernel, tmp_path):
    seen = tmp_path / "seen"
    code = f"%%allranks\nprint('early')\nwhile not os.path.exists({str(seen)!r}): time.sleep(0.02)"
    assert kernel.run(code, lambda text: "[ranks 0-1] early" in text and seen.touch()).error is None


def test_figures_rich_displays_bars_and_ipython_syntax_work(kernel):
    result = kernel.run("""%%allranks
import asyncio, matplotlib.pyplot as plt
from IPython.display import HTML
from tqdm.auto import tqdm
words = !echo shell
await asyncio.sleep(0)
display(HTML(f"<b>{words[0]}</b>"))
if rank == 0:
    list(tqdm(range(3)))
    plt.plot([1, 2])
jax.distributed.initialize()
""")
    bundles = [content["data"] for content in result.of("display_data")]
    assert result.error is None
    assert [bundle.get("text/html") for bundle in bundles].count("<b>shell</b>") == 1
    assert sum("image/png" in bundle for bundle in bundles) == 1
    assert re.search(r"\[rank 0\] 100%.*3/3", result.text)
    assert "already initialised" in result.text


def test_a_finding_fails_the_cell_without_a_traceback_and_lines_are_the_editors(kernel):
    result = kernel.run("%%allranks --out report\nif rank == 0:\n    x.max()")
    assert result.error == "Divergence: rank 0 issues a collective that rank 1 does not (absent)"
    assert result.of("error")[0]["traceback"] == [result.error]
    assert re.search(r"In\[\d+\]:3  x.max\(\)", result.text)
    assert set(result.of("display_data")[-1]["data"]) == {"text/plain", "text/html"}
    assert kernel.run("report.culprits, report.site.line").text == "([0], 3)"


def test_expect_passes_only_on_exactly_that_cause(kernel):
    assert kernel.run("%%allranks --expect absent\nif rank: x.max()").error is None
    assert kernel.run("%%allranks --expect order\nif rank: x.max()").error.startswith(
        "Divergence: expected order, but found absent"
    )
    assert kernel.run("%%allranks --expect absent\npass").error.startswith(
        "Divergence: expected absent, but found none"
    )


def test_an_error_on_all_ranks_is_shown_once(kernel):
    result = kernel.run("%%allranks\nprnt(1)")
    shown = result.text + "\n".join(result.of("error")[0]["traceback"])
    assert (shown.count("Traceback"), shown.count("NameError"), shown.count("ivergence")) == (1, 1, 0)
    assert "ranks 0-1 raised AllranksError: input() cannot work on a rank" in kernel.run("%%allranks\ninput()").error
    assert kernel.run("%%allranks\nif rank: prnt(1)").error.startswith("Divergence: rank 1 raised NameError")


def test_the_live_notice_says_who_waits_and_interrupt_fails_the_cell(kernel):
    notices = []

    def interrupt(text):
        if "time.sleep(600)" in text and not notices:
            notices.append(text)
            kernel.manager.interrupt_kernel()

    result = kernel.run("%%allranks\nif rank: time.sleep(600)\nx.sum()", interrupt)
    assert re.match(r"rank 0 has waited \d+ s for rank 1 in all-reduce f32\[\] at In\[\d+\]:3", notices[0])
    assert result.error == "Divergence: rank 1 stays in host code while rank 0 waits (blocked)"
    assert kernel.run("%%allranks\nx.sum();").error is None


def test_a_background_cell_can_be_watched_and_ended(kernel):
    assert kernel.run("%%allranks --background --out later\nif rank: time.sleep(600)\nx.sum()").error is None
    eventually(lambda: "waiting for rank 1 in all-reduce" in kernel.run("%ranks status").text)
    assert re.search(r"Stack of rank 1.*\n.*time.sleep\(600\)", kernel.run("%ranks stacks").text)
    assert kernel.run("%ranks show").error is None
    assert "--background cell is still running" in kernel.run("%%allranks\npass").error
    assert kernel.run("%ranks recover").text.startswith("The background cell was ended")
    assert "ended with this verdict" in kernel.run("%ranks status").text
    assert kernel.run("type(later).__name__").text == "'Report'"


ONE_LINE, MANY_LINES = "print('x' * 100_000_000)", "for n in range(1_000_000): print(n)"


@pytest.mark.parametrize("flood", sample([ONE_LINE, MANY_LINES], MANY_LINES))
def test_a_flood_of_output_is_bounded_and_kept_in_a_file(kernel, flood):
    before = psutil.Process(kernel.pid).memory_info().rss
    result = kernel.run(f"%%allranks\n{flood}")
    files = re.findall(r"/\S+rank-\d\.txt", result.text)
    assert [Path(file).stat().st_size for file in files] == [100_000_001 if flood == ONE_LINE else 6_888_890] * 2
    assert len(json.dumps([message["content"] for message in result.messages])) < 2_000_000
    assert len(result.text) < 50_000
    assert psutil.Process(kernel.pid).memory_info().rss - before < 80e6


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%%allranks --rank 0\npass", "unrecognized arguments: --rank 0. See `%%allranks?`."),
        ("%%allranks --ranks 0,5\npass", "The cluster has ranks 0-1, so it cannot run on 0,5."),
        ("%%allranks --ranks one\npass", "'one' is not a list of ranks such as 0,2-3."),
        ("%%allranks --timeout -1\npass", "'-1' is not a positive number of seconds"),
        ("%ranks stats", "There is no `%ranks stats`. Choose one of: start,"),
        ("%ranks start 0", "The number of ranks must be from 1 to 1024, not 0."),
        ("%ranks start 3", "Ranks are running already."),
        ("%ranks push nothing", "The notebook has no variable 'nothing'."),
        ("%ranks save /proc/trace", "Cannot write the trace to /proc/trace"),
    ],
)
def test_a_wrong_call_gives_one_clear_message(kernel, code, message):
    [error] = kernel.run(code).of("error")
    assert len(error["traceback"]) == 1
    assert message in error["traceback"][0]


def test_expressions_reach_the_ranks_as_written(kernel):
    kernel.run("factor = 3\n%ranks push factor")
    assert kernel.run("value = %ranks pull {'y': x * factor}['y']\nvalue.tolist()").text == "[3.0, 3.0, 6.0, 6.0]"
    assert "!" in kernel.run("%ranks compare rank * 1e-3").text
    assert "!" not in kernel.run("%ranks compare rank * 1e-3 --atol 0.01").text


def test_a_saved_trace_is_private_holds_no_secrets_and_gives_the_verdict(kernel, tmp_path):
    kernel.run("%%allranks\nos.environ['TOKEN'] = 'hunter' + '2'\nif rank: jnp.prod(x)")
    kernel.run(f"%ranks save {tmp_path}/trace")
    files = [path for path in (tmp_path / "trace").rglob("*") if "output" not in path.parts]
    assert all(path.stat().st_mode & 0o077 == 0 for path in [tmp_path / "trace", *files])
    assert not any(b"hunter2" in path.read_bytes() for path in files if path.is_file())
    assert (allranks.load(tmp_path / "trace").cause, allranks.load(tmp_path / "trace").culprits) == ("absent", [1])


def test_restart_keeps_the_options_and_loses_the_variables(kernel):
    assert kernel.run("%ranks restart").text.startswith("2 ranks ready")
    assert kernel.run("%%allranks\nimport jax\nprint(jax.process_index(), 'x' in globals())").text.startswith(
        "[rank 0] 0 False\n[rank 1] 1 False"
    )


def test_the_help_names_every_flag_and_command(kernel):
    cell, line = (
        kernel.client.inspect(name, reply=True)["content"]["data"]["text/plain"] for name in ("%%allranks", "%ranks")
    )
    assert all(f"--{flag}" in cell for flag in ("ranks", "timeout", "expect", "out", "no-guard", "deep", "background"))
    assert all(word in line for word in ("%ranks compare EXPR", "%ranks recover", "--launcher", "--set"))
