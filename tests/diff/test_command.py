"""`allranks diff SCRIPT` at its edges: its runs' output and files, scripts that fail or stop, and wrong calls."""

import json
import re
import signal
import subprocess

import pytest

from allranks.frontends.cli.main import main
from tests.ranks import ALLRANKS, allranks, eventually
from tests.recording.jobs import has_ended

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

SETUP = """\
import os, sys, time
import jax, jax.numpy as jnp, numpy as np
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
count = jax.device_count()
def put(array, *spec):
    return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, jax.P(*spec)), lambda index: array[index])
data = np.linspace(0, 1, 32, dtype=np.float32).reshape(8, 4)
w, rate, done = put(np.ones(4, np.float32)), 0.1, 0
@jax.jit
def step(w, x):
    return w - rate * jnp.tanh(x * w).mean(0)
"""
TRAIN = "for done in range(done, 6):\n    w = step(w, put(data, 'data'))\n"
RESUME = """\
if os.path.exists("state.npz"):
    w, done = put(np.load("state.npz")["w"]), int(np.load("state.npz")["done"])
"""
SAVE = "if jax.process_index() == 0:\n    np.savez('state.npz', w=w, done=done + 1)\n"
CACHE = "if os.path.exists('data.npy'):\n    data = np.load('data.npy')\nelse:\n    np.save('data.npy', data)\n"
TWO_DEVICES = ("-n", 1, "--devices", 2)
# The last write is clamped on one device, and dropped on two: https://github.com/openxla/xla/issues/49118
PAST_THE_END = """\
@jax.jit
def write(table, row):
    table = jax.lax.dynamic_update_slice(table, jnp.full((1, 4), row + 0.5), (row, 0))
    return jax.lax.with_sharding_constraint(table, jax.NamedSharding(mesh, jax.P("data")))
table, total = put(data, "data"), None
print("begun"), print("warning", file=sys.stderr), breakpoint()
try:
    for row in (7, 8, 0):
        table = write(table, row)
    total = float(table.sum())
finally:
    open("total", "w").write(str(total))
"""


def diff(folder, source, *words, status=0, program=("job.py",)):
    """Return the verdict as JSON, and all else that was printed."""
    (folder / "job.py").write_text(source)
    result = allranks("diff", "--json", "-", *program, *words, cwd=folder, stdin=subprocess.DEVNULL)
    assert result.returncode == status, result.stderr
    assert has_ended(folder)
    return json.loads(result.stdout), result.stderr


def runs_in(output):
    return len(re.findall(r"^allranks: run \d+, on [^:]*$", output, re.M))


# Output and files


@slow
def test_a_fault_of_the_partitioner_gets_its_script_and_further_runs_leave_no_mark(tmp_path):
    verdict, output = diff(tmp_path, SETUP + PAST_THE_END, *TWO_DEVICES, status=1)
    assert re.findall(r"^(.*) begun$", output, re.M) == ["run 1 [rank 0]", "run 2 [rank 0]"]
    assert re.findall(r"^(.*) warning$", output, re.M) == ["run 1 [rank 0]", "run 2 [rank 0]"]
    assert (runs_in(output), output.count("go on past their breakpoints")) == (4, 2)
    assert (tmp_path / "total").read_text() != "None"
    assert verdict["notes"] == [
        "These files remain: total of the second run, in place of the first's. What the further runs wrote was undone."
    ]
    assert "XLA's partitioner is at fault: `python sharded_dynamic_update_slice.py` shows it" in output
    assert "allranks" not in (tmp_path / "sharded_dynamic_update_slice.py").read_text()


@exhaustive
def test_the_way_around_a_fault_of_the_partitioner_works(tmp_path):
    line = "    table = jax.lax.dynamic_update_slice(table, jnp.full((1, 4), row + 0.5), (row, 0))\n"
    whole = "    table = jax.lax.with_sharding_constraint(table, jax.NamedSharding(mesh, jax.P()))\n"
    verdict, _ = diff(tmp_path, SETUP + PAST_THE_END.replace(line, whole + line + whole), *TWO_DEVICES)
    assert verdict["summary"].startswith("the runs agree")


