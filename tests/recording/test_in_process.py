"""`allranks.record()` in processes that are already running."""

import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest

import allranks
from tests.ranks import ALLRANKS, eventually, free_address
from tests.ranks import allranks as command
from tests.recording.jobs import has_ended, launched, log_of, mpiexec
from tests.recording.test_surroundings import UNSHARE, needs_namespaces

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

START = """\
import atexit, functools, gc, os, sys, threading, time
import allranks
record = functools.partial(allranks.record, "trace", timeout=2, abort=True)
def in_thread(function, daemon=True):
    thread = threading.Thread(target=function, daemon=daemon)
    thread.start()
    return thread
"""
MPI = """\
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank = comm.rank
"""
JAX = """\
import jax, numpy as np
rank, address = int(os.environ["PMI_RANK"]), sys.argv[1]
def initialize():
    options = dict(coordinator_bind_address=address, cluster_detection_method="deactivate")
    jax.distributed.initialize(address, 2, rank, **options)
def rows():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x"))
    return jax.make_array_from_process_local_data(sharding, np.ones(2) + rank)
total = jax.jit(lambda x: x.sum())
"""


def write(folder, *parts):
    (folder / "job.py").write_text("".join(map(textwrap.dedent, parts)))


def python(folder, *before):
    result = subprocess.run([*before, sys.executable, "job.py"], cwd=folder, capture_output=True, text=True, timeout=60)
    eventually(lambda: has_ended(folder))
    return result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": None}, "must be a path or a URL"),
        ({"out": ""}, "is empty"),
        ({"timeout": None}, "positive number of seconds"),
        ({"timeout": True}, "positive number of seconds"),
        ({"abort": "values"}, "abort must be True or False"),
        ({"abort_on": ["values", "none"]}, "'none', which is no cause"),
        ({"abort_on": "differs"}, "'differs', which takes a second run"),
        ({"abort_on": True}, "'True', which is no cause"),
    ],
)
def test_a_wrong_argument_is_refused(tmp_path, arguments, message):
    with pytest.raises(allranks.AllranksError, match=message):
        allranks.record(**{"out": tmp_path, **arguments})


def test_the_program_notices_little_and_its_error_reaches_the_trace(tmp_path):
    source = """
        atexit.register(print, "an older exit hook")
        record()
        record()
        allranks.record("elsewhere")
        sys.excepthook = lambda *_: print("its own hook")
        heavy = {"IPython", "ipyparallel", "pandas", "plotly", "ipywidgets", "anywidget", "fsspec", "numpy", "jax"}
        print(heavy & set(sys.modules), threading.active_count())
        open("missing")
    """
    write(tmp_path, START, source)
    result = python(tmp_path)
    assert (result.returncode, result.stdout) == (1, "set() 1\nits own hook\nan older exit hook\n")
    assert result.stderr == "allranks: this process is being recorded already, and keeps its first options.\n"
    assert allranks.load(tmp_path / "trace").summary.startswith("rank 0 raised FileNotFoundError")
    assert not (tmp_path / "elsewhere").exists()


KEPT_BY_ITS_CALLER = """
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor() as pool:
        kept = pool.submit(lambda: (record(), 1 / 0))
"""
LOADERS = """
    import multiprocessing
    record()
    if __name__ == "__main__":
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                pool.apply(allranks.record, ["trace"], {"timeout": 2, "abort": True})
        1 / 0
"""


