"""Time whole commands, from their start to the end of their last process."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import run_commands, run_job
from benchmarks.survey.table import best_of
from benchmarks.traces import write_ours
from tests.ranks import ALLRANKS
from tests.recording.jobs import kill, mpiexec

_EMPTY = {"jax": "jax.devices()", "mpi": "from mpi4py import MPI"}
_YIELDING = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}  # for more ranks than cores
_TESTS = """
import pytest

@pytest.mark.allranks(n=2, runtime="mpi")
@pytest.mark.parametrize("number", range({size}))
def test_sum(number):
    from mpi4py import MPI
    assert MPI.COMM_WORLD.allreduce(number) == MPI.COMM_WORLD.size * number
"""
_PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
# At ten times their usual size, these fill the rings.
_RECORDED = {
    "mpi": """
import numpy as np
from mpi4py import MPI
comm, sent, received = MPI.COMM_WORLD, np.ones(1), np.ones(1)
for step in range({size} // 4):
    comm.Allreduce(sent, received)
    MPI.Request.Waitall([comm.Irecv(received, 1 - comm.rank), comm.Isend(sent, 1 - comm.rank)])
""",
    "jax": """
import numpy as np
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
x = jax.make_array_from_process_local_data(rows, np.full(1, jax.process_index(), np.float32))
for step in range({size}):
    x.sum().block_until_ready()
""",
}
_SHARDED = """
import jax, jax.numpy as jnp
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
x = jax.jit(lambda: jnp.linspace(0, 1, 64), out_shardings=rows)()
step = jax.jit(lambda x: jnp.tanh(x + x.mean()))
for _ in range({size}):
    x = step(x).block_until_ready()
"""
_READ_FILES = """
import numpy, pathlib
for path in pathlib.Path("trace").rglob("*"):
    if path.is_file():
        path.read_bytes()
"""
_READ_LINES = "import numpy, sys\nfor line in open(sys.argv[1]): pass"
_TRACEBACK = '3: Traceback (most recent call last):\n3:   File "train.py", line 4, in <module>\n3: KeyError\n'
_VIEWS = {"--json": "verdict.json", "--html": "page.html", "--perfetto": "perfetto.json"}
_LOOP = """
import time
from mpi4py import MPI
def main():
    for step in range(10_000):
        time.sleep(0.1)
        MPI.COMM_WORLD.Barrier()
print(flush=True)
main()
"""


def measure(table):
    for part in (_empty_scripts, _test_suites, _reports_on_traces, _diff, _reports_on_logs, _peek):
        part(table)


def _add(table, label, sizes, plain, ours, tries=2, plain_tries=2):
    """Add a row, if it is wanted. `plain` and `ours` take a size, and return a `Usage`."""
    if not table.wants(label):
        return
    with table.attempt(label):
        table.add(label, _costs(plain, sizes, plain_tries), _costs(ours, sizes, tries))


@functools.cache  # rows share their counterparts
def _costs(variant, sizes, tries):
    usual, *larger = (functools.partial(variant, size) for size in sizes)
    return [best_of(tries, usual), *(best_of(1, each) for each in larger)]


def _empty_scripts(table):
    @functools.cache
    def job(runtime, way, *flags):
        return lambda size: run_job(_EMPTY[runtime], way, runtime, size=size, flags=flags, env=_YIELDING)

    def doctor(size):
        return run_commands([[ALLRANKS, "doctor", "-n", size]])

    for way in ("record", "run"):
        _add(table, f"an empty script of mpi, {way}", (2, 20), job("mpi", "plain"), job("mpi", way))
        _add(table, f"an empty script of jax, {way}", (2,), job("jax", "plain"), job("jax", way))
    _add(table, "--repeat 2 [one run], run", (2,), job("mpi", "run"), job("mpi", "run", "--repeat", 2), tries=1)
    _add(table, "doctor [an empty script]", (2,), job("jax", "run"), doctor, tries=1)


def _test_suites(table):
    def suite(source, *command):
        def run(size):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "test_it.py").write_text(source.format(size=size))
                return run_commands([command], folder)

        return run

    unmarked, without_plugin = _TESTS.replace("@pytest.mark.allranks", "# "), [*_PYTEST, "-p", "no:allranks"]
    under_mpiexec, marked = suite(unmarked, *mpiexec(2), *without_plugin), suite(_TESTS, *_PYTEST)
    _add(table, "marked tests [mpiexec pytest], test", (20, 200), under_mpiexec, marked, tries=1, plain_tries=1)
    plain, with_plugin = suite(unmarked, *without_plugin), suite(unmarked, *_PYTEST)
    _add(table, "unmarked tests [without the plugin], test", (50, 500), plain, with_plugin)


def _reports_on_traces(table):
    def recorded(runtime):
        return lambda folder, size: run_job(_RECORDED[runtime].format(size=size), "record", runtime, folder=folder)

    _reports(table, "MPI calls", 7000, recorded("mpi"))
    _reports(table, "launches", 1000, recorded("jax"))
    _reports(table, "many ranks", 50, lambda folder, size: write_ours(folder / "trace", size, 500), status=1)


def _reports(table, subject, usual_size, write_trace, status=0):
    with tempfile.TemporaryDirectory() as scratch:

        @functools.cache
        def folder_for(size):
            folder = Path(scratch, str(size))
            folder.mkdir()
            write_trace(folder, size)
            return folder

        def read(size):
            return run_commands([[sys.executable, "-c", _READ_FILES]], folder_for(size))

        def report(size, flags=()):
            return run_commands([[ALLRANKS, "report", "trace", *flags]], folder_for(size), status=status)

        sizes = (usual_size, 10 * usual_size)
        _add(table, f"report on {subject} [NumPy reads the files]", sizes, read, report)
        for flags in _VIEWS.items():
            with_view = functools.partial(report, flags=flags)
            _add(table, f"report {flags[0]} on {subject} [report]", sizes, report, with_view, tries=1)


def _diff(table):
    with tempfile.TemporaryDirectory() as scratch:

        @functools.cache
        def command(*words):
            def run(size):
                Path(scratch, "job.py").write_text(_SHARDED.format(size=size))
                return run_commands([[ALLRANKS, *(word.format(size=size) for word in words)]], scratch)

            return run

        sizes, trace = (50, 500), "trace-{size}"
        one_run = command("run", "job.py", "--numbers", "--out", trace)
        _add(table, "diff of a script [one run]", sizes, one_run, command("diff", "job.py"), tries=1, plain_tries=1)
        label = "diff of two traces [report]"
        if table.wants(label):
            _costs(one_run, sizes, 1)  # which writes them
            _add(table, label, sizes, command("report", trace), command("diff", trace, trace), tries=1, plain_tries=1)


def _reports_on_logs(table):
    with tempfile.TemporaryDirectory() as scratch:

        @functools.cache
        def log_of(megabytes):
            path = Path(scratch, f"{megabytes}.log")
            with path.open("w") as log:
                for line in range(megabytes * 20_000):
                    log.write(f"{line % 8}: 2025-01-02 03:04:05 step {line // 8:7} loss 0.23456\n")
                log.write(_TRACEBACK)
            return path

        def read(megabytes):
            return run_commands([[sys.executable, "-c", _READ_LINES, log_of(megabytes)]])

        def report(megabytes):
            return run_commands([[ALLRANKS, "report", log_of(megabytes)]], status=1)

        _add(table, "report on a log [Python reads the lines]", (5, 50), read, report)


def _peek(table):
    def watch(*command):
        def run(size):
            with _running_job(size) as pid, tempfile.TemporaryDirectory() as folder:
                return run_commands([[*command, pid]], folder)

        return run

    py_spy = [Path(sys.executable).with_name("py-spy"), "record", "--duration", 2, "--rate", 10, "--output", "out.svg"]
    sample = functools.cache(watch(*py_spy, "--idle", "--subprocesses", "--pid"))

    def sampling(size):
        return sample(2)  # it takes its 2 s whatever the size

    _add(table, "peek [py-spy for 2 s]", (2, 20), sampling, watch(ALLRANKS, "peek"), tries=1, plain_tries=1)


@contextlib.contextmanager
def _running_job(size):
    command = [*mpiexec(size), "-genv", "FI_TCP_IFACE", "lo", "-genv", *_YIELDING, "1", sys.executable, "-c", _LOOP]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as job:
        try:
            for _ in range(size):
                job.stdout.readline()
            yield job.pid
        finally:
            kill([job])
