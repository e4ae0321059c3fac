"""Real ranks for tests. Starting them is the slow part, so a cluster serves as many tests as it survives."""

import ast
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pytest

from allranks import ranges
from allranks.cluster.job import Job
from allranks.cluster.output.screens import Silent
from allranks.cluster.script_jobs import script_job
from allranks.cluster.session import Session
from allranks.cluster.start.options import Options
from allranks.cluster.variables import transfer
from allranks.diagnosis.verdict import diagnose
from allranks.errors import AllranksError
from allranks.frontends.cli.commands.run.once import run_once
from allranks.protocol.channel import LOOPBACK, free_port
from allranks.protocol.checks import Checks
from allranks.report import Report
from allranks.trace.reading.load import load_run

ALLRANKS = str(Path(sys.executable).with_name("allranks"))
JAX_VERSION = [int(part) for part in importlib.metadata.version("jax").split(".")[:2]]
JAX_SETUP = """
import os, signal, threading, time
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
client = jax._src.distributed.global_state.client
rank, size = jax.process_index(), jax.process_count()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
spread = lambda local: jax.make_array_from_process_local_data(rows, np.asarray(local, np.float32))
x = spread([rank + 1.0] * 2)
"""
MPI_SETUP = """
import threading, time
import numpy as np
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
"""
SETUPS = {"jax": JAX_SETUP, "mpi": MPI_SETUP}
_LOAD_CLEAN_SLATE = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("clean_slate", {str(Path(__file__).with_name("clean_slate.py"))!r})
sys.modules["clean_slate"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["clean_slate"])
"""
# Ends a case whose result is right, or has been put right.
_CHECK = "\nimport numpy as np\nnp.testing.assert_allclose(result, expected, rtol=1e-4)\n"


class Ranks:
    """A cluster that runs cells. Their `options` are the fields of `Checks`, and the `ranks` that take part."""

    def __init__(self, options):
        self.session = Session(options)

    def submit(self, source, *, ranks=None, **checks):
        """Start a cell, for which `session.finish()` waits."""
        job = Job(source, f"cell[{self.session.number + 1}]", Checks(**checks), ranks)
        self.session.start_cell(job, Silent())

    def run(self, source, *, timeout=60, **options):
        """Run a cell, and return its report."""
        self.submit(source, timeout=timeout, **options)
        return self.session.finish()

    def healthy(self, source, **options):
        """Run a cell that must have no finding, and return its report."""
        report = self.run(source, **options)
        assert report.cause == "none", str(report)
        return report

    def pull(self, expression):
        return transfer.pull(self.session.ranks, expression)

    def stored_report(self, path):
        """Save the trace, and return the report that its files give on the last cell."""
        cell = load_run(self.session.save(path)).cell(self.session.number)
        return Report(cell, diagnose(cell))


class Pool:
    """Holds at most one cluster, and hands it to one test after another."""

    def __init__(self):
        self.starts = 0
        self._options = None
        self._ranks = None

    def get(self, n, runtime="jax", devices=1, env=None, setup=None):
        """Return such ranks, cleared of what earlier tests left, after a cell of `setup` or the runtime's usual one."""
        options = Options(n, runtime, devices, env or {})
        if options != self._options or not self._make_usable():
            self._start(options)
        if setup is None:
            setup = SETUPS[runtime]
        self._ranks.healthy(f"%clean_slate\n{setup}")
        return self._ranks

    def _start(self, options):
        self.close()
        self.starts += 1
        self._ranks = Ranks(options)
        self._options = options
        self._ranks.healthy(_LOAD_CLEAN_SLATE)

    def _make_usable(self):
        """Free the ranks that are stuck, and return whether all can now run a cell."""
        try:
            self._ranks.session.recover()
        except AllranksError:
            return False
        return True

    def close(self):
        ranks = self._ranks
        if ranks is None:
            return
        self._options = self._ranks = None
        try:
            if kept := os.environ.get("KEEP_TRACES"):  # for tests/stored_verdicts.py
                ranks.session.save(Path(tempfile.mkdtemp(dir=kept)))
        finally:
            ranks.session.stop()


def run_script(path, n, runtime="jax", devices=None, *, timeout=60):
    """Run a script on ranks of its own, as `allranks run` does, and return its report."""
    job = replace(script_job(str(path), []), checks=Checks(timeout=timeout))
    return run_once(Options(n, runtime, devices, for_script=True), job, Silent(), None).report


