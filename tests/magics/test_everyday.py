"""What makes a cell on the ranks feel like a local one, in a real kernel."""

import base64
import io
import os
import re
import time

import psutil
import pytest
from PIL import Image

from allranks.report import evidence_of, load
from allranks.views.comms import comms_table
from tests.kernel import Kernel
from tests.ranks import JAX_SETUP, eventually

pytestmark = pytest.mark.slow

HEADER = "%%allranks\n"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(folder := tmp_path_factory.mktemp("everyday"))
    kernel.folder, kernel.started = folder, kernel.run("%ranks start 2 --devices 2")
    kernel.run(HEADER + JAX_SETUP + "step = jax.jit(lambda a: a - a.mean())")
    yield kernel
    kernel.close()


def completed(kernel, code):
    """What the cell's last line becomes with each completion."""
    reply = kernel.client.complete(code, reply=True, timeout=60)["content"]
    return [(code[: reply["cursor_start"]] + match).rpartition("\n")[2] for match in reply["matches"]]


def help_on(kernel, code):
    return kernel.client.inspect(code, reply=True, timeout=60)["content"]["data"].get("text/plain", "")


def test_the_start_counts_devices_and_not_cores(kernel):
    assert kernel.started.text == "2 ranks ready (jax.distributed, 2 CPU devices each)\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (HEADER + "y = jnp.linsp", "y = jnp.linspace"),
        ("%%time\n%%allranks --ranks 1\nfor i in [1]:\n    print(x.sharding.spe", "    print(x.sharding.spec"),
        ("%ranks pull row", "%ranks pull rows"),
        ("value = %ranks pull x.addressable_da", "value = %ranks pull x.addressable_data"),
        ("%ranks reco", "%ranks recover"),
        ("%ranks auto of", "%ranks auto off"),
        ("%ranks start 2 --runtime m", "%ranks start 2 --runtime mpi"),
        ("%ranks compare x --rt", "%ranks compare x --rtol"),
        ("%%allranks --no-g", "%%allranks --no-guard"),
        ("%%allranks --expect abs", "%%allranks --expect absent"),
    ],
)
def test_tab_completes(kernel, code, expected):
    assert completed(kernel, code) == [expected]


def test_the_names_of_the_notebook_and_of_the_ranks_stay_apart(kernel):
    kernel.run("sprocket = {'key': 1}")
    kernel.run(HEADER + "table = {'weights': 1}")
    assert completed(kernel, "spr") == ["sprocket"]
    assert completed(kernel, "%ranks push spr") == ["%ranks push sprocket"]
    assert completed(kernel, HEADER + "spr") == ["spread"]
    assert completed(kernel, HEADER + "table['we") == ["table['weights"]
    assert help_on(kernel, "jnp.sum(") == ""


def test_two_cells_are_compared_and_that_is_shown_until_the_next_cell(kernel):
    def saved():
        kernel.run("%ranks save page.html")
        return (kernel.folder / "page.html").read_text()

    def shown(code):
        (output,) = kernel.run(code).outputs
        return Image.open(io.BytesIO(base64.b64decode(output["image/png"]))).tobytes()

    assert kernel.run("%%allranks --numbers --out before\ny = x\ny = step(y)").text.endswith(", numbers kept")
    kernel.run("%%allranks --numbers --out between\ny = 2 * x\ny = step(y)")
    assert completed(kernel, "%ranks diff before bet") == ["%ranks diff before between"]
    assert kernel.run("%ranks diff before before").text.startswith("the runs agree: 1 launch")
    result = kernel.run("%ranks diff before between")
    assert result.error.startswith("Divergence: the runs first differ in launch 1 of ")
    assert result.text.startswith("the runs first differ")
    assert "<title>allranks: differs in In[" in saved()
    assert shown("%ranks show") == shown("import allranks\nallranks.diff(before, between).dashboard()")

    assert "numbers" not in kernel.run("%%allranks --out plain\ny = step(x)").text
    assert "<title>allranks: none in In[" in saved()
    assert "The second run has no numbers" in kernel.run("%ranks diff before plain").error
    kernel.run("%ranks save numbered\nnumbered = 3")
    assert kernel.run("%ranks diff numbered between").text.startswith("the runs agree")


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("%ranks diff", "Use it as `%ranks diff REPORT REPORT`."),
        ("%ranks diff one", "Give two reports or trace folders, not 1."),
        ("%ranks diff one two", "There is no report or trace folder one. `%%allranks --numbers --out one` makes"),
        (
            "place = 'a/b'\n%ranks diff place place",
            "place is no report. For the trace folder that it names, write {place}.",
        ),
        ("%ranks diff a/b a/c", "a/b"),
        ("%%allranks --expect differs\npass", "invalid choice: 'differs'"),
    ],
)
def test_a_diff_that_cannot_work_says_why(kernel, code, error):
    assert re.fullmatch(f"AllranksError: .*{re.escape(error)}.*", kernel.run(code).error)


