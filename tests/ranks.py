"""Real ranks for tests. Starting them is the slow part, so a cluster serves as many tests as it survives."""

import ast
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from allranks import ranges
from allranks.cluster.output.screens import Silent
from allranks.cluster.session import Job, Session
from allranks.cluster.start.options import Options
from allranks.cluster.variables import transfer
from allranks.errors import AllranksError
from allranks.protocol.checks import Checks
from allranks.protocol.engine import Script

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


class Ranks:
    def __init__(self, options):
        self.session = Session(options)

    def run(self, source, *, timeout=60, **options):
        self.submit(source, timeout=timeout, **options)
        return self.session.finish()

    def run_script(self, path, **options):
        """As a whole program, but on these engines, which spares the start of fresh ranks."""
        self.healthy(f"import sys; sys.argv = [__file__ := {str(path)!r}]; sys.path.insert(0, {str(path.parent)!r})")
        job = Job(path.read_text(), str(path), Checks(**options), script=Script([str(path)], str(path)))
        self.session.start_cell(job, Silent())
        return self.session.finish()

    def submit(self, source, **options):
        members = options.pop("ranks", None)
        self.session.start_cell(Job(source, f"cell[{self.session.number + 1}]", Checks(**options), members), Silent())

    def healthy(self, source, **options):
        report = self.run(source, **options)
        assert report.cause == "none", str(report)
        return report

    def pull(self, expression):
        return transfer.pull(self.session.ranks, expression)


class Pool:
    def __init__(self):
        self._options = self._ranks = None

    def get(self, n, runtime="jax", devices=1, env=None, setup=None):
        options = Options(n, runtime, devices, env or {})
        if self._ranks and options == self._options and self._ranks.session.trouble():
            try:
                self._ranks.session.recover()
            except AllranksError:
                self.close()
        if self._ranks is None or options != self._options:
            self.close()
            self._options, self._ranks = options, Ranks(options)
        self._ranks.healthy("%reset -f\n" + ({"jax": JAX_SETUP, "mpi": MPI_SETUP}[runtime] if setup is None else setup))
        return self._ranks

    def close(self):
        if self._ranks:
            if folder := os.environ.get("KEEP_TRACES"):  # for tests/stored_verdicts.py
                self._ranks.session.save(Path(tempfile.mkdtemp(dir=folder)))
            self._ranks.session.stop()
        self._ranks = None


@dataclass(frozen=True)
class Case:
    """A program whose first line is a JSON header with the right verdict. `# HERE` marks where `site` may be.

    The header's `says` and `never` are patterns that the verdict must and must not hold.
    """

    path: Path

    def __getattr__(self, key):
        header = {"says": [], "never": [], "timeout": 120, "nans": False}
        header |= json.loads(self.path.read_text().splitlines()[0].removeprefix("# case:"))
        if key not in header:
            raise AttributeError(key)
        return "none" if key == "cause" and header.get("faulty_from_jax", []) > JAX_VERSION else header[key]

    @property
    def name(self):
        return self.path.stem

    @property
    def source(self):
        """Without header, docstring and marks, so that no rule can lean on them."""
        text = self.path.read_text()
        end = ast.parse(text).body[0].end_lineno
        return "\n" * end + "\n".join(line.removesuffix("  # HERE") for line in text.splitlines()[end:]) + "\n"

    def check(self, report):
        assert (report.cause, report.culprits) == (self.cause, self.culprits if report.findings else []), str(report)
        if report.findings:
            assert report.site, str(report)
            module = self.path.with_name(Path(report.site.file).name)
            lines = (module if module.exists() else self.path).read_text().splitlines()
            assert lines[report.site.line - 1].endswith("# HERE"), str(report)

    def check_wording(self, report):
        text = words(report)
        assert [pattern for pattern in self.says if not re.search(pattern, text, re.IGNORECASE)] == [], str(report)
        assert [pattern for pattern in self.never if re.search(pattern, text, re.IGNORECASE)] == [], str(report)


CASES = [Case(path) for path in sorted(Path(__file__).with_name("cases").glob("*.py"))]


def words(report):
    return " ".join(str(report).split())


def allranks(*arguments, **options):
    return subprocess.run([ALLRANKS, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)


def printers(output, start):
    """The ranks that printed a line with this start. A terminal folds only the copies that fall into one batch."""
    labels = re.findall(rf"\[ranks? ([-, \d]+)\] {re.escape(start)}", output)
    return sorted(rank for label in labels for rank in ranges.parse(label))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def interrupt_when(ranks, condition):
    def press():
        eventually(condition)
        ranks.session.interrupt()

    threading.Thread(target=press, daemon=True).start()
    return ranks.session.finish()


def has_waited(ranks, seconds):
    return lambda: any(w.seconds > seconds for w in ranks.session.look(ranks.session.number)[1].waiting)
