"""Real Ray actors, with `allranks record` as their `py_executable`, and with a call of `allranks.record()`."""

import os
import socket
import sys
import tempfile

import pytest

import allranks
from tests.ranks import ALLRANKS, free_address
from tests.recording.jobs import launched, log_of

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]

DRIVER = """\
import os, sys, threading, time
import ray
import allranks

command, temporary, *addresses = sys.argv[1:]

def join(rank, address):
    import jax
    options = dict(coordinator_bind_address=address, cluster_detection_method="deactivate")
    jax.distributed.initialize(address, 2, rank, **options)

def train(rank, fault, out=None):
    import jax, numpy as np
    if out:
        allranks.record(out, timeout=4, abort=True)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x"))
    weights = jax.make_array_from_process_local_data(rows, np.ones(4) + rank)
    for step in range(4):
        float(weights.sum())
        if fault == "lone_metric" and (rank, step) == (0, 2):
            print(float(weights.max()))  # lone_metric
        if fault == "error" and (rank, step) == (1, 2):
            open("missing")  # error
        if fault == "stall" and (rank, step) == (1, 2):
            time.sleep(600)  # stall

@ray.remote(num_cpus=0)
class Worker:
    def call(self, function, *arguments):
        return function(*arguments)

    def call_in_thread(self, function, *arguments):
        # As in Ray Train, the thread ends, and its error is kept for the controller.
        from concurrent.futures import ThreadPoolExecutor
        self.pool = ThreadPoolExecutor()
        self.outcome = self.pool.submit(function, *arguments)
        self.pool.shutdown()

def job(name, fault, way):
    out, options, arguments = os.path.abspath(name), {}, [fault]
    if way == "command":
        options["runtime_env"] = {"py_executable": f"{command} record --out {out} --timeout 4 --abort"}
    else:
        arguments.append(out)
    *workers, bystander = [Worker.options(**options).remote() for _ in range(3)]
    address = addresses.pop()
    ray.get([worker.call.remote(join, rank, address) for rank, worker in enumerate(workers)])
    method = "call_in_thread" if way == "thread" else "call"
    calls = [getattr(worker, method).remote(train, rank, *arguments) for rank, worker in enumerate(workers)]
    ray.wait(calls, num_returns=2)
    ray.get(bystander.call.remote(os.getpid))
    for worker in [*workers, bystander]:
        ray.kill(worker)

ray.init(
    address="local", num_cpus=1, include_dashboard=False, object_store_memory=100_000_000,
    _node_ip_address="127.0.0.1", _temp_dir=temporary,
)
for name, (fault, way) in JOBS.items():
    job(name, fault, way)
ray.shutdown()
"""
JOBS = {
    "healthy_under_the_command": ("none", "command"),
    "healthy_after_the_call": ("none", "call"),
    "lone_metric_under_the_command": ("lone_metric", "command"),
    "stall_after_the_call": ("stall", "call"),
    "error_in_a_thread": ("error", "thread"),
}
VERDICTS = {"none": ("none", []), "lone_metric": ("absent", [0]), "stall": ("blocked", [1]), "error": ("error", [1])}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where one Ray cluster has run all jobs. Each has a folder for its trace, and the driver's output is in `log`."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Ray would look for a cloud; `make test-frameworks` runs it without a network")
    folder = tmp_path_factory.mktemp("ray")
    (folder / "driver.py").write_text(f"JOBS = {JOBS}\n{DRIVER}")
    addresses = [free_address() for _ in JOBS]
    with tempfile.TemporaryDirectory() as temporary:  # a short path, since Ray keeps sockets there
        variables = ["RAY_USAGE_STATS_ENABLED=0", "RAY_DEDUP_LOGS=0", f"HOME={temporary}"]  # it writes a token there
        words = ["env", *variables, sys.executable, "driver.py", ALLRANKS, temporary, *addresses]
        with launched(folder, [words]) as [driver]:
            assert driver.wait(500) == 0, log_of(folder)
    return folder


@pytest.mark.parametrize("name", JOBS)
def test_the_verdict_is_right_and_idle_workers_leave_no_run(folder, name):
    fault, _ = JOBS[name]
    report = allranks.load(folder / name)
    assert (report.cause, report.culprits) == VERDICTS[fault], str(report)
    assert len(os.listdir(folder / name)) == 1
    if fault != "none":
        assert (folder / "driver.py").read_text().splitlines()[report.site.line - 1].endswith(f"# {fault}")


def test_the_driver_shows_each_verdict_and_nothing_else_of_ours(folder):
    ours = [line for line in log_of(folder).splitlines() if "allranks:" in line]
    assert len(ours) == 3, ours
    for line, cause in zip(ours, ["absent", "blocked", "error"]):
        assert f"({cause}" in line
