"""Healthy programs after real codes, model-written without sight of the rules, stay silent under `run` and `record`."""

import json
import sys

import pytest

import allranks
from tests.healthy.launching import PROGRAMS, Program, answers, unexpected
from tests.ranks import ALLRANKS

pytestmark = pytest.mark.slow

SAMPLE = ("jax_background_shard_writer",)


def sampled():
    for path in PROGRAMS:
        yield pytest.param(path, id=path.stem, marks=[] if path.stem in SAMPLE else pytest.mark.exhaustive)


@pytest.mark.parametrize("path", list(sampled()))
def test_a_healthy_program_gives_its_answer_and_no_alarm(path, tmp_path):
    program = Program(path, tmp_path)
    statuses, output = program.launch("plain", program.on_each_rank(sys.executable, "job.py"))
    expected = answers(output)
    assert (statuses, len(expected)) == ({0}, program.size), f"the program fails by itself:\n{output}"

    statuses, recorded = program.launch("record", program.on_each_rank(ALLRANKS, "record", "--out", "t", "job.py"))
    report = allranks.load(tmp_path / "record" / "t")
    found = {"record": (statuses, answers(recorded), report.cause, unexpected(report.notes))}

    command = [ALLRANKS, "run", "job.py", "-n", str(program.size), "--json", "verdict.json"]
    statuses, supervised = program.launch("run", [[*program.with_variables("unused:1", 0), *command]])
    verdict = json.loads((tmp_path / "run" / "verdict.json").read_text())
    found["run"] = (statuses, answers(supervised), verdict["cause"], unexpected(verdict["notes"]))

    assert found == dict.fromkeys(found, ({0}, expected, "none", [])), f"{recorded}\n{report}\n\n{supervised}"