@pytest.mark.parametrize(
    ("source", "summary"),
    [
        pytest.param(KEPT_BY_ITS_CALLER, "raised ZeroDivisionError", marks=slow, id="error_kept_by_a_framework"),
        pytest.param("record()\nsys.exit(3)", "raised SystemExit", marks=slow, id="status"),
        *(
            pytest.param(source, summary, marks=exhaustive, id=name)
            for name, source, summary in [
                ("caught_exit", "record()\ntry:\n    sys.exit(3)\nexcept SystemExit:\n    pass", "no divergence"),
                ("error_in_thread", "in_thread(lambda: (record(), 1 / 0)).join()", "ZeroDivisionError"),
                ("error_after_thread", "in_thread(record).join()\n1 / 0", "ZeroDivisionError"),
                ("thread_outlasts_script", "in_thread(lambda: (record(), time.sleep(1), 1 / 0), False)", "ZeroDiv"),
                ("second_attempt", "in_thread(lambda: (record(), 1 / 0)).join()\nin_thread(record).join()", "no div"),
                ("daemon_left_behind", "in_thread(lambda: (record(), time.sleep(99)))\ntime.sleep(3)", "no div"),
                ("workers_leave_no_runs", LOADERS, "ZeroDivisionError"),
            ]
        ),
    ],
)
def test_the_end_of_the_main_thread_reaches_the_trace(tmp_path, source, summary):
    write(tmp_path, START, source)
    assert "allranks:" not in python(tmp_path).stderr
    assert summary in allranks.load(tmp_path / "trace").summary
    assert len(list((tmp_path / "trace").iterdir())) == 1


@dataclass
class Job:
    runtime: str
    source: str  # `# HERE` marks the verdict's line
    cause: str = "none"
    says: str = ""
    before: tuple = ()  # words ahead of `python`


