"""Real jobs that fail before their first collective or after their last, and healthy ones that look alike."""

import textwrap
from dataclasses import dataclass

import pytest

import allranks
from allranks.protocol.channel import LOOPBACK
from tests.ranks import eventually, free_address
from tests.recording.jobs import has_ended, launched, log_of, mpiexec, record

pytestmark = pytest.mark.slow

JAX = """
import atexit, os, sys, threading, time
import jax
from jax.experimental.multihost_utils import sync_global_devices
address, other_address, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
rank = int(os.environ.get("PMI_RANK") or sys.argv[4])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
def initialize(coordinator=address, size=size, id=rank, **options):
    bind = dict(coordinator_bind_address=address, cluster_detection_method="deactivate")
    jax.distributed.initialize(coordinator, size, id, **bind, **options)
"""
MPI = """
import atexit, os, sys, threading, time
rank = int(os.environ["PMI_RANK"])
"""


@dataclass
class Job:
    source: str  # `# HERE` marks the verdict's line
    cause: str
    culprits: tuple = ()
    says: str = ""
    size: int = 2
    header: str = JAX
    by_hand: bool = False  # without a launcher
    timeout: int = 4

    def run(self, folder):
        """Returns the exit statuses."""
        (folder / "job.py").write_text(self.header + textwrap.dedent(self.source))
        addresses = [free_address() for _ in range(2)]
        command = [*record("--timeout", self.timeout, "--abort"), *addresses, str(self.size)]
        by_hand = [[*command, str(rank)] for rank in range(self.size)]
        with launched(folder, by_hand if self.by_hand else [mpiexec(self.size) + command]) as processes:
            statuses = [process.wait(100) for process in processes]
            eventually(lambda: has_ended(folder))
        return statuses


FAULTY = {
    # Start-up
    "fewer_processes": Job("initialize(size=3)", "absent", [2], "the launcher started 2"),
    "fewer_processes_by_hand": Job("initialize(size=3)", "absent", [2], "never joins", by_hand=True),
    "fewer_processes_until_jax_gives_up": Job(
        "initialize(size=3, initialization_timeout=6)", "absent", [2], "fatal errors. DEADLINE_EXCEEDED", timeout=300
    ),
    "larger_size_on_rank_0": Job("initialize(size=2 if rank else 3)", "mismatch", [0], "different num_processes"),
    "smaller_size_on_rank_0": Job(
        "initialize(size=3 if rank else 2)\nsync_global_devices('a')", "mismatch", [0], "num_processes", size=3
    ),
    "smaller_job_forms_first": Job(
        "time.sleep(8 * (rank == 2))\ninitialize(size=3 if rank else 2)\nsync_global_devices('a')",
        "mismatch",
        [0],
        "rank 2 is left outside",
        size=3,
        timeout=12,
    ),
    "smaller_size_and_a_late_rank_1": Job(
        "time.sleep(8 * (rank == 1))\ninitialize(size=3 if rank else 2)\nsync_global_devices('a')",
        "mismatch",
        [0],
        "num_processes",
        size=3,
        timeout=12,
    ),
    "other_size_by_hand": Job("initialize(size=3 if rank else 4)", "mismatch", [0], "num_proc", size=3, by_hand=True),
    "other_coordinator": Job(
        "initialize(other_address if rank == 1 else address)", "mismatch", [1], "different coordinator", size=3
    ),
    "other_coordinator_by_hand": Job(
        "initialize(other_address if rank else address)", "mismatch", [1], "different coordinator", by_hand=True
    ),
    "one_id_twice": Job("initialize(id=min(rank, 1))", "mismatch", [2], "the same process_id", size=3),
    "id_0_twice": Job("initialize(id=0)", "mismatch", [1], "the same process_id"),
    "error_before_initialize": Job("if rank:\n    open('missing')  # HERE\ninitialize()", "error", [1], "FileNotFound"),
    "exit_before_initialize": Job("if rank:\n    sys.exit()\ninitialize()", "absent", [1], "ended without it"),
    "blocked_before_initialize": Job(
        "if rank:\n    time.sleep(600)  # HERE\ninitialize()", "blocked", [1], "waits in jax.distributed.initialize"
    ),
    "blocked_before_mpi_init": Job(
        "if rank:\n    time.sleep(600)  # HERE\nfrom mpi4py import MPI", "blocked", [1], "in MPI_Init", header=MPI
    ),
    "launcher_of_another_mpi": Job(
        """
        for name in [name for name in os.environ if name.startswith(("PMI", "HYDRA", "MPI_LOCAL"))]:
            del os.environ[name]
        from mpi4py import MPI  # HERE
        while MPI.COMM_WORLD.allreduce(1):
            time.sleep(0.1)
        """,
        "mismatch",
        [],
        "each is rank 0 of 1",
        header=MPI,
    ),
    # Exit
    "blocked_exit_hook": Job(
        """
        initialize()
        def upload():
            time.sleep(600)  # HERE
        if rank:
            atexit.register(upload)
        """,
        "blocked",
        [1],
        "JAX's shutdown barrier",
    ),
    "thread_that_never_ends": Job(
        """
        from mpi4py import MPI
        def prefetch():
            threading.Event().wait()  # HERE
        if rank == 0:
            threading.Thread(target=prefetch).start()
        """,
        "blocked",
        [0],
        "daemon=True",
        header=MPI,
    ),
    "threads_that_never_end_on_all_ranks": Job(
        "initialize()\nthreading.Thread(target=lambda: threading.Event().wait()).start()  # HERE",
        "blocked",
        [0, 1],
        "joining a thread",
    ),
    "work_that_outlasts_the_shutdown_barrier": Job(
        "initialize(shutdown_timeout_seconds=6)\nwhile rank: pass  # HERE",
        "blocked",
        [1],
        "shutdown_timeout_seconds",
        timeout=300,
    ),
    "collective_in_one_rank's_exit_hook": Job(
        "from mpi4py import MPI\nif rank:\n    atexit.register(lambda: MPI.COMM_WORLD.Barrier())  # HERE",
        "absent",
        [1],
        header=MPI,
    ),
    # Deaths
    "os_exit": Job(
        "from mpi4py import MPI\nif rank:\n    os._exit(3)  # HERE\nMPI.COMM_WORLD.Barrier()",
        "crash",
        [1],
        "exited with status 3",
        header=MPI,
    ),
    "abort_after_an_exception": Job(
        """
        from mpi4py import MPI
        try:
            1 / rank  # HERE
        except Exception:
            MPI.COMM_WORLD.Abort(1)
        MPI.COMM_WORLD.Barrier()
        """,
        "error",
        [0],
        "ZeroDivisionError",
        header=MPI,
    ),
    "unanswered_message_and_the_abort_that_follows": Job(
        """
        from mpi4py import MPI
        if rank == 0:
            MPI.COMM_WORLD.send("job", 1, tag=9)
            MPI.COMM_WORLD.send("ping", 1)
            MPI.COMM_WORLD.recv(source=1)
            MPI.COMM_WORLD.recv(source=1)  # HERE
        else:
            MPI.COMM_WORLD.send(MPI.COMM_WORLD.recv(source=0, tag=0), 0)
        """,
        "absent",
        [0],
        "a message that rank 1 never sends",
        header=MPI,
    ),
}

