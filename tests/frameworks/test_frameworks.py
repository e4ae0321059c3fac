"""Real frameworks, healthy and with planted faults, under `run` and `record`.

Each program is healthy as it stands, so undoing a fault is what the verdict's advice must come to.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.ranks import free_address
from tests.recording import jobs

PROGRAMS = Path(__file__).with_name("programs")
ROOT = Path(__file__).parents[2]
SETTINGS = {"KERAS_BACKEND": "jax", "DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1", "UCX_TLS": "self,sm"}

pytestmark = pytest.mark.timeout(900)


class Program(NamedTuple):
    file: str
    timeout: int  # longer than its ranks may be apart while they import and compile
    bin: Path = Path(sys.executable).parent
    result: str = r"result (\S+)"


class Fault(NamedTuple):
    """A change to a program, the right cause, the user's line that is the site, and patterns in the verdict."""

    program: Program
    right: str
    wrong: str
    cause: str
    site: str
    says: tuple = ()


KERAS = Program("keras_fit.py", 6)
NNX = Program("nnx_loop.py", 10)
VEROS = Program("veros_channel.py", 5)
H5PY = Program("h5py_snapshots.py", 3, ROOT / ".venv-h5py/bin")
MAXTEXT = Program("maxtext_tiny.py", 60, ROOT / ".venv-maxtext/bin", r"completed step: 3, .* loss: ([\d.]+)")


def only_if(condition, line, indent):
    """The right and the wrong text of a fault in which a line runs only under a condition."""
    return line, f"if {condition}:\n{' ' * (indent + 4)}{line}"


FAULTS = {
    "keras_checkpoint_on_one_rank": Fault(
        KERAS,
        "callbacks=callbacks",
        "callbacks=callbacks if rank == 0 else []",
        "absent",
        "model.fit",
        ("ModelCheckpoint",),
    ),
    "keras_one_batch_more": Fault(KERAS, "Batches(5)", "Batches(6 - rank)", "absent", "model.fit", ("train_step",)),
    "keras_seed_of_each_host": Fault(KERAS, "seed(3)", "seed(rank)", "values", "keras.Sequential(", ("same seed",)),
    "nnx_save_on_one_rank": Fault(
        NNX, *only_if("rank == 0", "manager.save(", 8), "absent", "manager.save", (r"if rank == 0",)
    ),
    "nnx_uneven_last_batch": Fault(NNX, "(96, 6)", "(95, 6)", "program", "train_step(", (r"f32\[6,6\]",)),
    "nnx_seed_of_each_host": Fault(NNX, "Rngs(0)", "Rngs(rank)", "values", "train_step(", (r"model\.\w+\.kernel",)),
    "veros_maximum_on_one_rank": Fault(
        VEROS, *only_if("rank == 0", 'print("fastest"', 8), "absent", "global_max(", (r"if rank == 0",)
    ),
    "veros_halo_skipped_once": Fault(
        VEROS,
        *only_if("rank == 0 or fields.time != 2 * state.settings.dt_tracer", "damped = exchange_overlap(", 8),
        "absent",
        "exchange_overlap(",
    ),
    "veros_one_step_more": Fault(
        VEROS, "range(3)", "range(3 + rank)", "absent", "model.step(", (r"range\(3 \+ rank\)",)
    ),
    "h5py_dataset_on_one_rank": Fault(
        H5PY, *only_if("rank == 0", 'file.create_dataset("grid"', 4), "error", "h5py.File(", ("same groups, datasets",)
    ),
    "h5py_write_skipped": Fault(
        H5PY, *only_if("step + rank != 2", "snapshot[own] = ", 12), "absent", "snapshot[own] = "
    ),
    "h5py_flush_on_one_rank": Fault(H5PY, *only_if("rank == 0", "file.flush()", 8), "absent", "file.flush()"),
}
IN_CI = [("keras_checkpoint_on_one_rank", "record")]


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    for name, value in SETTINGS.items():
        monkeypatch.setenv(name, value)


def command(program, way):
    allranks = program.bin / "allranks"
    mpiexec = [program.bin / "mpiexec", "-iface", "lo", "-n", 2]
    options = ["--out", "trace", "--timeout", program.timeout]
    words = {
        "plain": [*mpiexec, program.bin / "python", program.file],
        "run": [allranks, "run", *options, program.file],
        "record": [*mpiexec, allranks, "record", *options, "--abort", program.bin / "python", program.file],
    }
    path = f"PATH={program.bin}:{os.environ['PATH']}"
    return ["env", path, f"COORDINATOR={free_address()}", *map(str, words[way])]


def log_of(program, source, way, folder):
    """Run a program to its end in a new folder, and return all its output."""
    folder.mkdir()
    shutil.copy(PROGRAMS / "job.py", folder)
    (folder / program.file).write_text(source)
    with jobs.launched(folder, [command(program, way)]) as (job,):
        job.wait(600)
    return jobs.log_of(folder)


def verdict_in(folder):
    words = [Path(sys.executable).with_name("allranks"), "report", folder / "trace", "--json", "-"]
    return json.loads(subprocess.run(words, capture_output=True, text=True).stdout)


@pytest.mark.frameworks
@pytest.mark.parametrize("program", [KERAS, NNX, VEROS, H5PY, MAXTEXT], ids=lambda program: program.file)
def test_a_healthy_program_gives_its_own_result_and_no_finding(program, tmp_path):
    source = (PROGRAMS / program.file).read_text()
    expected = set(re.findall(program.result, log_of(program, source, "plain", tmp_path / "plain")))
    assert expected

    for way in ("run", "record"):
        log = log_of(program, source, way, tmp_path / way)
        assert set(re.findall(program.result, log)) == expected, log
        verdict = verdict_in(tmp_path / way)
        assert verdict["cause"] == "none", log
        assert "allranks: " not in log


def planted(name, way):
    mark = pytest.mark.slow if (name, way) in IN_CI else pytest.mark.frameworks
    return pytest.param(FAULTS[name], way, id=f"{name}-{way}", marks=mark)


@pytest.mark.parametrize(("fault", "way"), [planted(name, way) for name in FAULTS for way in ("run", "record")])
def test_a_planted_fault_is_named_at_the_users_line(fault, way, tmp_path):
    healthy = (PROGRAMS / fault.program.file).read_text()
    assert healthy.count(fault.right) == 1
    source = healthy.replace(fault.right, fault.wrong)

    log = log_of(fault.program, source, way, tmp_path / way)
    verdict = verdict_in(tmp_path / way)

    assert verdict["cause"] == fault.cause, log
    assert Path(verdict["site"]["file"]).name == fault.program.file, log
    assert fault.site in source.splitlines()[verdict["site"]["line"] - 1], log
    for pattern in fault.says:
        assert re.search(pattern, verdict["findings"][0]["text"]), log
    was_killed_at_once = "Abort(" in log  # mpiexec then leaves the agents no time for a verdict
    assert f"({fault.cause}" in log or was_killed_at_once, log


@pytest.mark.frameworks
@pytest.mark.parametrize("way", ["run", "record"])
def test_a_seed_that_maxtext_bakes_into_its_initialiser_gets_a_note(way, tmp_path):
    source = (PROGRAMS / MAXTEXT.file).read_text().replace("seed = 0", "seed = rank")
    log_of(MAXTEXT, source, way, tmp_path / way)
    notes = "\n".join(verdict_in(tmp_path / way)["notes"])
    assert re.search(r"maxtext_tiny\.py:\d+: a constant is i32\[\] 0 on rank 0, i32\[\] 1 on rank 1", notes), notes
