"""Real submitit, with `allranks record` in the place of its Python."""

import shlex
import sys

import pytest

import allranks
from tests.ranks import ALLRANKS, eventually, free_address
from tests.recording.jobs import launched, log_of

JOB = """\
import sys, time
import submitit

def train(address, fault):
    task = submitit.JobEnvironment()
    rank = task.global_rank
    if fault == "late" and rank == 1:
        time.sleep(600)  # late
    import jax, numpy as np
    options = dict(coordinator_bind_address=address, cluster_detection_method="deactivate")
    jax.distributed.initialize(address, task.num_tasks, rank, **options)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x"))
    weights = jax.make_array_from_process_local_data(rows, np.ones(4) + rank)
    for step in range(4):
        float(weights.sum())
        if fault == "stall" and (rank, step) == (1, 2):
            time.sleep(600)  # stall
    if fault == "lone_metric" and rank == 0:
        print(float(weights.max()))  # lone_metric

executor = submitit.LocalExecutor("jobs", python=sys.argv[1])
executor.update_parameters(tasks_per_node=2, timeout_min=2)
job = executor.submit(train, *sys.argv[2:])
job.wait()
print(job.state)
"""


def submitted(folder, fault):
    (folder / "job.py").write_text(JOB)
    python = shlex.join([str(ALLRANKS), "record", "--out", "trace", "--timeout", "2"])
    return launched(folder, [[sys.executable, "job.py", python, free_address(), fault]])


def errors_of_tasks(folder):
    return "".join(log.read_text() for log in folder.glob("jobs/*_log.err"))


@pytest.mark.parametrize(
    ("fault", "cause", "culprit"),
    [
        pytest.param("lone_metric", "absent", 0, marks=pytest.mark.slow),
        pytest.param("stall", "blocked", 1, marks=pytest.mark.exhaustive),
        pytest.param("late", "blocked", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_a_fault_in_a_submitted_function_is_named_at_its_line(tmp_path, fault, cause, culprit):
    with submitted(tmp_path, fault):
        eventually(lambda: "For the timeline" in errors_of_tasks(tmp_path))
        report = allranks.load(tmp_path / "trace")
    assert (report.cause, report.culprits) == (cause, [culprit]), str(report)
    assert JOB.splitlines()[report.site.line - 1].endswith(f"# {fault}"), str(report)
    assert f"job.py:{report.site.line}" in errors_of_tasks(tmp_path)


@pytest.mark.exhaustive
def test_a_healthy_job_ends_as_usual(tmp_path):
    with submitted(tmp_path, "none") as [driver]:
        assert driver.wait(100) == 0
    assert "FINISHED" in log_of(tmp_path)
    assert "allranks" not in errors_of_tasks(tmp_path)
    assert allranks.load(tmp_path / "trace").summary.startswith("no divergence: 2 ranks, 4 collectives")