HEALTHY = {
    "late_start_within_the_timeout": Job("time.sleep(5 * rank)\ninitialize()", "none", timeout=12),
    "initialize_that_starts_mpi": Job(
        """
        from jax._src.clusters.mpi4py_cluster import Mpi4pyCluster
        def coordinator(*_, **__):
            from mpi4py import MPI
            return address
        Mpi4pyCluster.get_coordinator_address = coordinator  # JAX's own would leave loopback
        assert "mpi4py.MPI" not in sys.modules
        jax.distributed.initialize(coordinator_bind_address=address, cluster_detection_method="mpi4py")
        time.sleep(7)
        sync_global_devices("a")
        """,
        "none",
    ),
    "mpi4py_that_cannot_be_imported": Job(
        """
        os.environ["MPI4PY_LIBMPI"] = "/nowhere/libmpi.so"
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError):
            time.sleep(6)
        """,
        "none",
        header=MPI,
        timeout=2,
    ),
    "long_set_up_on_all_ranks": Job("time.sleep(10)\ninitialize()", "none"),
    "two_names_for_the_coordinator": Job(
        f"initialize(address.replace('{LOOPBACK}', 'localhost') if rank else address)", "none", timeout=12
    ),
    "tasks_that_are_independent": Job("time.sleep(8 * rank)", "none", header=MPI, timeout=2),
    "plotting_on_one_rank_at_the_end": Job(
        "initialize()\nend = time.time() + 12\nwhile rank == 0 and time.time() < end: pass", "none"
    ),
    "upload_on_one_rank_before_mpi_finalize": Job(
        "from mpi4py import MPI\nMPI.COMM_WORLD.Barrier()\ntime.sleep(8 * rank)", "none", header=MPI, timeout=2
    ),
    "collective_in_all_exit_hooks": Job(
        "atexit.register(lambda: MPI.COMM_WORLD.Barrier())\nfrom mpi4py import MPI", "none", header=MPI
    ),
    "os_exit_after_the_work": Job("initialize()\njax.distributed.shutdown()\nos._exit(0)", "none", timeout=12),
}

SAMPLE = {"one_id_twice", "os_exit", "abort_after_an_exception", "collective_in_all_exit_hooks"}


def sampled(jobs):
    for name, job in jobs.items():
        marks = [] if name in SAMPLE else pytest.mark.exhaustive
        yield pytest.param(job, id=name, marks=marks)


@pytest.mark.parametrize("job", list(sampled(FAULTY)))
def test_a_faulty_job_is_ended_and_gets_its_verdict(tmp_path, job):
    assert any(job.run(tmp_path))
    report = allranks.load(tmp_path / "trace")
    assert (report.cause, report.culprits) == (job.cause, job.culprits), str(report)
    assert job.says in " ".join(str(report).split())
    if "# HERE" in job.source:
        assert (tmp_path / "job.py").read_text().splitlines()[report.site.line - 1].endswith("# HERE"), str(report)


@pytest.mark.parametrize("job", list(sampled(HEALTHY)))
def test_a_healthy_job_is_left_alone(tmp_path, job):
    assert not any(job.run(tmp_path)), log_of(tmp_path)
    assert "allranks" not in log_of(tmp_path)
    report = allranks.load(tmp_path / "trace")
    assert report.summary.startswith("no divergence"), str(report)
