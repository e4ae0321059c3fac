"""`allranks diff SCRIPT` on whole programs: the line that it names, and the healthy ones that it must pass."""

import json
import re
from pathlib import Path

import pytest

from tests.ranks import ALLRANKS, JAX_VERSION, Case, allranks
from tests.recording import jobs

HERE = Path(__file__).parent
SCENES = HERE / "scenes.py"
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

# By scene: what its verdict says.
FAULTS = {
    "layers_in_a_scan": r"in rsqrt.*only the mean over the devices agrees.*Combine the devices' values",
    "explicit_axes": r"constant is 0.1 in the first run, and 0.4 in the second.*exactly 4 times",
    "solver_in_a_while_loop": r"in ppermute",
    "two_axes_in_bfloat16": r"in sub.*is each device's own.*Combine the devices' values",
    "total_of_one_shard": r"shard_map returns this as if it were the same on all devices",
    "pmap_with_copies": r"in psum.*exactly 4 times",
    "pulse_on_its_way": r"grown over many launches.*Only the rows at the edges of the 4 shards differ",
}
FAULTY_IN_CI = ["explicit_axes", "solver_in_a_while_loop", "pulse_on_its_way"]
HEALTHY_IN_CI = ["two_axes_in_bfloat16", "chaos"]
PROGRAMS_IN_CI = ["clipping_by_the_norm_of_a_shard", "healthy_adam_on_a_gradient_of_zero"]


def marked(names, in_ci):
    return [pytest.param(name, marks=slow if name in in_ci else exhaustive) for name in names]


def verdict_on(script, options, folder):
    result = allranks("diff", script, "--json", "-", *options, cwd=folder)
    verdict = json.loads(result.stdout)
    assert result.returncode == (verdict["cause"] != "none"), result.stderr
    return verdict


def verdict_on_scene(folder, *words):
    return verdict_on(SCENES, ["-n", 1, "--devices", 4, "--", *words], folder)


def line_of(verdict, script):
    return script.read_text().splitlines()[verdict["site"]["line"] - 1]


@pytest.mark.parametrize("name", marked(FAULTS, FAULTY_IN_CI))
def test_a_fault_is_named_with_its_line_and_its_pattern(name, tmp_path):
    if name == "pmap_with_copies" and JAX_VERSION < [0, 8]:
        pytest.skip("this pmap has no jaxpr to look into")
    verdict = verdict_on_scene(tmp_path, name, "faulty")
    assert verdict["cause"] == "differs", verdict
    text = verdict["findings"][0]["text"]
    assert line_of(verdict, SCENES).endswith("# WRONG"), text
    assert re.search(FAULTS[name], text, re.DOTALL), text


@pytest.mark.parametrize("name", marked([*FAULTS, "chaos"], HEALTHY_IN_CI))
def test_without_its_fault_the_runs_agree_by_a_measured_allowance(name, tmp_path):
    verdict = verdict_on_scene(tmp_path, name)
    assert verdict["summary"].startswith("the runs agree"), verdict
    assert not verdict["notes"]


@exhaustive
@pytest.mark.parametrize(("dtype", "missed", "found"), [("float32", 5e-6, 2e-5), ("bfloat16", 0.04, 0.07)])
def test_the_smallest_error_that_is_found(dtype, missed, found, tmp_path):
    assert verdict_on_scene(tmp_path, "small_error", dtype, missed)["cause"] == "none"
    assert line_of(verdict_on_scene(tmp_path, "small_error", dtype, found), SCENES).endswith("# WRONG")


def check(case, verdict):
    assert [verdict["cause"]] == case.cause, verdict
    if verdict["cause"] == "differs":
        assert line_of(verdict, case.path).endswith("# HERE"), verdict["findings"][0]["text"]


def options_of(case):
    return ["-n", case.ranks, "--devices", case.devices, "--runtime", case.runtime]


@pytest.mark.parametrize("name", marked(sorted(path.stem for path in HERE.glob("programs/*.py")), PROGRAMS_IN_CI))
def test_a_program_gets_the_verdict_that_its_author_expected(name, tmp_path):
    case = Case(HERE / "programs" / f"{name}.py")
    case.skip_unless_installed()
    (tmp_path / "main.py").write_text(case.source)
    check(case, verdict_on("main.py", options_of(case), tmp_path))


@pytest.mark.frameworks
@pytest.mark.parametrize("path", sorted(HERE.parent.glob("frameworks/diff/*.py")), ids=lambda path: path.stem)
def test_so_does_a_trainer_of_keras_or_flax(path, tmp_path):
    case = Case(path)
    (tmp_path / "main.py").write_text(case.source)
    command = [ALLRANKS, "diff", "main.py", "--json", "verdict.json", *map(str, options_of(case))]
    with jobs.launched(tmp_path, [command]) as (job,):
        job.wait(280)
    check(case, json.loads((tmp_path / "verdict.json").read_text()))