@pytest.mark.parametrize(
    "train",
    [
        pytest.param(TRAIN, marks=slow, id="nothing left to do"),
        pytest.param(TRAIN.replace("done, 6", "done, done + 6"), marks=exhaustive, id="goes on"),
    ],
)
def test_a_script_that_resumes_is_told_so_and_compared_without_its_checkpoint(tmp_path, train):
    verdict, output = diff(tmp_path, SETUP + RESUME + train + SAVE, *TWO_DEVICES)
    assert verdict["summary"].startswith("the runs agree: 6 launches")
    assert "resumes from a checkpoint: the second run read state.npz, which the first had" in verdict["notes"][0]
    assert runs_in(output) == 3
    assert (tmp_path / "state.npz").exists()


@exhaustive
def test_a_fault_is_found_behind_a_resumption(tmp_path):
    verdict, _ = diff(tmp_path, f"{SETUP}rate *= count\n{RESUME}{TRAIN}{SAVE}", *TWO_DEVICES, status=1)
    assert verdict["summary"] == "the runs first differ in launch 1 of step, in mul"


@exhaustive
def test_a_checkpoint_that_cannot_be_set_aside_is_no_finding(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "state.h5", "w") as file:
        file["w"] = [1.0, 2.0, 3.0, 4.0]
    resume = "import h5py\nfile = h5py.File('state.h5', 'r+')\nw = put(file['w'][:].astype(np.float32))\n"
    verdict, _ = diff(tmp_path, f"{SETUP}{resume}{TRAIN}file['w'][:] = w\nfile.close()\n", *TWO_DEVICES)
    assert verdict["summary"].startswith("no finding, but the runs did not start alike: the second")
    assert "state.h5" in verdict["summary"]


@exhaustive
@pytest.mark.parametrize(("fault", "runs"), [("", 2), ("rate *= count\n", 4), ("data = data * count\n", 5)])
def test_a_cache_of_the_data_gets_a_short_note_and_hides_no_fault(tmp_path, fault, runs):
    verdict, output = diff(tmp_path, SETUP + CACHE + fault + TRAIN, *TWO_DEVICES, status=int(bool(fault)))
    assert verdict["notes"][0] == "The second run read data.npy, which the first had written."
    assert runs_in(output) == runs


# Devices


@exhaustive
@pytest.mark.parametrize(
    ("setting", "words", "devices"),
    [
        ("os.environ['XLA_FLAGS'] = '--xla_force_host_platform_device_count=4'", ("-n", 1), 4),
        ("import jax; jax.config.update('jax_num_cpu_devices', 2); jax.distributed.initialize()", (), 4),
        ("", ("-n", 1, "--devices", 8), 8),
    ],
)
def test_the_first_run_has_one_device_whatever_a_module_sets(tmp_path, setting, words, devices):
    source = f"import os\n{setting}\n{SETUP}{TRAIN}print(count, sys.argv[1:])\n"
    verdict, output = diff(tmp_path, source, *words, "--", "-n", "a b", program=("-m", "job"))
    assert re.findall(r"\] (\d) \['-n', 'a b'\]", output) == ["1", str(devices)]
    assert verdict["summary"].startswith(f"the runs agree: 6 launches on 1 device and {devices}")
    assert verdict["notes"] == []


@pytest.mark.parametrize(
    ("rest", "loose_end"),
    [
        pytest.param("step(np.ones(4), data)", "no launch used more than one device", marks=slow),
        pytest.param(f"{TRAIN}    if count > 1: sys.exit()", "the second run ends early at job", marks=exhaustive),
        pytest.param(f"if count < 2: sys.exit()\n{TRAIN}", "the first run ends early at job.py:12", marks=exhaustive),
    ],
)
def test_no_agreement_is_claimed_for_what_was_not_compared(tmp_path, rest, loose_end):
    verdict, _ = diff(tmp_path, SETUP + rest)
    assert verdict["summary"].startswith(f"no finding, but {loose_end}")


# Scripts that fail, or make the runs unlike


