"""The shim fits the MPI that mpi4py uses, whichever compilers are around and whatever its headers claim."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import allranks
from tests.ranks import ALLRANKS

pytestmark = pytest.mark.slow

PREFIX = Path(sys.prefix)
JOB = """\
import numpy as np
from mpi4py import MPI
for _ in range(3):
    MPI.COMM_WORLD.Allreduce(np.ones(4), np.zeros(4))
loaded = {line.split()[-1] for line in open("/proc/self/maps") if "/libmpi." in line}
print(MPI.Get_library_version().split()[0], sorted(loaded))
"""
LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"}
HAS_OPEN_MPI = pytest.mark.skipif(not shutil.which("mpicc.openmpi"), reason="Open MPI is not installed")


def record(folder, **variables):
    """The report on one rank, whose output must be that of plain Python."""
    (folder / "job.py").write_text(JOB)
    env = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")} | LOOPBACK | variables
    plain, recorded = (
        subprocess.run([*command, "job.py"], cwd=folder, env=env, stdout=subprocess.PIPE, text=True, check=True)
        for command in ([sys.executable], [ALLRANKS, "record", "--out", "trace"])
    )
    assert recorded.stdout == plain.stdout
    assert recorded.stdout.startswith("MPICH")
    return allranks.load(folder / "trace")


@HAS_OPEN_MPI
def test_the_compiler_of_another_mpi_is_passed_over(tmp_path):
    report = record(tmp_path, MPICC="mpicc.openmpi -O1")
    assert ("3 collectives" in report.summary, list(report.notes)) == (True, [])


@HAS_OPEN_MPI
def test_a_compiler_with_the_right_headers_brings_no_library_of_its_own(tmp_path):
    report = record(tmp_path, MPICC=f"mpicc.openmpi -I{PREFIX}/include", CC="false", MPICH_CC="false")
    assert "3 collectives" in report.summary


def test_large_count_calls_are_seen_under_headers_that_claim_mpi_3_as_those_of_intel_do(tmp_path):
    (tmp_path / "old headers").mkdir()
    (tmp_path / "old headers/mpi.h").write_text(
        f'#include "{PREFIX}/include/mpi.h"\n#undef MPI_VERSION\n#define MPI_VERSION 3\n'
    )
    # No other compiler works, so MPICC's arguments must be honoured.
    report = record(tmp_path, MPICC=f"cc '-I{tmp_path}/old headers' -I{PREFIX}/include", CC="false", MPICH_CC="false")
    assert "3 collectives" in report.summary


def test_without_fitting_headers_the_job_runs_untraced_and_the_note_says_why(tmp_path):
    report = record(tmp_path, CC="false", MPICH_CC="false")
    assert report.summary.startswith("no finding, but evidence is missing")
    [note] = report.notes
    assert "NOT traced" in note
    assert f"needs the headers of {PREFIX}/lib/libmpi.so" in note
    assert "set MPICC to its mpicc" in note


def test_a_rank_without_the_shim_is_not_taken_to_skip_the_calls(tmp_path):
    (tmp_path / "job.py").write_text(JOB + "MPI.COMM_WORLD.Dup().allgather(1)\n")
    rank = [ALLRANKS, "record", "--out", "trace", "job.py"]
    without = ["env", f"XDG_CACHE_HOME={tmp_path}/cache", "CC=false", "MPICH_CC=false"]
    launch = [PREFIX / "bin/mpiexec", "-iface", "lo", "-n", "1", *rank, ":", "-n", "1", *without, *rank]
    subprocess.run(launch, cwd=tmp_path, env=os.environ | LOOPBACK, stdin=subprocess.DEVNULL, check=True, timeout=100)
    report = allranks.load(tmp_path / "trace")
    assert report.summary.startswith("no finding, but evidence is missing: 2 ranks"), str(report)


def test_a_shim_that_cannot_be_loaded_leaves_the_job_untraced(tmp_path):
    record(tmp_path)
    [shim] = tmp_path.glob("cache/allranks/mpi_shim-*.so")
    shim.write_bytes(b"")
    (tmp_path / "again").mkdir()
    [note] = record(tmp_path / "again", XDG_CACHE_HOME=str(tmp_path / "cache")).notes
    assert "NOT traced" in note
    assert f"Delete {shim} to have it built again" in note
