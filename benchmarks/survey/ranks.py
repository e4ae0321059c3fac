"""Have one job for each way in do all workloads, while we time them from outside."""

import contextlib
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import nbformat

from benchmarks.measuring import job_commands, run_commands
from benchmarks.survey.table import Cost, best_of, cost_of
from benchmarks.survey.workloads.sizes import SIZES

_WAYS = ("record", "run", "cell", "test")
_FLAGS = ("--no-guard --no-values", "--nans", "--deep", "--numbers")
# The workloads that are done once more under each of those.
_WITH_FLAGS = {
    "jax": ("launches", "leaves", "eager_operations", "compilations"),
    "mpi": ("mpi_collectives", "mpi4jax_loop"),
}
_EXIT = "exit after the workloads"
_TEST = """
import pytest

@pytest.mark.allranks(n=2, runtime={runtime!r})
def test_workloads():
    {source}
"""


def measure(table):
    for runtime, sizes in SIZES.items():
        plan = _plan(table, runtime)
        if not plan:
            continue
        needed = set().union(*plan.values())
        plain = _costs(runtime, "plain", [name for name in sizes if name in needed])
        for way, names in plan.items():
            with table.attempt(f"the workloads of {runtime}, {way}"):
                ours = _costs(runtime, way, names)
                for name in names:
                    table.add(_label(name, way), plain[name], ours[name])
                if way in _WAYS:
                    table.add(f"{_EXIT} of {runtime}, {way}", plain[_EXIT], ours[_EXIT])


def _plan(table, runtime):
    """Return the workloads that the table wants, by way in."""
    offered = dict.fromkeys(_WAYS, SIZES[runtime])
    for flag in _FLAGS:
        offered[f"run {flag}"] = _WITH_FLAGS[runtime]
    plan = {}
    for way, names in offered.items():
        labels = {name: _label(name, way) for name in names}
        if wanted := [name for name, label in labels.items() if table.wants(label)]:
            plan[way] = wanted
    return plan


def _label(name, way):
    return f"{name.replace('_', ' ')}, {way}"


def _costs(runtime, way, names):
    """Start a job, and return by workload its costs at both sizes."""
    costs, finished_at = {}, None

    def conduct(family):
        nonlocal finished_at
        with contextlib.closing(_Conductor(server, family)) as conductor:
            for name in names:
                size = SIZES[runtime][name]
                costs[name] = [conductor.best_of(2, name, size), conductor.best_of(1, name, 10 * size)]
        finished_at = time.perf_counter()

    with tempfile.TemporaryDirectory() as scratch, socket.socket(socket.AF_UNIX) as server:
        folder = Path(scratch)
        shutil.copytree(Path(__file__).with_name("workloads"), folder, dirs_exist_ok=True)
        server.bind(str(folder / "conductor"))
        server.listen()
        server.settimeout(120)
        commands = _commands(folder, runtime, *way.split())
        began = time.perf_counter()
        usage = run_commands(commands, folder, meanwhile=conduct)
    costs[_EXIT] = [Cost(began + usage.seconds - finished_at)]
    return costs


def _commands(folder, runtime, way, *flags):
    source = f"import serving, with_{runtime}; serving.serve(with_{runtime})"
    if way == "test":
        (folder / "test_job.py").write_text(_TEST.format(runtime=runtime, source=source))
        return [[sys.executable, "-m", "pytest", "test_job.py"]]
    if way == "cell":
        cells = ["%load_ext allranks", f"%ranks start 2 --runtime {runtime}", f"%%allranks\n{source}"]
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        nbformat.write(notebook, folder / "job.ipynb")
        return [[Path(sys.executable).with_name("jupyter-execute"), "job.ipynb"]]
    return job_commands(folder, source, way, runtime, flags=flags)


class _Conductor:
    """Our end of `workloads/serving.py`, for two ranks."""

    def __init__(self, server, family):
        self._links = [server.accept()[0].makefile("rw") for _ in range(2)]
        self._family = family

    def best_of(self, tries, name, size):
        def once():
            self._order(f"{name} {size}")
            return cost_of(lambda: self._order("go"), self._family)

        return best_of(tries, once)

    def _order(self, line):
        for link in self._links:
            print(line, file=link, flush=True)
        for link in self._links:
            assert link.readline(), f"a rank has ended at the order {line!r}"

    def close(self):
        for link in self._links:
            link.close()
