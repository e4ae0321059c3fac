"""An IPython shell with the magics loaded, in a process of its own, so that it can run on another host."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

# Three cells for two JAX ranks, whose values sum to 3.
SETUP = """%%allranks
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
rank = jax.process_index()
rows = NamedSharding(Mesh(np.array(jax.devices()), "rows"), P("rows"))
x = jax.make_array_from_process_local_data(rows, np.full(1, rank + 1.0))
total = jax.jit(lambda x: x.sum())
"""
FAULTY = """%%allranks --out report
if rank == 1:
    print("total", float(total(x)))
"""
FIXED = """%%allranks --out report
print("total", float(total(x)))
"""


def until(condition: Callable[[], Any], seconds: float = 60) -> Any:
    """Wait for something that another process does, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


class Result(NamedTuple):
    error: str  # as IPython shows it; empty if the cell passed
    output: str
    report: dict[str, Any]  # the JSON of the Report that `--out report` stored

    @property
    def verdict(self) -> tuple[str, list[int], int | None]:
        return self.report["cause"], self.report["culprits"], (self.report["site"] or {}).get("line")


class Notebook(contextlib.AbstractContextManager):
    def __init__(self, python: Sequence[str] = (sys.executable,), **popen: Any) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._cell_began = 0
        command = [*python, "-u", "-c", Path(__file__).read_text()]  # as text, for a user who cannot read this file
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(command, text=True, **pipes, **popen)

    @property
    def output(self) -> str:
        """Of the latest cell, so far."""
        return os.pread(self._log.fileno(), 1 << 20, self._cell_began).decode()

    def submit(self, source: str) -> None:
        self._cell_began = os.fstat(self._log.fileno()).st_size
        print(json.dumps(source), file=self._process.stdin, flush=True)

    def result(self) -> Result:
        reply = self._process.stdout.readline()
        print(self.output)  # pytest shows it if the test fails
        return Result(output=self.output, **json.loads(reply))

    def attempt(self, source: str) -> Result:
        self.submit(source)
        return self.result()

    def run(self, source: str) -> Result:
        result = self.attempt(source)
        assert not result.error, result.error
        return result

    def interrupt(self) -> None:
        self._shell().send_signal(signal.SIGINT)

    def kill(self) -> None:
        self._shell().kill()

    def _shell(self) -> psutil.Process:
        process = psutil.Process(self._process.pid)
        return process.children()[0] if process.name() == "nsenter" else process

    def __exit__(self, *exception: object) -> None:
        with self._log, self._process:
            try:
                self._process.communicate(timeout=0 if exception[0] else 30)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(psutil.Error, IndexError):
                    self.kill()


def serve() -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    from allranks.report import as_json

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits "ignore"
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
        shell.run_line_magic("load_ext", "allranks")
        for line in sys.stdin:
            error = shell.run_cell(json.loads(line), store_history=True).error_in_exec
            report = shell.user_ns.pop("report", None)
            reply = {"error": f"{type(error).__name__}: {error}" if error else "", "report": report and as_json(report)}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
