"""A program under `record` or `run` prints, writes and exits as it does under `python`."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.ranks import ALLRANKS, eventually
from tests.recording.corpus import CORPUS
from tests.recording.jobs import has_ended, launched, log_of, mpiexec, record

pytestmark = pytest.mark.slow


def observe(folder, program, command):
    for name, text in program.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    shell = ["bash", "-c", f'ulimit -c 0; {program.before}; exec "$@"', "bash"]
    result = subprocess.run(
        [*shell, *command],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
        start_new_session=True,
    )
    eventually(lambda: has_ended(folder))
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    shutil.rmtree(folder)
    stderr = re.sub("0x[0-9a-f]+", "ADDRESS", result.stderr)
    return {"status": result.returncode, "stdout": result.stdout, "stderr": stderr, "files": files}


@pytest.mark.parametrize("name", CORPUS)
def test_a_recorded_program_behaves_as_a_plain_one(tmp_path, name):
    program = CORPUS[name]
    plain = observe(tmp_path / "work", program, [sys.executable, *program.words])
    under_record = observe(
        tmp_path / "work", program, [ALLRANKS, "record", "--out", tmp_path / "trace", *program.words]
    )
    assert under_record == plain
    assert list(tmp_path.glob("trace/run-*/rank-0"))


RANK_WITH_PEERS = r"""
import glob, re, signal, sys, threading
from mpi4py import MPI
def main(steps=2):
    for step in range(steps):
        MPI.COMM_WORLD.Barrier()
main()
masks = [re.search(r"SigBlk:\s*(\w+)", open(task).read())[1] for task in glob.glob("/proc/self/task/*/status")]
takers = sum(not int(mask, 16) >> (signal.SIGUSR2 - 1) & 1 for mask in masks)
rank = MPI.COMM_WORLD.rank
MPI.Finalize()
if rank == 0:
    print(threading.active_count(), takers, signal.pthread_sigmask(signal.SIG_BLOCK, []), "numpy" in sys.modules)
"""


def test_a_rank_with_peers_shows_no_further_thread_loses_no_signal_and_gets_no_numpy(tmp_path):
    (tmp_path / "job.py").write_text(RANK_WITH_PEERS)
    for command in ([sys.executable, "job.py"], record()):
        with launched(tmp_path, [mpiexec(2) + command]) as [job]:
            assert job.wait(100) == 0
    plain, under_record = log_of(tmp_path).splitlines()
    assert under_record == plain


# What sets a supervised rank apart, as the manual lists it.
OTHER_UNDER_RUN = {
    "standard_input": "the keyboard belongs to the prompt",
    "closed_standard_input": "the keyboard belongs to the prompt",
    "closed_standard_error": "a rank's output always leads to the command",
    "threads_and_handlers": "Interrupt and faulthandler are allranks' own",
    "environment": "NCCL is kept on loopback",
    "memory_limit": "the command shares the limit, and needs more",
}


# Both commands start and end a script by the same code, so a sample is enough for the second.
SAMPLE_UNDER_RUN = {
    "main_as_module",
    "wait_for_all_children",
    "closerange",
    "exec",
    "order_at_exit",
    "unclosed_file_after_exception",
}


def programs_under_run():
    for name in CORPUS:
        if name in SAMPLE_UNDER_RUN:
            yield name
        elif name not in OTHER_UNDER_RUN:
            yield pytest.param(name, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize("name", list(programs_under_run()))
def test_a_program_under_run_prints_writes_and_ends_as_a_plain_one(tmp_path, name):
    program = CORPUS[name]
    plain = observe(tmp_path / "work", program, [sys.executable, *program.words])
    length = 2 if program.words[0] == "-m" else 1
    command = [ALLRANKS, "run", "-n", "1", *program.words[:length], "--", *program.words[length:]]
    supervised = observe(tmp_path / "work", program, command)
    printed = re.findall(r"^\[rank 0\] ?(.*)$", supervised["stdout"], re.MULTILINE)
    assert printed == plain["stdout"].splitlines(), supervised
    assert supervised["files"] == plain["files"]
    has_failed = plain["status"] != 0 and name != "exec"  # another program's status is not the script's
    assert supervised["status"] == int(has_failed), supervised