@exhaustive
@pytest.mark.parametrize(
    ("rest", "cause", "note"),
    [
        (
            "assert count > 1",
            "error",
            "on 1 device, so nothing was compared. On 2 ranks the script works.",
        ),
        ("assert count == 0", "error", "The run on 2 ranks fails too"),
        ("assert count == 1", "error", "That is the run on 2 ranks. On 1 device the script has no such fault. Up to"),
        ("time.sleep(600 * jax.process_index()), step(w, put(data, 'data'))", "blocked", "That is the run on 2 ranks."),
    ],
)
def test_a_run_that_fails_gets_its_own_verdict(tmp_path, rest, cause, note):
    verdict, _ = diff(tmp_path, SETUP + TRAIN + rest, "--timeout", 3, status=1)
    assert verdict["cause"] == cause
    assert note in verdict["notes"][0]


@exhaustive
@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("data = np.random.default_rng().normal(size=(8, 4))", "Seed every generator"),
        ("rate = np.random.default_rng().normal(size=4)", "Seed every generator"),
        ("data = np.tile(data, (count, 1)) + np.arange(8 * count)[:, None] / 8", "Keep the global size fixed"),
    ],
)
def test_a_script_that_makes_the_runs_unlike_is_told_so(tmp_path, line, advice):
    _, output = diff(tmp_path, f"{SETUP}{line}\n{TRAIN}", *TWO_DEVICES, status=1)
    assert f"The script itself makes the runs unlike. {advice}" in output


# Ctrl-C, and wrong calls


def start(folder, source):
    (folder / "job.py").write_text(source)
    command = [ALLRANKS, "diff", "job.py", *map(str, TWO_DEVICES)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


@pytest.mark.parametrize("waits", [pytest.param(False, marks=slow), pytest.param(True, marks=exhaustive)])
def test_ctrl_c_ends_a_run_that_hangs_and_the_ranks_of_the_next(tmp_path, waits):
    with start(tmp_path, "import time\nprint('asleep', flush=True)\ntime.sleep(600)\n") as command:
        assert command.stdout.readline() == "run 1 [rank 0] asleep\n"
        if waits:
            assert command.stderr.readline() == "allranks: run 1, on 1 device\n"
            assert command.stderr.readline().startswith("allranks: run 1, on 1 device: 0 calls in ")
        command.send_signal(signal.SIGINT)
        verdict, errors = command.communicate()
    assert (command.returncode, errors.count("Traceback")) == (130, 0)
    assert "job.py:3" in verdict
    assert "That is run 1, so the comparison was not finished." in verdict
    eventually(lambda: has_ended(tmp_path))


@exhaustive
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_files_are_put_back_if_a_further_run_is_interrupted(tmp_path, number):
    mark = "open('runs', 'a').write('.')\nif os.path.getsize('runs') == 3: time.sleep(600)\n"
    runs = tmp_path / "runs"
    with start(tmp_path, f"{SETUP}rate *= count\n{mark}{TRAIN}") as command:
        eventually(lambda: runs.exists() and runs.read_text() == "...")
        command.send_signal(number)
        command.communicate()
    assert (command.returncode, runs.read_text()) == (128 + number, "..")
    eventually(lambda: has_ended(tmp_path))


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("", "Give a script, -m MODULE, or two traces."),
        ("job.py -m job", "Give a script, -m MODULE, or two traces."),
        ("job.py fast", "A script's own arguments follow `--`."),
        ("job.py --rate 1", "A script's own arguments follow `--`."),
        ("missing.py", "Cannot read missing.py"),
        ("-m missing", "There is no module named missing."),
        (".", ". is no script. To compare traces, give two of them."),
        ("job.py -n 1 --devices 1", "That would compare one device with itself."),
        ("job.py -n 0", "The number of ranks must be from 1"),
        ("job.py --devices 0", "The number of devices per rank must be 1 or more"),
        ("job.py --timeout 0", "timeout"),
        ("job.py --json missing/verdict.json", "Cannot write missing/verdict.json."),
    ],
)
def test_a_wrong_call_is_explained_before_anything_runs(tmp_path, monkeypatch, capsys, words, error):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").touch()
    assert main(["diff", *words.split()]) == 2
    printed = capsys.readouterr()
    assert error in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
