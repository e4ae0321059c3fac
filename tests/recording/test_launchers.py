"""What the variables of launchers and platforms tell a recorded process."""

import os
import sys
import time

import pytest

import allranks
from allranks.rank.record.launcher import find_launcher, launch_id, launcher_of
from allranks.trace.entries.startup import JAX_INIT, MPI_INIT, Join, Launcher
from tests.ranks import eventually, free_address
from tests.recording.jobs import launched, log_of, record, report_so_far

TPU = "TPU_WORKER_ID=1 TPU_WORKER_HOSTNAMES=a,b"
SRUN = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8"


@pytest.fixture
def set_variables(monkeypatch):
    def set_all(text):
        monkeypatch.setattr(os, "environ", dict(word.split("=") for word in text.split()))

    return set_all


@pytest.mark.parametrize(
    ("variables", "rank", "size", "is_exact"),
    [
        (TPU, 1, 2, False),
        (f"{TPU} MEGASCALE_SLICE_ID=2 MEGASCALE_NUM_SLICES=3 JOB_COMPLETION_INDEX=1", 5, 6, False),
        (f"{TPU} TPU_PROCESS_ADDRESSES=a:1,a:2,b:1,b:2", 1, 4, False),
        ("JOB_COMPLETION_INDEX=3", 3, 0, False),
        ("JOB_COMPLETION_INDEX=1 JOB_INDEX=1 PROCESSES_IN_JOB=2 JAX_PROCESS_COUNT=4", 3, 4, False),
        ("JOB_COMPLETION_INDEX=1 NODE_RANK=1 NNODES=2", 1, 2, False),
        (f"{TPU} RANK=3 WORLD_SIZE=4", 3, 4, False),
        (f"{TPU} PMI_RANK=3 PMI_SIZE=4", 3, 4, True),
        (f"{SRUN} SUBMITIT_LOCAL_GLOBALID=1 SUBMITIT_LOCAL_NTASKS=2", 1, 2, True),
    ],
)
def test_the_innermost_launcher_gives_the_rank(set_variables, variables, rank, size, is_exact):
    set_variables(variables)
    launcher = find_launcher()
    assert (launcher.rank, launcher.size, launcher.is_exact) == (rank, size, is_exact)


def test_a_file_may_list_the_hosts_of_a_slice(set_variables, tmp_path):
    (tmp_path / "hosts").write_text("a:1,b:1,c:1\n")
    set_variables(f"TPU_WORKER_ID=1 TPU_PROCESS_ADDRESSES_PATH={tmp_path / 'hosts'}")
    assert find_launcher().size == 3


@pytest.mark.parametrize(
    "variables",
    ["", "RANK=8", "TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=localhost", "JOB_COMPLETION_INDEX=x", "RANK=2 WORLD_SIZE=2"],
)
def test_variables_that_show_no_peers_give_no_launcher(set_variables, variables):
    set_variables(variables)
    assert find_launcher() is None


def test_a_worker_of_ray_is_not_the_rank_that_started_ray(set_variables, monkeypatch):
    set_variables(SRUN)
    assert find_launcher()
    monkeypatch.setattr(sys, "argv", ["/lib/ray/_private/workers/default_worker.py"])
    assert find_launcher() is None


def test_all_slices_of_a_job_share_an_id_that_another_job_lacks(set_variables):
    ids = []
    for hosts, coordinator in [("a,b", "a"), ("c,d", "a"), ("e,f", "e")]:
        set_variables(f"TPU_WORKER_ID=1 TPU_WORKER_HOSTNAMES={hosts} MEGASCALE_COORDINATOR_ADDRESS={coordinator}")
        ids.append(launch_id())
    assert ids[0] == ids[1] != ids[2]


def test_a_count_of_pods_does_not_contradict_a_job_of_several_processes_in_each():
    pods = Launcher("Kubernetes", 1, 2, is_exact=False)
    assert launcher_of(Join(0, JAX_INIT, size=8), pods) is None
    assert launcher_of(Join(0, MPI_INIT, size=1), pods) is None
    assert launcher_of(Join(0, JAX_INIT, size=3), pods) == pods


def test_a_count_of_gpus_does_not_contradict_a_job_of_fewer_processes():
    assert launcher_of(Join(0, JAX_INIT, size=2), Launcher("a script", 1, 16, is_exact=False)) is None


POD_JOB = """\
import sys, time
address, size, rank, late = sys.argv[1], *map(int, sys.argv[2:])
time.sleep(late)
import jax
from jax.experimental.multihost_utils import sync_global_devices
jax.distributed.initialize(address, size, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
sync_global_devices("end")
"""


def in_pods(folder, variables, delays, timeout):
    """Start one process for each of `variables`, with nothing but those to tell it of the others."""
    (folder / "job.py").write_text(POD_JOB)
    address, commands = free_address(), []
    for rank, (own, late) in enumerate(zip(variables, delays)):
        arguments = map(str, [address, len(variables), rank, late])
        commands.append(["env", *own.split(), *record("--timeout", timeout), *arguments])
    return launched(folder, commands)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "variables",
    [
        "JOB_COMPLETION_INDEX={0}",
        "TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=host-{0} MEGASCALE_SLICE_ID={0} MEGASCALE_NUM_SLICES=2 "
        "MEGASCALE_COORDINATOR_ADDRESS=host-0",
    ],
    ids=["indexed_job", "two_slices"],
)
def test_a_pod_that_is_stuck_before_it_joins_is_named_at_its_line(tmp_path, variables):
    with in_pods(tmp_path, [variables.format(pod) for pod in range(2)], [0, 600], timeout=3):
        eventually(lambda: "For the timeline" in log_of(tmp_path))
        report = allranks.load(tmp_path / "trace")
    assert (report.cause, report.culprits, report.site.line) == ("blocked", [1], 3), str(report)


@pytest.mark.exhaustive
def test_two_processes_in_each_pod_are_no_finding_even_while_they_start(tmp_path):
    variables = [f"JOB_COMPLETION_INDEX={rank // 2} JAX_PROCESS_COUNT=2" for rank in range(4)]
    with in_pods(tmp_path, variables, [0, 5, 0, 8], timeout=60) as processes:
        while any(process.poll() is None for process in processes):
            if report := report_so_far(tmp_path):
                assert report.cause == "none", str(report)
            time.sleep(0.3)
        assert [process.returncode for process in processes] == [0] * 4
    assert "allranks" not in log_of(tmp_path)
    assert allranks.load(tmp_path / "trace").summary.startswith("no divergence: 4 ranks")
    assert len(os.listdir(tmp_path / "trace")) == 1