@dataclass(frozen=True)
class Case:
    """A program whose first line is a JSON header. Its keys are the case's attributes:

    - `runtime`, `ranks`, `devices` and `needs`, a list of packages: where it runs.
    - `timeout` and `nans`: how it is checked.
    - `plain`: what it does without allranks.
    - `cause` and `culprits`: the right verdict, whose site is a line that ends in `# HERE`. With `faulty_from_jax`,
      it is healthy on versions before that one.
    - `says` and `never`: patterns that the verdict must and must not hold. `advice`: words that it must hold.
    - `fixes`: pairs of a wrong text and the right one, as a user who follows the advice would change them. There are
      none for a fault of the machine or the input.
    - `result`: an expression and its value after the fixes, unless the program assigns `result` and `expected`.
    - `spoils`: its ranks can run nothing else afterwards.
    """

    path: Path

    @cached_property
    def _header(self):
        header = {"says": [], "never": [], "timeout": 120, "nans": False, "spoils": False}
        header |= {"faulty_from_jax": [], "result": None, "fixes": []}
        header |= json.loads(self.path.read_text().splitlines()[0].removeprefix("# case:"))
        if header["faulty_from_jax"] > JAX_VERSION:
            header["cause"] = "none"
        return header

    def __getattr__(self, key):
        if key.startswith("_") or key not in self._header:
            raise AttributeError(key)
        return self._header[key]

    @property
    def name(self):
        return self.path.stem

    @property
    def source(self):
        """The program without header, docstring and marks, on which no rule may lean. Lines keep their numbers."""
        text = self.path.read_text()
        end = ast.parse(text).body[0].end_lineno
        lines = [line.removesuffix("  # HERE") for line in text.splitlines()[end:]]
        return "\n" * end + "\n".join(lines) + "\n"

    @property
    def checked_source(self):
        """The source, and for a healthy case also a check of its result."""
        if self.plain == "ok":
            return self.source + _CHECK
        return self.source

    @property
    def fixed_source(self):
        """The source after its fixes, with a check of its result."""
        source = self.source
        for wrong, right in self.fixes:
            assert wrong in source
            source = source.replace(wrong, right)
        if self.result:
            expression, value = self.result
            source += f"\nimport numpy as np\nresult, expected = {expression}, {value}"
        return source + _CHECK

    @property
    def cluster_marks(self):
        """The marks of a test that runs this case on the pool's ranks."""
        marks = [pytest.mark.cluster(self.ranks, self.runtime, self.devices)]
        if self.spoils:
            marks.append(pytest.mark.spoils_cluster)
        return marks

    def skip_unless_installed(self):
        packages = [re.split("[-.]", name)[0] for name in self.needs]
        if self.runtime == "mpi":
            packages.append("mpi4py")
        for package in packages:
            if not importlib.util.find_spec(package):
                pytest.skip(f"{package} is not installed")

    def check(self, report):
        """Assert the cause, the culprits and the site."""
        if self.cause == "none":
            assert (report.cause, report.culprits) == ("none", []), str(report)
            return
        assert (report.cause, report.culprits) == (self.cause, self.culprits), str(report)
        assert report.site, str(report)
        file = self.path.with_name(Path(report.site.file).name)
        if not file.exists():  # a cell, or a copy under another name
            file = self.path
        assert file.read_text().splitlines()[report.site.line - 1].endswith("# HERE"), str(report)

    def check_wording(self, report):
        text = words(report)
        for pattern in self.says:
            assert re.search(pattern, text, re.IGNORECASE), str(report)
        for pattern in self.never:
            assert not re.search(pattern, text, re.IGNORECASE), str(report)


CASES = [Case(path) for path in sorted(Path(__file__).with_name("cases").glob("*.py"))]
CASES_BY_NAME = {case.name: case for case in CASES}


def sample(values, *in_ci):
    """Parameters for a test of which CI runs only the variants `in_ci`. `make accuracy` runs the others."""
    assert all(value in values for value in in_ci)
    params = []
    for value in values:
        marks = [] if value in in_ci else [pytest.mark.exhaustive]
        params.append(pytest.param(value, marks=marks))
    return params


def free_address():
    return f"{LOOPBACK}:{free_port(LOOPBACK)}"


def words(report):
    """A report's text on one line, with single spaces."""
    return " ".join(str(report).split())


def allranks(*arguments, **options):
    """Run the command, with these options of `subprocess.run`."""
    return subprocess.run([ALLRANKS, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)


def break_agents(folder):
    """Return a PYTHONPATH under which a cluster's agents fail at an import."""
    source = "import sys\nif 'allranks.agent.to_cluster' in sys.orig_argv: sys.modules['msgspec'] = None"
    (folder / "sitecustomize.py").write_text(source)
    return str(folder)


def printers(output, start):
    """The ranks that printed a line with this start. A terminal folds only the copies that fall into one batch."""
    ranks = []
    for label in re.findall(rf"\[ranks? ([-, \d]+)\] {re.escape(start)}", output):
        ranks += ranges.parse(label)
    return sorted(ranks)


def eventually(condition, seconds=60):
    """Wait until `condition()` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def interrupt_when(ranks, condition):
    """Interrupt the cell that was submitted as soon as the condition holds, and return its report."""

    def press():
        eventually(condition)
        ranks.session.interrupt()

    threading.Thread(target=press, daemon=True).start()
    return ranks.session.finish()


def has_waited(ranks, seconds):
    """The condition that some rank of the running cell has waited for longer than this."""

    def condition():
        _, verdict = ranks.session.look(ranks.session.number)
        return any(waiting.seconds > seconds for waiting in verdict.waiting)

    return condition
