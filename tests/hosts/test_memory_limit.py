"""A recorded job is killed as a whole at its limit, agents included, as Kubernetes does to a container.

The job gets a mount namespace with the files of a control group, and the test does the kernel's part. So the machine's
own groups stay as they are.
"""

import contextlib
import re

import psutil
import pytest

import allranks
from allranks.agent.memory.process import own_bytes
from tests.ranks import MPI_SETUP, eventually
from tests.recording.jobs import launched, log_of, mpiexec, processes, record

pytestmark = pytest.mark.hosts

LIMIT = 1_500_000_000
LEAK = """
kept = []
for step in range(400):
    batch = np.full(1_000_000, step, float)
    if rank == 1:
        kept.append(batch)
    comm.Barrier()
    time.sleep(0.05)
"""


def test_the_log_has_the_leak_and_the_limit_before_the_kill_and_the_trace_has_the_last_figures(tmp_path):
    group = tmp_path / "group"
    group.mkdir()
    (group / "memory.max").write_text(f"{LIMIT}\n")
    (tmp_path / "job.py").write_text(MPI_SETUP + LEAK)

    def is_full():
        used = sum(own_bytes(process.pid) or 0 for process in processes(tmp_path, ""))
        (group / "next").write_text(f"anon {used}\nshmem 0\n")
        (group / "next").replace(group / "memory.stat")
        return used >= LIMIT

    is_full()
    in_group = ["unshare", "--mount", "sh", "-c", 'mount --bind group /sys/fs/cgroup && exec "$@"', "sh"]
    with launched(tmp_path, [[*in_group, *mpiexec(2), *record()]]):
        eventually(is_full, seconds=30)
        members = processes(tmp_path, "")
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)

    log, report = log_of(tmp_path), str(allranks.load(tmp_path / "trace"))
    assert log.count("The memory of rank 1 grows steadily") == log.count("If the job ends without a word") == 1, log
    assert allranks.load(tmp_path / "log").summary == "no finding, but memory grew steadily"
    assert "the control group of ranks 0-1 reaches its limit of 1.5 GB in" in log
    assert re.search(r"Last use of memory: 1\.\d GB on rank 1; .* killed for lack of memory", report), report
    assert "It grows at job.py:10  batch = np.full" in report