JOBS = {
    "in_a_daemon_thread_after_programs_were_cached": Job(
        JAX,
        """
        initialize()
        x = rows()
        compiled = total.lower(x).compile()
        def train():
            for step in range(4):
                if step == 2:
                    record()
                if rank == 1 and step == 3:
                    time.sleep(600)  # HERE
                float(total(x)), float(compiled(x))
        in_thread(train).join()
        """,
        "blocked",
        "rank 1 stays in host code",
    ),
    "with_older_hooks_communicators_and_messages": Job(
        MPI,
        """
        atexit.register(comm.Barrier)
        copy = comm.Dup()
        if rank == 0:
            comm.send("received later", 1)
        record()
        if rank == 1:
            comm.recv(source=0)
        copy.allreduce(1), comm.Dup().allreduce(1)
        """,
        says="no divergence: 2 ranks, 2 collectives",
    ),
    "in_different_passes_of_a_loop": Job(
        MPI,
        """
        for step in range(4):
            if step == 1 + rank:
                record()
            comm.Barrier()
        """,
        says="after different numbers of calls",
    ),
    # The rest is exhaustive.
    "after_mpi_has_started": Job(
        MPI,
        """
        comm.Barrier()
        record()
        for step in range(3):
            if step + rank == 2:
                comm.bcast(0)  # HERE
            comm.allreduce(1)
        """,
        "absent",
        "step + rank == 2",
    ),
    "on_either_side_of_initialize": Job(
        JAX,
        """
        if rank == 0:
            record()
        initialize()
        if rank == 1:
            record()
        x = rows()
        float(total(x))
        if rank == 0:
            float(total(x))  # HERE
        """,
        "absent",
    ),
    "in_different_places_before_the_first_collective": Job(
        JAX,
        """
        initialize()
        x = rows()
        if jax.process_index() == 0:
            jax.numpy.ones(3).sum()
            record()
        else:
            for attempt in "a":
                record()
        float(total(x))
        if rank == 0:
            float(total(x))  # HERE
        """,
        "absent",
    ),
    "on_either_side_of_a_collective_whose_program_is_gone": Job(
        JAX,
        """
        initialize()
        if rank == 0:
            record()
        float(jax.jit(lambda x: x.max())(rows()))
        gc.collect()
        if rank == 1:
            record()
        float(total(rows()))
        """,
        says="after different numbers of calls",
    ),
    "on_either_side_of_a_program_without_collectives": Job(
        JAX,
        """
        initialize()
        if rank == 0:
            record()
        x = rows() * 2
        if rank == 1:
            record()
        float(total(x + 1))
        """,
        says="no divergence: 2 ranks, 1 collective",
    ),
    "on_either_side_of_a_collective": Job(
        JAX,
        """
        initialize()
        x = rows()
        if rank == 0:
            record()
        float(total(x))
        if rank == 1:
            record()
        float(total(x))
        """,
        says="after different numbers of calls",
    ),
    "long_after_the_other": Job(
        MPI,
        """
        time.sleep(10 * rank)
        allranks.record("trace", timeout=12, abort=True)
        comm.Barrier()
        if rank == 1:
            time.sleep(600)  # HERE
        comm.Barrier()
        """,
        "blocked",
    ),
    "with_an_open_receive": Job(
        MPI,
        """
        request = comm.irecv(source=1 - rank)
        record()
        comm.send(1, 1 - rank)
        request.wait()
        """,
    ),
    "before_mpi_has_started": Job(
        "", f"record()\n{MPI}if rank:\n    comm.Barrier()  # HERE\n", "absent", "ended without it"
    ),
    "in_a_thread_that_ends_early": Job(
        MPI,
        """
        def train():
            record()
            for step in range(2 + rank):
                comm.Barrier()  # HERE
        in_thread(train).join()
        time.sleep(600)
        """,
        "absent",
    ),
    "in_a_thread_after_which_the_script_goes_on": Job(
        MPI, "in_thread(lambda: (record(), comm.Barrier())).join()\ntime.sleep(rank)\ncomm.Barrier()"
    ),
    "in_a_thread_under_the_command": Job(
        MPI,
        """
        def train():
            record()
            if rank:
                time.sleep(600)  # HERE
            comm.Barrier()
        in_thread(train).join()
        """,
        "blocked",
        before=(ALLRANKS, "record", "--out", "trace", "--timeout", "2", "--abort"),
    ),
    "an_error_where_calls_cannot_be_paired": Job(
        MPI,
        """
        if rank == 0:
            record()
        comm.bcast(1)
        if rank == 1:
            record()
        comm.Barrier()
        if rank:
            1 / 0  # HERE
        comm.Barrier()
        """,
        "error",
    ),
    "a_hang_where_calls_cannot_be_paired": Job(
        MPI,
        """
        if rank == 0:
            record()
        else:
            record()
        if rank:
            time.sleep(600)
        comm.Barrier()
        """,
        says="after different numbers of calls",
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if index < 3 else exhaustive) for index, name in enumerate(JOBS)]
)
def test_a_job_that_begins_to_record(tmp_path, name):
    job = JOBS[name]
    write(tmp_path, START, job.runtime, job.source)
    words = [*mpiexec(2), *job.before, sys.executable, "job.py", free_address()]
    with launched(tmp_path, [words]) as [process]:
        if job.cause == "none":
            process.wait(100)
            eventually(lambda: has_ended(tmp_path))
        else:
            eventually(lambda: "For the timeline" in log_of(tmp_path))
        report, log = allranks.load(tmp_path / "trace"), log_of(tmp_path)
    assert report.cause == job.cause, f"{report}\n{log}"
    assert job.says in str(report)
    if job.cause == "none":
        assert (process.returncode == 0) == ("allranks" not in log) == ("sleep(600)" not in job.source), log
    else:
        assert f"({job.cause}" in log
        assert "# HERE" in (tmp_path / "job.py").read_text().splitlines()[report.site.line - 1], str(report)


@exhaustive
def test_under_run_the_call_does_nothing(tmp_path):
    write(tmp_path, START, MPI, "record()\ncomm.Barrier()\n")
    result = command("run", "--runtime", "mpi", "job.py", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not (tmp_path / "trace").exists()


@exhaustive
@needs_namespaces
def test_abort_ends_process_1_of_a_container(tmp_path):
    write(tmp_path, START, JAX, "record()\ninitialize()\n")
    words = [*UNSHARE, "--pid", "--fork", "--mount-proc", "env", "PMI_RANK=0", sys.executable, "job.py"]
    with launched(tmp_path, [[*words, free_address()]]) as [process]:
        assert process.wait(100) != 0
    assert "rank 1 never joins" in log_of(tmp_path)
