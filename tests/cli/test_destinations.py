"""The files that the command writes."""

import os
import stat
from pathlib import Path

import pytest

import allranks
from allranks.frontends.cli.destinations import Destinations

TRACE = Path(__file__).parents[1] / "trace" / "format-1" / "mpi"


@pytest.mark.parametrize("existed", [False, True])
def test_exports_are_as_private_as_traces(tmp_path, existed):
    files = {flag: tmp_path / flag for flag in ("json", "html", "perfetto")}
    for file in files.values() if existed else ():
        file.write_text("stale " * 500_000)
        file.chmod(0o666)
    Destinations(**{flag: str(file) for flag, file in files.items()}).write_files(allranks.load(TRACE))
    assert [stat.S_IMODE(file.stat().st_mode) for file in files.values()] == [0o600] * 3
    assert not any("stale stale" in file.read_text() for file in files.values())


def test_a_pipe_keeps_its_mode(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    pipe.chmod(0o666)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        Destinations(json=str(pipe)).write_files(allranks.load(TRACE))
        assert '"cause"' in reader.read()
    assert stat.S_IMODE(pipe.stat().st_mode) == 0o666