def test_help_comes_from_a_rank(kernel):
    assert "Sum of the elements" in help_on(kernel, HEADER + "jnp.sum(")
    assert "Sum of the elements" in kernel.run(HEADER + "jnp.sum?").text


def test_a_keystroke_launches_no_collective_and_waits_for_no_busy_rank(kernel):
    kernel.run(HEADER + "class Model:\n    loss = property(lambda self: float(x.max()))\nmodel = Model()")
    completed(kernel, HEADER + "model.loss.")
    help_on(kernel, HEADER + "model.loss")
    assert kernel.run(HEADER + "model.loss").text.startswith("[ranks 0-1] 2.0\nno divergence")
    kernel.run("%%allranks --background --ranks 0\ntime.sleep(600)")
    assert completed(kernel, HEADER + "spr") == ["spread"]
    assert completed(kernel, "%%allranks --ranks 0\nspr") == ["spr"]
    kernel.run("%ranks recover")


def test_a_background_cell_names_its_own_way_out(kernel):
    result = kernel.run("%%allranks --background\nif rank: time.sleep(600)\nx.sum()")
    kernel.follow(result, lambda result: "Still waiting" in str(result.outputs))
    assert "`%ranks recover` ends the cell" in str(result.outputs)
    kernel.run("%ranks recover")


@pytest.mark.parametrize(
    "above",
    ["%%allranks\n%%time\n", "%%time\n%%allranks\n", "\n%%allranks\n", "%%allranks\n%%timeit -n 1 -r 1\n"],
)
def test_line_numbers_are_the_editors_under_other_magics(kernel, above):
    result = kernel.run(f"{above}\nstep(x)\nif rank == 0: print(float(jnp.prod(x)))")
    assert re.search(r"In\[\d+\]:5  if rank == 0: print", result.text), result.text
    assert "ran before" not in result.text


def test_time_prints_its_times_and_keeps_the_value(kernel):
    text = kernel.run(HEADER + "%%time\ny = step(x)\n%time y = step(y)\ny.shape").text
    assert "Wall time" in text
    assert "[ranks 0-1] (4,)\nno divergence" in text


@pytest.mark.parametrize("magic", ["%%time", "%%capture"])
def test_an_error_under_a_magic_fails_the_cell(kernel, magic):
    [error] = kernel.run(f"{HEADER}{magic}\n1 / 0").of("error")
    assert re.search(r'"In\[\d+\]", line 3.*ZeroDivisionError', " ".join(error["traceback"]))


@pytest.mark.parametrize("where", ["", HEADER])
def test_autoreload_reaches_the_ranks(kernel, where):
    name = f"edited{len(where)}"
    module = kernel.folder / f"{name}.py"
    module.write_text("def f(x, rank):\n    return 'old'\n")
    kernel.run(where + "%load_ext autoreload\n%autoreload 2")
    assert "old" in kernel.run(f"{HEADER}from {name} import f\nf(x, rank)").text
    module.write_text("def f(x, rank):\n    print('new')\n    if rank:\n        x.min()\n")
    os.utime(module, (time.time() + 5,) * 2)
    text = kernel.run(HEADER + "f(x, rank)").text
    assert "[ranks 0-1] new" in text
    assert f"{name}.py:4  x.min()" in text
    kernel.run(where + "%autoreload 0")
    module.write_text("def f(x, rank):\n    print('newer')\n")
    os.utime(module, (time.time() + 10,) * 2)
    assert "[ranks 0-1] new\n" in kernel.run(HEADER + "f(x, 0)").text


def test_autoreload_sees_the_first_edit_and_reaches_jitted_functions(kernel):
    module, code = kernel.folder / "jitted.py", "import jax\ndef f(): return {0}\n@jax.jit\ndef g(): return {0}\n"
    module.write_text(code.format(1))
    kernel.run(HEADER + "import jitted\nf = jax.jit(jitted.f)\nf(), jitted.g()")
    kernel.run("%load_ext autoreload\n%autoreload 2")
    module.write_text(code.format(2))
    os.utime(module, (time.time() + 5,) * 2)
    text = kernel.run(HEADER + "int(f()), int(jitted.g())").text
    kernel.run("%autoreload 0")
    assert text.startswith("[ranks 0-1] (2, 2)")


