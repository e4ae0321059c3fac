"""`record`, `peek` and `--launcher slurm` on a real Slurm of two nodes that share their home folder."""

import json
import re
import shutil

import pytest

from tests.hosts.host import HOME, Host, connect, require
from tests.hosts.notebook import FAULTY, FIXED, SETUP, until

pytestmark = pytest.mark.hosts

ADDRESSES = {"node": "192.0.2.1", "other": "192.0.2.2"}
CONFIG = """
ClusterName=tests
SlurmctldHost=node
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
KillWait=2
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName=node,other CPUs=8
PartitionName=main Nodes=node Default=YES
PartitionName=debug Nodes=node
PartitionName=both Nodes=node,other
"""

TRAIN = """\
import os, queue, signal, sys, time
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank, size, job = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "NTASKS", "JOB_ID"))
jax.distributed.initialize(f"192.0.2.1:{20000 + job}", size, rank, [0], cluster_detection_method="deactivate")
rows = NamedSharding(Mesh(np.array(jax.devices()), "rows"), P("rows"))
x = jax.make_array_from_process_local_data(rows, np.full(1, rank + 1.0))
total = jax.jit(lambda x: x.sum())
warnings = []
signal.signal(signal.SIGTERM, (lambda *_: warnings.append(1)) if "preempted" in sys.argv else signal.SIG_DFL)
for step in range(3):
    while step == 1 and "preempted" in sys.argv and not warnings:
        time.sleep(0.1)
    if step == 2 and rank == 1 and sys.argv[1] == "starve":
        queue.Queue().get()
    if step == 2 and rank == 1 and sys.argv[1] == "skip":
        break
    print(f"total {float(total(x))}\\n", end="", flush=True)
"""
STARVED = ("blocked", [1], 16)
SKIPPED = ("absent", [0], 19)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    require("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
    home = tmp_path_factory.mktemp("home")
    (home / "train.py").write_text(TRAIN)
    with Host("node", ADDRESSES["node"], home) as node, Host("other", ADDRESSES["other"], home) as other:
        connect({host: ADDRESSES[host.name] for host in (node, other)})
        for host, peer in ((node, other), (other, node)):
            with host.path("/run/hosts").open("a") as names:
                print(ADDRESSES[peer.name], peer.name, file=names)
            host.run("sh", "-ec", "mkdir -p /run/munge /run/slurm/state; mount -t tmpfs tmpfs /etc/slurm")
            host.path("/etc/slurm/slurm.conf").write_text(CONFIG)
        node.run("mungekey", "--keyfile=/run/munge/key")
        shutil.copy(node.path("/run/munge/key"), other.path("/run/munge/key"))
        for host in (node, other):
            host.serve("munged", "--foreground", "--key-file=/run/munge/key", "--seed-file=/run/munge/seed")
            until(host.path("/run/munge/munge.socket.2").exists)
        node.serve("slurmctld", "-D")
        node.await_port(6817)
        for host in (node, other):
            host.serve("slurmd", "-D")
        until(lambda: set(node.run("sinfo", "--noheader", "--format=%t").split()) == {"idle"})
        yield node, other


@pytest.fixture
def node(slurm):
    """The first node, which is also where jobs are submitted. Only the partition `both` has the other."""
    node, _ = slurm
    yield node
    node.run("scancel", "--user=root")
    until(lambda: not queue(node))


def queue(node, fields="%i"):
    return node.run("squeue", "--noheader", f"--format={fields}").strip()


class Job:
    def __init__(self, node, arguments, size=2):
        self._node = node
        self.id = node.run(
            "sbatch", "--parsable", f"--ntasks={size}", f"--wrap=srun allranks record {arguments}"
        ).strip()

    @property
    def log(self):
        path = self._node.path(f"slurm-{self.id}.out")
        return path.read_text() if path.exists() else ""

    @property
    def verdicts(self):
        return re.findall(r"^allranks: .*", self.log, re.M)

    def await_its_end(self):
        until(lambda: not queue(self._node) and not self._node.pythons())
        print(self.log)
        return re.search(r"JobState=(\w+)", self._node.run("scontrol", "show", "job", self.id))[1]


def report(node, folder):
    return json.loads(node.run("sh", "-c", f"allranks report {folder} --json - || test $? = 1"))


def verdict(node, folder):
    found = report(node, folder)
    return found["cause"], found["culprits"], found["site"] and found["site"]["line"]


def test_a_healthy_job_keeps_its_output_and_exit_status(node):
    job = Job(node, "--out healthy train.py nothing")
    assert job.await_its_end() == "COMPLETED"
    assert (job.log.count("total 3.0\n"), job.verdicts) == (6, [])
    assert verdict(node, "healthy") == ("none", [], None)


def test_a_hang_is_logged_once_and_can_be_read_before_and_after_scancel(node):
    job = Job(node, "--out cancelled --timeout 1 train.py starve", size=3)
    until(lambda: len(list(node.path("cancelled").glob("*/.turn-*.waiting"))) == 2)  # both have had their say
    until(lambda: job.verdicts)
    assert verdict(node, "cancelled") == STARVED
    assert queue(node, "%T") == "RUNNING"
    node.run("scancel", job.id)
    assert job.await_its_end() == "CANCELLED"
    assert verdict(node, "cancelled") == STARVED
    assert len(job.verdicts) == 1
    assert "train.py:16  queue.Queue().get()" in job.log


@pytest.mark.exhaustive
def test_a_job_that_outlives_sigterm_and_then_hangs_still_gets_its_verdict(node):
    job = Job(node, "--out preempted --timeout 2 --abort train.py starve preempted")
    until(lambda: job.log.count("total") == 2)
    node.run("scancel", "--signal=TERM", job.id)
    assert job.await_its_end() == "FAILED"
    assert len(job.verdicts) == 1
    assert verdict(node, "preempted") == STARVED


@pytest.mark.exhaustive
def test_abort_ends_a_hung_job_and_a_second_run_killed_outright_keeps_its_own_evidence(node):
    first = Job(node, "--out twice --timeout 1 --abort train.py skip")
    assert first.await_its_end() == "FAILED"
    assert len(first.verdicts) == 1
    [first_run] = node.path("twice").iterdir()

    second = Job(node, "--out twice train.py starve")
    until(lambda: second.log.count("total") == 4)
    until(lambda: verdict(node, "twice") == STARVED)
    node.run("scancel", "--signal=KILL", second.id)
    second.await_its_end()
    assert second.verdicts == []  # it was killed long before its timeout
    assert verdict(node, "twice") == STARVED
    assert any("holds 2 runs" in note for note in report(node, "twice")["notes"])
    assert verdict(node, f"twice/{first_run.name}") == SKIPPED


def test_a_notebook_runs_its_ranks_as_a_job_with_the_sites_options(node):
    with node.notebook() as notebook:
        options = "--set SlurmEngineSetLauncher.queue=debug --set 'SlurmEngineSetLauncher.options=--cpus-per-task=3'"
        notebook.run("import os; os.environ.update(SBATCH_EXPORT='NONE', SLURM_EXPORT_ENV='NONE')")
        notebook.run(f"%ranks start 2 --launcher slurm {options}")
        assert queue(node, "%j %P %C %T") == "allranks debug 6 RUNNING"
        notebook.run(
            SETUP + "import os; assert (int(os.environ['SLURM_PROCID']), os.getcwd()) == " + f"(rank, {HOME!r})"
        )
        assert notebook.attempt(FAULTY).verdict == ("absent", [1], 3)
        assert "total 3.0" in notebook.run(FIXED).output
        notebook.run("%ranks stop")
    until(lambda: not queue(node) and not node.pythons())
    assert node.litter() == []
    assert list(node.path("").glob("*.sbatch")) == []


def test_servers_listen_on_the_address_that_faces_the_nodes_though_the_hosts_name_means_another(slurm, node):
    names = node.path("/run/hosts").read_text()
    node.run("ip", "addr", "add", "198.51.100.1/32", "dev", "lo")  # a login node's public address
    try:
        node.path("/run/hosts").write_text(f"{names}198.51.100.1 login\n")
        node.run("hostname", "login")
        with node.notebook() as notebook:
            where = "--set SlurmEngineSetLauncher.queue=both --set SlurmEngineSetLauncher.options=--nodelist=other"
            notebook.run(f"%ranks start 2 --launcher slurm {where}")
            notebook.run(SETUP)
            assert "total 3.0" in notebook.run(FIXED).output
            assert [host.listening() for host in slurm] == [{address} for address in ADDRESSES.values()]
            notebook.run("%ranks stop")
    finally:
        node.run("hostname", "node")
        node.path("/run/hosts").write_text(names)
        node.run("ip", "addr", "del", "198.51.100.1/32", "dev", "lo")


def test_mpi_ranks_start_under_srun_and_a_cancelled_job_is_reported(node):
    with node.notebook() as notebook:
        notebook.run("%ranks start 3 --launcher slurm --runtime mpi --env SLURM_MPI_TYPE=pmi2")
        cell = "%%allranks --out report\nfrom mpi4py.MPI import COMM_WORLD as comm\ncomm.bcast(1, root={})"
        assert notebook.attempt(cell.format("comm.rank // 2")).verdict == ("mismatch", [2], 3)
        assert notebook.run(cell.format(0)).verdict == ("none", [], None)
        node.run("scancel", queue(node))
        until(lambda: not queue(node))
        assert "Ranks 0-2 are dead: run `%ranks restart`." in notebook.attempt(cell.format(0)).error
    assert node.litter() == []


def test_interrupt_cancels_a_job_that_still_waits_in_the_queue(node):
    with node.notebook() as notebook:
        notebook.submit("%ranks start 2 --launcher slurm --set SlurmEngineSetLauncher.options=--hold")
        until(lambda: "0 of 2 engines are up" in notebook.output)
        assert queue(node, "%T") == "PENDING"
        notebook.interrupt()
        assert notebook.result().error.startswith("AllranksError: The start was interrupted")
        assert (queue(node), node.litter()) == ("", [])


def test_a_job_that_is_refused_or_dies_at_once_is_explained_in_slurms_words(node):
    with node.notebook() as notebook:
        start = "%ranks start 2 --launcher slurm --set"
        refused = notebook.attempt(f"{start} SlurmEngineSetLauncher.queue=gpu").error
        died = notebook.attempt(f"""{start} "SlurmEngineSetLauncher.engine_cmd=['/no/python']" """).error
    assert refused.startswith("AllranksError: sbatch failed.")
    assert "invalid partition specified: gpu" in refused
    assert died.startswith("AllranksError: The ranks ended while they started.")
    assert "/no/python: No such file or directory" in died
    assert node.litter() == []


def submit_to_both_nodes(node, script):
    job = node.run("sbatch", "--parsable", "--partition=both", "--nodes=2", "--ntasks=2", f"--wrap={script}").strip()
    log = node.path(f"slurm-{job}.out")
    return job, lambda: log.read_text() if log.exists() else ""


def peek(node, *arguments, status=1):
    found = json.loads(node.run("allranks", "peek", *arguments, "--json", "-", status=status))
    print(found)
    return found


SPREAD = """\
import socket, pytest

@pytest.mark.allranks(runtime="mpi", expect="absent")
def test_spread():
    from mpi4py.MPI import COMM_WORLD as comm
    assert set(comm.allgather(socket.gethostname())) == {"node", "other"}
    if comm.rank == 1:
        comm.Barrier()

if __name__ == "__main__":
    test_spread()
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("command", "expected"), [("allranks run --runtime mpi", "(absent,"), ("pytest --basetemp=scratch", "1 passed")]
)
def test_the_mpi_ranks_of_a_script_or_a_test_spread_over_the_allocation(slurm, node, command, expected):
    node.path("test_spread.py").write_text(SPREAD)
    _, log = submit_to_both_nodes(node, f"{command} test_spread.py")
    until(lambda: not queue(node))
    assert expected in log()
    assert [(host.pythons(), host.litter()) for host in slurm] == [([], [])] * 2


def test_peek_finds_a_blocked_rank_on_another_node_and_leaves_the_job_running(node):
    job, log = submit_to_both_nodes(node, "srun python train.py starve")
    until(lambda: log().count("total") == 4)
    found = peek(node, "--job", job)
    assert (found["cause"], found["culprits"], found["site"]["line"]) == STARVED
    assert len(found["notes"]) == 1  # that it has no history: no node or rank is missing
    assert queue(node, "%T") == "RUNNING"
    assert log().count("total") == 4


@pytest.mark.exhaustive
def test_peek_names_a_task_that_ended_before_it_joined(node):
    ready = "import jax; print('ready', flush=True)\n"
    node.path("starting.py").write_text(ready + TRAIN)
    job, log = submit_to_both_nodes(node, "srun sh -c 'test $SLURM_PROCID = 1 || exec python starting.py'")
    until(lambda: "ready" in log())
    node.await_port(20000 + int(job))  # its coordinator
    found = peek(node, "--job", f"{job}.0")
    assert (found["cause"], found["culprits"]) == ("absent", [1])


def test_peek_follows_the_pid_of_srun_to_both_nodes(node):
    node.path("loop.py").write_text("""
from mpi4py.MPI import COMM_WORLD as comm
def main():  # py-spy shows the counter of a loop only inside a function
    for step in range(10**9):
        comm.Barrier()
        if step == 0: print('ready', flush=True)
main()
""")
    _, log = submit_to_both_nodes(node, "srun --mpi=pmi2 python loop.py & echo $! > srun.pid; wait")
    until(lambda: log().count("ready") == 2)
    found = peek(node, node.path("srun.pid").read_text().strip(), status=0)
    assert found["summary"] == "no finding in the stacks of 2 ranks"


def test_peek_says_why_a_job_has_no_stacks(node):
    def error(job):
        return node.run("sh", "-c", f"allranks peek --job {job} 2>&1", status=2)

    held = node.run("sbatch", "--parsable", "--hold", "--wrap=true").strip()
    assert f"Slurm job {held} is pending" in error(held)
    assert "Slurm has no job 999. If it has ended, try `allranks report slurm-999.out`." in error(999)
    job, log = submit_to_both_nodes(node, "echo ready; sleep 1000")
    until(log)
    assert f"No Python program runs in Slurm job {job} now." in error(job)
