"""A cluster listens only on loopback, and leaves nothing behind however it ends."""

import contextlib
import os
import signal
import subprocess
import threading

import psutil
import pytest

import allranks
from allranks.protocol.channel import LOOPBACK, listen
from tests.kernel import Kernel
from tests.ranks import ALLRANKS, JAX_SETUP, break_agents, eventually, printers, sample

pytestmark = pytest.mark.slow


def alive(processes):
    living = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


@pytest.mark.parametrize("ending", sample(["SIGKILL", "shutdown", "restart"], "SIGKILL"))
def test_when_the_kernel_ends_no_process_or_file_is_left_even_with_a_stuck_rank(tmp_path, ending):
    kernel = Kernel(tmp_path)
    result = kernel.run(f"%%allranks --no-guard\n{JAX_SETUP}\nif rank == 0: float(x.sum())")
    assert "Rank 0 is still stuck" in result.text
    family = psutil.Process(kernel.pid).children(recursive=True)
    assert len(family) >= 8  # hub, controller, and a keeper, engine and agent for each rank
    if ending == "SIGKILL":
        os.kill(kernel.pid, signal.SIGKILL)
    elif ending == "restart":
        kernel.manager.restart_kernel(now=True)
    else:
        kernel.manager.shutdown_kernel()
    eventually(lambda: not alive(family))
    assert list((tmp_path / "tmp").iterdir()) == []
    if ending == "shutdown":
        kernel.client.stop_channels()
    else:
        kernel.close()


def test_two_clusters_run_side_by_side_on_loopback_only(capsys):
    with (
        allranks.Cluster(2) as first,
        allranks.Cluster(1, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}) as second,
    ):
        reports = [
            cluster.run(JAX_SETUP.replace("[rank + 1.0] * 2", "[1] * 3") + "print(x.sum(), jax.device_count())")
            for cluster in (first, second)
        ]
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
    assert [report.cause for report in reports] == ["none", "none"]
    output = capsys.readouterr().out
    assert (printers(output, "6.0 2"), printers(output, "3.0 3")) == ([0, 1], [0])
    assert {address.removeprefix("::ffff:") for address in listening} == {LOOPBACK}


@pytest.mark.exhaustive
def test_rounds_of_start_and_stop_leak_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def held():
        return psutil.Process().num_fds(), threading.active_count(), len(psutil.Process().children())

    for round in range(20):
        with allranks.Cluster(1) as cluster:
            cluster.run("pass")
        if round == 0:
            first = held()
    eventually(lambda: all(now <= then for now, then in zip(held(), first)), 10)
    assert list(tmp_path.iterdir()) == []


def test_agents_that_cannot_start_say_why(tmp_path):
    (tmp_path / "job.py").touch()
    command = [ALLRANKS, "run", "job.py", "-n", "1"]
    variables = os.environ | {"PYTHONPATH": break_agents(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert "The agent that watches rank 0 ended while it started" in result.stderr
    assert "import of msgspec halted" in result.stderr
    assert "firewall" not in result.stderr


def test_a_port_in_use_gives_one_clear_message():
    with listen(LOOPBACK) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(
            allranks.AllranksError, match=f"Cannot listen on 127.0.0.1:{port}: Address already in use. Choose"
        ):
            allranks.Cluster(1, env={"JAX_COORDINATOR_PORT": port})


@pytest.mark.exhaustive
def test_a_users_own_timer_wins_over_ours(capsys):
    flag = "--xla_cpu_collective_timeout_seconds=77"
    with allranks.Cluster(1, runtime="jax", env={"XLA_FLAGS": flag}) as cluster:
        cluster.run("import os; print(os.environ['XLA_FLAGS'])")
    assert [word for word in capsys.readouterr().out.split() if "xla_cpu_collective_timeout" in word] == [flag]