def test_auto_mode_sends_plain_cells_to_the_ranks(kernel):
    kernel.run("%ranks auto on")
    try:
        assert kernel.run("print(rank)").text.startswith("[rank 0] 0\n[rank 1] 1\n")
        assert re.search(r"In\[\d+\]:2  if rank: x.max", kernel.run("# a comment\nif rank: x.max()").text)
        assert re.search(r"(?s)\[ranks 0-1\] 2.*\] Wall time", kernel.run("%time print(size)").text)
        assert re.search(r"\[rank.*\] .* per loop", kernel.run("%timeit -n 1 -r 1 size + 1").text)
        assert kernel.run("%%local\nhere = 5\nhere").text == "5"
        assert kernel.run("%%local\n%%time\nhere").text.endswith("5")
        assert "line 3" in str(kernel.run("%%local\npass\n1 / 0").of("error")[0]["traceback"])
        assert kernel.run("pulled = %ranks pull size\npulled + here").text == "7"
        assert kernel.run("!echo once").text.strip() == "once"
        assert completed(kernel, "jnp.linsp") == ["jnp.linspace"]
        reply = kernel.client.execute("hidden = here", silent=True, reply=True, timeout=60)
        assert reply["content"]["status"] == "ok"
    finally:
        kernel.run("%ranks auto off")
    assert kernel.run("hidden").text == "5"


def test_auto_mode_runs_scripts_and_changes_folders_on_the_ranks(kernel):
    (kernel.folder / "inner").mkdir()
    (kernel.folder / "inner" / "script.py").write_text("import os\nfound = os.environ['COLOUR']")
    kernel.run("%ranks auto on")
    try:
        result = kernel.run("%cd inner\n%env COLOUR=red\n%run script.py\n%who str")
        assert re.search(r"\[ranks 0-1\] .*\bfound\b", result.text), result
        assert kernel.run("%ranks pull found").text == "'red'"
        assert kernel.run("!ls; echo $COLOUR").text.split() == ["script.py", "red"]
        assert not kernel.run("%env COLOUR=a-secret").error
        assert kernel.run("%ranks pull os.environ['COLOUR']").text == "'a-secret'"
        kernel.run("%ranks save ../with-colour")
        stored = [file.read_bytes() for file in (kernel.folder / "with-colour").rglob("*") if file.is_file()]
        assert any(b"script.py" in data for data in stored)
        assert not any(b"a-secret" in data for data in stored)
    finally:
        kernel.run("%cd ..")
        kernel.run("%ranks auto off")


@pytest.mark.parametrize(
    ("code", "is_shown"),
    [("size;  # hide", False), ("size  # done;", True), ("size;\n# the end", False), ("%%time\nsize;  # hide", False)],
)
def test_only_a_semicolon_in_the_code_hides_the_value(kernel, code, is_shown):
    assert ("[ranks 0-1] 2\n" in kernel.run(HEADER + code).text) == is_shown


def test_the_last_values_are_the_underscores_and_older_ones_are_not_kept(kernel):
    kernel.run(HEADER + "rank")
    kernel.run(HEADER + "10")
    assert kernel.run(HEADER + "_ + __, len(Out)").text.startswith("[rank 0] (10, 0)\n[rank 1] (11, 0)")


def test_a_comment_may_follow_any_command(kernel):
    for command in ("shapes x", "compare rank", "pull size", "status", ""):
        plain, commented = kernel.run(f"%ranks {command}"), kernel.run(f"%ranks {command}  # it's {{1 / 0}}")
        assert (commented.error, commented.text) == (None, plain.text)


def test_a_styled_table_is_shown_once_if_it_is_equal(kernel):
    def tables(column):
        result = kernel.run(f"{HEADER}import pandas as pd\npd.DataFrame({{'a': {column}}}).style.highlight_max()")
        return re.findall(r'#(T_\w+)_row1_col0 .*?<table id="\1"', str(result.outputs))

    [equal] = tables("[1, 2]")
    assert len({equal, *tables("[1, 3 + rank]")}) == 3


def test_quit_at_the_prompt_ends_the_cell_without_an_error(kernel):
    result = kernel.run(HEADER + "reached = 1\nbreakpoint()\nreached = 2", typed="q")
    assert result.error is None
    assert "The cell was stopped." in result.text
    assert kernel.run("%ranks pull reached").text == "1"


def test_push_sends_several_names_functions_and_classes(kernel):
    kernel.run(
        "import dataclasses, math\nscale = 3\n@dataclasses.dataclass\nclass Config:\n    lr: float\n"
        "config = Config(0.5)\ndef g(): return 'old'"
    )
    assert kernel.run("%ranks push g, Config config  # all three").text == "sent g, Config, config to ranks 0-1\n"
    kernel.run("def g():\n    if rank: x.max()\ndef h(): return math.floor(scale * 1.5) + rank")
    kernel.run(HEADER + "scale = 100")
    kernel.run("%ranks push g h")
    value = kernel.run("%ranks pull h(), scale, isinstance(config, Config), config.lr").text
    assert value == "({0: 4, 1: 5}, 100, True, 0.5)"
    assert re.search(r"In\[\d+\]:2  if rank: x.max\(\)", kernel.run(HEADER + "g()").text)


