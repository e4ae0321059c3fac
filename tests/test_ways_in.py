"""A program gets the same verdict as a cell, under `run` and under `record`. Only the guard sets them apart."""

import dataclasses
from typing import NamedTuple

import pytest

import allranks
from allranks.cluster.output.screens import Silent
from allranks.cluster.script_jobs import script_job
from allranks.cluster.start.options import Options
from allranks.frontends.cli.commands.run.once import run_once
from allranks.protocol.checks import Checks
from tests.ranks import CASES, eventually
from tests.recording.jobs import has_ended, log_of, recorded

SAMPLE = ["uneven_data_loader", "reduce_op_differs_between_branches"]
SETUP = "import os; os.chdir({folder!r})\nimport jax.numpy as jnp; jnp.ones(3).sum()"
LEAST_TIMEOUT = 5  # fresh ranks also import and compile within it


class Difference(NamedTuple):
    """The parts of a verdict that may be others under `record`, and why the lack of the guard explains that."""

    parts: set
    reason: str


WITHOUT_THE_GUARD: dict[str, Difference] = {}  # by the name of the case


def essentials(report):
    """The cause, the culprits, and the lines of the site and of the condition."""
    found = {"cause": report.cause, "culprits": report.culprits, "site": None, "condition": None}
    if report.site:
        found["site"] = report.site.line
    for finding in report._verdict.findings[:1]:
        if finding.reason and finding.reason.frame:
            found["condition"] = finding.reason.frame.line
    return found


def as_cell(pool, case, folder):
    ranks = pool.get(case.ranks, case.runtime, case.devices, setup=SETUP.format(folder=str(folder)))
    return ranks.run(case.source, timeout=case.timeout, nans=case.nans)


def under_run(case, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "job.py").write_text(case.source)
    checks = Checks(timeout=max(case.timeout, LEAST_TIMEOUT), nans=case.nans)
    job = dataclasses.replace(script_job("job.py", []), checks=checks)
    return run_once(Options(case.ranks, case.runtime, case.devices, for_script=True), job, Silent(), None).report


def under_record(case, folder):
    timeout = 30 if "netket" in case.needs and case.cause == "none" else LEAST_TIMEOUT
    with recorded(folder, case.source, case.ranks, case.runtime, case.devices, ["--timeout", timeout]):
        eventually(lambda: has_ended(folder) or "allranks: " in log_of(folder), 200)
        return allranks.load(folder / "trace")


def marks(case):
    return [*case.cluster_marks, pytest.mark.slow if case.name in SAMPLE else pytest.mark.exhaustive]


@pytest.mark.parametrize("case", [pytest.param(case, id=case.name, marks=marks(case)) for case in CASES])
def test_a_case_gets_one_verdict_by_every_way_in(pool, case, tmp_path, monkeypatch):
    case.skip_unless_installed()
    for way in ("cell", "run", "record"):
        (tmp_path / way).mkdir()

    cell = as_cell(pool, case, tmp_path / "cell")
    case.check(cell)
    run = under_run(case, tmp_path / "run", monkeypatch)
    assert essentials(run) == essentials(cell), f"{cell}\n\nUnder run:\n{run}"
    if case.nans:  # record has no such option
        return

    record = under_record(case, tmp_path / "record")
    differing = {part for part, value in essentials(record).items() if value != essentials(cell)[part]}
    listed = WITHOUT_THE_GUARD.get(case.name, Difference(set(), "")).parts
    assert differing == listed, f"{cell}\n\nUnder record:\n{record}"
