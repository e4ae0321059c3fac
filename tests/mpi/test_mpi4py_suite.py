"""mpi4py's own tests, from its source distribution, end under `record` as they do without it."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.mpi.test_intel import UV
from tests.ranks import ALLRANKS, allranks
from tests.recording.jobs import mpiexec

pytestmark = pytest.mark.exhaustive

# The suite opens sockets at the host's name, so it gets a name and a network that lead only to loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c"]
ISOLATED += ['ip link set lo up && hostname localhost && exec "$@"', "sh"]
# Patterns for the files of each job. Those that no other job takes go to the last.
JOBS = {
    "blocking collectives": "test_cco_(buf|vec|obj)",
    "other collectives": "test_cco_(nb|ngh|pr)",
    "messages": "test_p2p_|test_msg",
    "windows and files": "test_(rma|win|io|file)",
    "processes": "test_(spawn|dynproc|util_pool)",
    "the rest": None,
}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mpi4py")
    release = f"mpi4py=={importlib.metadata.version('mpi4py')}"
    pip = [UV, "tool", "run", "--python", sys.executable, "pip"]  # uv itself keeps no source distributions
    subprocess.run([*pip, "download", "--no-deps", "--no-binary", "mpi4py", "--dest", folder, release], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("*/test/main.py"))


def selection(job):
    if JOBS[job]:
        return ["-i", JOBS[job]]
    return ["-e", "|".join(filter(None, JOBS.values()))]


def outcomes(command, folder):
    """The exit status, and each rank's count of tests with its last word, such as `OK (skipped=3)`."""
    folder.mkdir()
    launch = [*ISOLATED, *mpiexec(2), "-errfile-pattern", "errors-%r", *command]
    env = os.environ | {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_NET_DEVICES": "lo"}
    status = subprocess.run(launch, cwd=folder, env=env, stdin=subprocess.DEVNULL, timeout=140).returncode
    logs = [Path(folder, f"errors-{rank}").read_text() for rank in range(2)]
    print(logs[0][-3000:])
    return status, [re.findall(r"^Ran (\d+) tests in .*\s+(.*)", log, re.MULTILINE) for log in logs]


@pytest.mark.parametrize("job", JOBS)
def test_the_suite_passes_and_gets_no_finding(suite, tmp_path, job):
    arguments = [suite, "--quiet", "--no-builddir", *selection(job)]
    arguments += ["-x", "testGetFortranInfo"]  # PyPI's MPICH has no Fortran, and fails it without allranks
    status, plain = outcomes([sys.executable, *arguments], tmp_path / "plain")
    assert (status, all(plain)) == (0, True)
    assert outcomes([ALLRANKS, "record", "--out", "trace", *arguments], tmp_path / "recorded") == (status, plain)
    report = allranks("report", tmp_path / "recorded/trace")
    assert report.returncode == 0, report.stdout