def test_pushed_functions_follow_the_names_that_were_pushed(kernel):
    kernel.run("lr = 1\ndef inner(): return 1\ndef outer(): return inner(), lr, eval('size')\n%ranks push outer lr")
    kernel.run("def inner(): return 2\n%ranks push inner")
    assert kernel.run(HEADER + "lr = 3\nouter()").text.startswith("[ranks 0-1] (2, 3, 2)")


def test_the_request_in_progress_is_none_of_the_users_variables(kernel):
    code = "from allranks.arrays.leaves import user_variables\n"
    code += "[sum(name.endswith('_kwargs') for name in names) for names in (dir(), user_variables(get_ipython()))]"
    assert kernel.run(HEADER + code).text.startswith("[ranks 0-1] [1, 0]")


def test_shapes_gives_that_of_a_data_frame(kernel):
    kernel.run(HEADER + "import pandas as pd\ndf = pd.DataFrame({'a': np.zeros(100)})")
    assert "[100,1]" in kernel.run("%ranks shapes df").text


def test_push_says_what_cannot_travel(kernel):
    kernel.run("import sys, threading, types\nlock = threading.Lock()")
    assert "lock cannot be sent" in kernel.run("%ranks push lock").error
    kernel.run("m = sys.modules['only_here'] = types.ModuleType('only_here')\nm.__file__ = 'only_here.py'")
    assert "No module named 'only_here'. Install" in kernel.run("%ranks push m").error


def test_reloading_the_extension_keeps_the_ranks(kernel):
    assert kernel.run("%reload_ext allranks").error is None
    assert kernel.run("%ranks pull size").text == "2"


def test_comms_lists_the_last_cell(kernel):
    kernel.run(HEADER + "for i in range(3): y = step(x)")
    assert re.search(r"all-reduce +data +f32\[\] +4 B +3 +12 B", kernel.run("%ranks comms").text)


def test_show_opens_a_saved_trace_and_says_what_is_none(kernel):
    kernel.run("%ranks save 'my trace'")
    assert any("image/png" in output for output in kernel.run("%ranks show 'my trace'").outputs)
    assert "nowhere" in kernel.run("%ranks show nowhere").error


def test_without_an_input_box_a_breakpoint_is_passed_and_commands_still_run(kernel):
    kernel.client.allow_stdin = False
    result = kernel.run(HEADER + "breakpoint()\nprint('on')\nraise ValueError(rank)")
    assert "no standard input" in result.text
    assert "[ranks 0-1] on" in result.text
    assert "no standard input" in kernel.run("%ranks debug").text
    assert "[rank 1] {1: 2}" in kernel.run('%ranks debug -c "p {rank: size}"').text


def test_the_trace_can_be_shown_and_saved_after_the_ranks_have_stopped(kernel):
    kernel.run(HEADER + "for i in range(5): y = step(x)")
    kernel.run("%ranks stop")
    comms = kernel.run("%ranks comms").text
    assert re.search(r"all-reduce +data +f32\[\] +4 B +5 +20 B", comms)
    assert any("image/png" in output for output in kernel.run("%ranks show").outputs)
    assert kernel.run("%ranks save last.html").text == "report on the last cell saved in last.html\n"
    page = kernel.folder / "last.html"
    assert "no divergence: 2 ranks, 5 collectives" in page.read_text()
    assert page.stat().st_mode & 0o077 == 0
    assert "Cannot write nowhere/last.html" in kernel.run("%ranks save nowhere/last.html").error
    kernel.run("%ranks save stopped")
    saved, _ = evidence_of(load(kernel.folder / "stopped"))
    assert kernel.run("%ranks comms stopped").text.endswith(f"{comms_table(saved).caption}\n")


def test_auto_mode_starts_no_ranks_to_set_a_variable(kernel):
    for line in ("%ranks stop", "%ranks auto on", "%env COLOUR=blue", "%cd .", "%ranks auto off"):
        assert not kernel.run(line).error
    assert "No ranks are running" in kernel.run("%ranks pull 1").error


def test_an_interrupted_start_says_so_in_one_line_and_leaves_no_ranks(kernel):
    kernel.run("%ranks stop")
    steps = []

    def interrupt(text):
        if "engines are up" in text and not steps:
            steps.append(text)
            kernel.manager.interrupt_kernel()

    [error] = kernel.run("%ranks start 2", interrupt).of("error")
    assert error["traceback"] == ["AllranksError: The start was interrupted, so no ranks are running."]
    eventually(lambda: not psutil.Process(kernel.pid).children(recursive=True))
