"""`--numbers` in whole jobs, and `allranks diff` on their traces."""

import json
import random
import shutil
import sys

import pytest

import allranks
from allranks.report import evidence_of, load_for_diff
from allranks.trace import layout, records
from allranks.trace.changes import Change
from allranks.trace.reading.load import load_run
from allranks.trace.storage.interface import Location
from allranks.trace.writing.latest import latest_files
from allranks.trace.writing.snapshot_writer import SnapshotWriter
from tests.ranks import allranks as command
from tests.ranks import words
from tests.recording.jobs import launched, log_of, recorded
from tests.store.live import LiveFiles
from tests.trace import damage
from tests.trace.bucket import Bucket
from tests.trace.test_damage import without_checksums
from tests.trace.test_storage import report_of

pytestmark = pytest.mark.slow

JOB = """
import os, time
import jax, jax.numpy as jnp, numpy as np
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
def put(array, *spec):
    return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, jax.P(*spec)), array.__getitem__)
@jax.jit
def step(w, x):
    return w - 0.1 * x.T @ jnp.tanh(x @ w) / len(x), jnp.sin(x)
dice, w = np.random.default_rng(0), put(np.eye(4, dtype=np.float32))
for number in range(16):
    x = dice.normal(size=(8, 4)).astype(np.float32)
    pass
    w, y = jax.block_until_ready(step(w, put(x, "data")))
"""
SKETCHES = (b'"sketches"', b'"sketched_function"', b'"rounding"', b'"profile"')


def job_with(line):
    return JOB.replace("pass", line)


def recorded_job(folder, source, *flags):
    with recorded(folder, source, 2, flags=["--numbers", *flags]) as jobs:
        for job in jobs:
            job.wait(100)
    [run] = (folder / "trace").glob("run-*")
    return run


@pytest.fixture(scope="module")
def on_one(tmp_path_factory):
    """The trace of `allranks run`."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "job.py").write_text(JOB)
    result = command("run", "job.py", "-n", 1, "--numbers", "--out", "trace", cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder / "trace"


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    """The trace of `allranks record`."""
    return recorded_job(tmp_path_factory.mktemp("record"), JOB)


def test_two_healthy_jobs_agree_and_the_log_has_no_sketches(on_one, on_two):
    result = command("diff", on_one, on_two.parent, "--json", "-")
    verdict = json.loads(result.stdout)
    assert (result.returncode, verdict["cause"], verdict["notes"]) == (0, "none", [])
    assert verdict["summary"].startswith("the runs agree: 16 launches on 1 device and 2")
    assert not any(tag in log_of(on_two.parents[1]).encode() for tag in SKETCHES)


@pytest.mark.exhaustive
def test_a_job_that_hangs_has_its_verdict_and_the_numbers_up_to_there(on_one, tmp_path):
    source = job_with("time.sleep(600 * (number == 15) * jax.process_index())")  # where rounding is measured
    hung = allranks.load(recorded_job(tmp_path, source, "--timeout", 2, "--abort"))
    assert (hung.cause, hung.culprits, hung.site.line) == ("blocked", [1], 13), str(hung)
    assert "(blocked" in log_of(tmp_path) and not any(tag in log_of(tmp_path).encode() for tag in SKETCHES)
    report = allranks.diff(allranks.load(on_one), hung)
    assert report.summary.startswith("the runs agree: 15 launches"), str(report)
    assert "16 times in the first run, and 15 in the second" in words(report) and "finding of its own" in words(report)


def test_a_process_that_records_itself_and_is_killed(on_one, tmp_path):
    source = job_with("x *= 1 + (number == 6); number == 9 and os.kill(os.getpid(), 9)")
    (tmp_path / "job.py").write_text("import allranks; allranks.record('trace', numbers=True)" + source)
    with launched(tmp_path, [[sys.executable, "job.py"]], devices=2) as [job]:
        assert job.wait(100) == -9
    result = command("diff", on_one, tmp_path / "trace")
    assert result.returncode == 1 and "the runs first differ in launch 7 of step, in its input x" in result.stdout
    assert "exactly 2 times as large" in result.stdout and "job.py:14" in result.stdout


def test_snapshots_in_a_bucket_have_the_numbers(on_one, on_two):
    run, bucket = load_run(on_two), Location(Bucket(), "run")
    layout.write_manifest(bucket, 2)
    for rank in range(2):
        writer = SnapshotWriter(layout.rank_folder(bucket, rank))
        writer.apply(Change(name, 0, data) for name, data in run.files_of(rank).items())
        writer.write()
    first = allranks.load(on_one)
    assert (
        allranks.diff(first, report_of(load_run(bucket))).summary == allranks.diff(first, allranks.load(on_two)).summary
    )


def test_what_ranks_send_to_the_key_value_store_has_no_sketches(on_two):
    journal, live = load_run(on_two).files_of(0)[records.STATUS], LiveFiles()
    with open(live.fds[records.STATUS], "ab", closefd=False) as file:
        file.write(journal)
    sent = latest_files(live.fds)[records.STATUS]
    assert b'"begin"' in sent
    assert [(tag in journal, tag in sent) for tag in SKETCHES] == [(True, False)] * len(SKETCHES)


def test_a_missing_rank_is_said(on_one, on_two, tmp_path):
    copy = shutil.copytree(on_two, tmp_path / "copy")
    shutil.rmtree(next(copy.glob("rank-*0")))
    report = allranks.diff(allranks.load(on_one), allranks.load(copy))
    assert report.summary == "no finding, but the traces lack a part of the numbers"
    assert "rank 0" in words(report)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_damage_never_makes_two_healthy_runs_differ(on_one, on_two, tmp_path, has_checksums):
    first, compared = allranks.load(on_one), 0
    for seed in range(30):
        copy, ways = shutil.copytree(on_two, tmp_path / str(seed)), damage.WAYS
        if not has_checksums:  # then a changed digit passes for a fact
            copy, ways = without_checksums(copy), (damage.remove, damage.cut, damage.zero, damage.drop_lines)
        what = damage.damage(random.Random(seed), copy, ways)
        try:
            report = allranks.diff(first, load_for_diff(str(copy)))
        except allranks.AllranksError:
            continue
        assert report.cause == "none", f"seed {seed}: {what}\n{report}"
        compared += bool(evidence_of(report)[1].evidence.comparison.calls)
    assert compared > 15
