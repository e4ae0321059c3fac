"""`record` on two hosts that share no file. Each has the same --out, and only their logs are looked at."""

import contextlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import allranks
from tests.hosts.host import ENVIRONMENT, Host, connect
from tests.hosts.notebook import until
from tests.ranks import words

pytestmark = pytest.mark.hosts

ADDRESSES = {"alder": "192.0.2.1", "birch": "192.0.2.2"}
RECORD = ["allranks", "record", "--out", "trace", "--timeout", "4", "--abort"]
TRAIN = """\
import os, queue, signal, subprocess, sys, time
import jax, jax.numpy as jnp, numpy as np
fault, port, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(f"192.0.2.1:{port}", 2, rank, cluster_detection_method="deactivate")
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("data",)), jax.P("data"))
train = jax.jit(lambda w: w - w.mean() / 2)

def next_batch(step):
    if fault == "loader" and rank == 1 and step == 3:
        queue.Queue().get()  # loader
    if fault == "killed" and rank == 0 and step == 3:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "frozen" and rank == 1 and step == 3:
        os.kill(os.getpid(), signal.SIGSTOP)  # frozen

w = jax.make_array_from_process_local_data(rows, np.arange(4, dtype=np.float32))
for step in range(6):
    next_batch(step)
    w = train(w).block_until_ready()
    if step == 2:
        sockets = subprocess.check_output(["ss", "-Hlp"], text=True)
        print("listening:", sockets.count(f"pid={os.getpid()},"), flush=True)
for epoch in range(3):
    if fault == "hang" and epoch == 2 * rank + 2:
        print(float(jnp.max(w)))  # hang
"""
SOLVE = """\
import queue
from mpi4py import MPI
comm = MPI.COMM_WORLD
for step in range(50):
    residual = 1 / (1 + step * comm.rank)
    if residual < 0.3:
        break
    comm.Barrier()
"""
FAULTS = ("frozen", "hang", "loader", "killed")


class Job:
    """The processes of one job, each of which writes to a log of its own."""

    def __init__(self, stack, folder, name):
        self._stack, self._folder, self._name = stack, folder, name
        self.logs, self.processes = [], []

    def start(self, host, *command):
        self.logs.append(self._folder / f"{self._name}-{len(self.logs)}.log")
        with self.logs[-1].open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.processes.append(subprocess.Popen(host.enter(*command), env=ENVIRONMENT, **streams))
        self._stack.callback(self.processes[-1].wait)
        self._stack.callback(self.processes[-1].kill)

    @property
    def text(self):
        return "".join(log.read_text() for log in self.logs)

    def report(self):
        """The verdict of the logs alone, once the job was ended and both ranks' agents have written."""
        assert self.processes[0].wait(100) != 0
        until(lambda: all(re.search(rf"allranks-state:\w+:{rank}:\d+:(\d+)of\1:", self.text) for rank in (0, 1)))
        return allranks.load(*self.logs)


@pytest.fixture(scope="module")
def hosts():
    with Host("alder", ADDRESSES["alder"]) as alder, Host("birch", ADDRESSES["birch"]) as birch:
        connect({host: ADDRESSES[host.name] for host in (alder, birch)})
        for host in (alder, birch):
            host.path("train.py").write_text(TRAIN)
            host.path("solve.py").write_text(SOLVE)
        yield alder, birch


@pytest.fixture(scope="module")
def jobs(hosts, tmp_path_factory):
    """All jobs by name. Each starts when the one before is about to hang, so that they wait side by side."""
    folder, jobs = tmp_path_factory.mktemp("logs"), {}
    with contextlib.ExitStack() as stack:
        jobs["mpi"] = start_mpi(Job(stack, folder, "mpi"), hosts)
        for port, name in enumerate((*FAULTS, "plain"), start=7001):
            job = jobs[name] = Job(stack, folder, name)
            python = RECORD if name in FAULTS else [sys.executable]
            for rank, host in enumerate(hosts):
                job.start(host, *python, "train.py", name, str(port), str(rank))
            until(lambda job=job: job.text.count("listening:") == 2)
        yield jobs


def start_mpi(job, hosts):
    """MPICH's launcher prints the command of each host's proxy, and merges the ranks' output."""
    mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-launcher", "manual", "-prepend-rank", "-iface", "eth0"]
    options = ["-genv", "MPIR_CVAR_ENABLE_HEAVY_YIELD", "1", "-hosts", ",".join(ADDRESSES.values()), "-n", "2"]
    job.start(hosts[0], "stdbuf", "-oL", *mpiexec, *options, *RECORD, "solve.py")
    until(lambda: "HYDRA_LAUNCH_END" in job.text)
    for host, proxy in zip(hosts, re.findall("HYDRA_LAUNCH: (.*)", job.text), strict=True):
        job.start(host, *shlex.split(proxy))
    until(lambda: all(list(host.path("trace").glob("run-2-ranks-*")) for host in hosts))
    return job


def line_of(mark):
    return next(number for number, line in enumerate(TRAIN.splitlines(), start=1) if line.endswith(f"# {mark}"))


def test_a_hang_gets_its_verdict_once_and_with_the_reason(jobs):
    report = jobs["hang"].report()
    assert (report.cause, report.culprits, report.site.line) == ("absent", [0], line_of("hang")), str(report)
    assert jobs["hang"].text.count("(absent") == 1
    for text in (words(report), words(jobs["hang"].text)):
        assert 'if fault == "hang" and epoch == 2 * rank + 2:' in text
        assert "rank 0 on rank 0, 1 on rank 1" in text


def test_a_stalled_loader_is_named(jobs):
    report = jobs["loader"].report()
    assert (report.cause, report.culprits, report.site.line) == ("blocked", [1], line_of("loader")), str(report)
    assert jobs["loader"].text.count("rank 1 stays in host code while rank 0 waits") == 1
    assert "queue.Queue().get()" in jobs["loader"].text


def test_a_killed_process_0_says_so_and_is_named(jobs):
    report = jobs["killed"].report()
    assert (report.cause, report.culprits) == ("crash", [0]), str(report)
    assert "allranks: rank 0 of 2 on alder died" in jobs["killed"].logs[0].read_text()
    until(lambda: "allranks: rank 0 died  (crash)" in jobs["killed"].logs[0].read_text())
    assert not re.search(r"\((crash|error)", jobs["killed"].logs[1].read_text())


def test_a_frozen_rank_is_named_and_not_blamed_by_the_host_that_cannot_see_it(jobs):
    report = jobs["frozen"].report()
    assert report.culprits == [1], str(report)
    assert "stopped" in report.summary
    assert "allranks: rank 1 of 2 on birch is frozen" in jobs["frozen"].logs[1].read_text()
    assert "it does not answer" in words(jobs["frozen"].logs[0].read_text())


def test_a_hang_of_mpi_is_ended_and_named_with_the_reason(jobs):
    report = jobs["mpi"].report()
    assert (report.cause, report.site.line) == ("absent", 8), str(report)
    assert "residual 1.0 on rank 0, 0.25 on rank 1" in words(report)


def test_no_port_is_opened(jobs, hosts):
    plain = re.findall(r"listening: \d+", jobs["plain"].text)
    for name in FAULTS:
        assert re.findall(r"listening: \d+", jobs[name].text) == plain
    birch = hosts[1]
    agents = birch.run("pgrep", "-f", "allranks.agent.to_storage.agent").split()  # the frozen rank's lives on
    sockets = birch.run("ss", "-Hlp")
    assert "pid=" in sockets
    assert not [pid for pid in agents if f"pid={pid}," in sockets]
