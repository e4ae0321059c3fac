"""Saving and reading, on a real S3 server."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import allranks
from allranks.frontends.cli.destinations import check_folder
from allranks.frontends.magics import commands
from allranks.report import load_all
from allranks.trace.reading.load import load_run
from allranks.trace.storage import locate
from allranks.trace.writing.save import save
from tests.store.s3 import BUCKET, SECRET
from tests.trace import test_storage
from tests.trace.test_storage import STORED

TRACES = f"{BUCKET}/traces"


def test_the_server_serves_as_a_storage(s3):
    test_storage.test_files_are_put_read_in_part_listed_and_deleted(locate(TRACES))


def test_what_another_process_writes_shows_at_once(s3):
    ours, theirs = locate(TRACES), locate(TRACES)
    (ours / "first").put()
    assert list(ours.list().files) == ["first"]
    (theirs / "second").put(b"2")
    assert (ours / "second").info().size == 1
    assert list(ours.list().files) == ["first", "second"]


@pytest.mark.slow
def test_one_of_many_creates_a_file_though_the_server_ignores_conditions(s3):
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda number: (locate(TRACES) / "turn").create(b"%d" % number), range(4)))
    assert sum(won) == 1
    assert (locate(TRACES) / "turn").read() == b"%d" % won.index(True)


def test_a_saved_trace_gives_the_same_verdict_by_any_spelling_of_its_url(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = str(allranks.load(STORED / "jax"))
    assert str(save(load_run(STORED / "jax"), Path(TRACES))) == TRACES
    copy = s3.folder / "bucket" / "traces"
    for address in (TRACES, f"{TRACES}/", f"{TRACES}/trace.json", Path(TRACES), copy, copy.as_uri()):
        assert str(allranks.load(address)) == expected
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_logs_are_read_by_url_and_by_wildcard(s3, tmp_path):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3, in <module>', "ValueError: no data\n"]
    logs = locate(f"{BUCKET}/logs")
    (logs / "rank0.log").put(b"step 1\n")
    (logs / "rank1.log.gz").put(gzip.compress("\n".join(lines).encode()))
    for addresses in ([f"{logs}/rank*"], [f"{logs}/rank0.log", f"{logs}/rank1.log.gz"]):
        report = load_all(addresses)
        assert (report.cause, report.culprits) == ("error", [1])
    with pytest.raises(allranks.AllranksError, match=rf"^{logs}/rank0\.log is no trace"):
        allranks.load(f"{logs}/rank0.log")
    with pytest.raises(allranks.AllranksError, match="No file matches"):
        allranks.load(f"{logs}/*.out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("url", "variables", "reason"),
    [
        ("s3://misspelt/traces", {}, "there is no such bucket. Check its name"),
        (TRACES, {"AWS_SECRET_ACCESS_KEY": f"another-{SECRET}"}, "(not accept the credentials|access is forbidden)"),
        (TRACES, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials were found"),
    ],
)
def test_a_store_that_refuses_is_explained(s3, monkeypatch, url, variables, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for action in (allranks.load, check_folder, lambda url: save(load_run(STORED / "jax"), url)):
        with pytest.raises(allranks.AllranksError, match=f"^Cannot .* {url}: .*{reason}") as raised:
            action(url)
        assert SECRET not in str(raised.value)
    assert os.listdir(s3.folder) == ["bucket"]


@pytest.mark.slow
def test_a_url_without_a_trace_is_explained(s3):
    with pytest.raises(allranks.AllranksError, match=f"{TRACES} does not exist"):
        allranks.load(TRACES)
    with pytest.raises(allranks.AllranksError, match=f"{BUCKET} holds no trace"):
        allranks.load(BUCKET)


@pytest.mark.cluster(3, "mpi")
def test_a_notebook_saves_to_a_url_and_shows_it(ranks, s3, capsys, monkeypatch):
    report = ranks.run("from mpi4py import MPI\nif MPI.COMM_WORLD.rank != 1: MPI.COMM_WORLD.Barrier()")
    shell = SimpleNamespace(var_expand=str)
    notebook = SimpleNamespace(session_with_cells=lambda: ranks.session, shell=shell, comparison=None)
    commands.run_line(notebook, f"save {TRACES}")
    assert f"trace saved in {TRACES}\n" in capsys.readouterr().out
    assert allranks.load(TRACES).summary == report.summary

    shown = []
    monkeypatch.setattr("allranks.views.dashboard.dashboard_of_run", lambda run, patience: run)
    monkeypatch.setattr(commands, "display", shown.append)
    commands.run_line(notebook, f"show {TRACES}")
    assert [run.cell_numbers()[-1] for run in shown] == [ranks.session.number]
