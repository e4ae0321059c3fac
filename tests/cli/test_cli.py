"""The `allranks` command: its subcommands, flags and exit statuses."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from allranks.frontends.cli.main import main
from tests.ranks import allranks, printers

STORED = Path(__file__).parents[1] / "trace" / "format-1"


def test_the_demo_prints_the_verdict_that_the_readme_shows_and_writes_its_page(tmp_path):
    result = allranks("demo", cwd=tmp_path)
    blocks = re.findall(r"```text\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.S)
    [shown] = [block for block in blocks if "jnp.max(field)" in block]
    assert result.returncode == 0
    # The README has the set-up and the loop in one cell.
    assert re.sub(r"In\[2\]:(\d+)", lambda line: f"mistake:{int(line[1]) - 12}", shown) in result.stdout
    assert "jnp.max(field)" in (tmp_path / "allranks-demo.html").read_text()


def test_run_passes_arguments_keeps_stdout_for_json_and_stores_a_trace_with_the_same_verdict(tmp_path):
    (tmp_path / "helper.py").write_text("def load(name):\n    raise KeyError(name)\n")
    (tmp_path / "job.py").write_text(
        "import sys, jax, helper\nprint(__name__, sys.argv)\nif jax.process_index(): helper.load(sys.argv[1])\n"
    )
    result = allranks("run", "job.py", "--json", "-", "--out", "trace", "--", "--n", "a b", cwd=tmp_path)
    verdict = json.loads(result.stdout)
    assert result.returncode == 1
    assert printers(result.stderr, "__main__ ['job.py', '--n', 'a b']") == [0, 1]
    assert (verdict["cause"], verdict["culprits"]) == ("error", [1])
    assert verdict["site"] == {"file": str(tmp_path / "helper.py"), "line": 2}
    assert json.loads(allranks("report", "trace", "--json", "-", cwd=tmp_path).stdout) == verdict


def test_version():
    result = allranks("--version")
    assert (result.returncode, result.stdout) == (0, f"allranks {metadata.version('allranks')}\n")


# Each of our four kinds of process meets an error that it survives.
MISCHIEF = """
import os, signal, socket, sys, time
import psutil

servers = [each.raddr for each in psutil.Process().net_connections()]  # the command's and the hub's
import jax

def knock(address):
    with socket.create_connection(tuple(address)) as sock:
        sock.shutdown(socket.SHUT_WR)
        while sock.recv(100):
            pass

class Unflushable:
    def flush(self):
        raise RuntimeError("no flushing")

if jax.process_index() == 0:
    for address in servers:
        knock(address)
    sys.stdout = Unflushable()
else:
    os.kill(os.getppid(), signal.SIGKILL)  # its keeper, which takes the rank with it
    time.sleep(600)
"""


@pytest.mark.parametrize("words", [["--verbose", "run"], pytest.param(["run"], marks=pytest.mark.exhaustive)])
def test_verbose_shows_the_errors_that_each_process_survives(tmp_path, words):
    (tmp_path / "job.py").write_text(MISCHIEF)
    result = allranks(*words, "job.py", "--", "--verbose", cwd=tmp_path)
    assert "(crash" in result.stdout
    expected = [
        r"\] channel: could not authenticate a connection",
        "the hub, in channel: could not authenticate a connection",
        r"rank 0, in pipes: could not flush the cell's output\n(.*\n)+RuntimeError: no flushing",
        "the agent of rank 1, in watch: could not hear the exit status from the keeper",
    ]
    assert [bool(re.search(line, result.stderr)) for line in expected] == ["--verbose" in words] * 4, result.stderr


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"]])
@pytest.mark.parametrize(("before", "after"), [([], []), (["--verbose"], []), ([], ["--verbose"])])
def test_record_takes_verbose_before_the_script_and_leaves_the_scripts_own(tmp_path, before, after, program):
    (tmp_path / "job.py").write_text(
        "import sys, allranks.verbose\nprint(sys.argv[1:], allranks.verbose.logger.disabled)\n"
    )
    own = ["--verbose", "--version", "--ver"]
    result = allranks(*before, "record", *after, "--out", "trace", *program, *own, cwd=tmp_path)
    assert result.stdout == f"{own} {not (before or after)}\n"


def test_a_terminal_that_cannot_encode_the_output_costs_neither_a_rank_nor_the_verdict(tmp_path):
    (tmp_path / "job.py").write_text("print('ψ\\n' * 50_000)\nraise ValueError('ψ')\n")
    result = allranks("run", "job.py", "-n", 1, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.stdout.count("[rank 0] \\u03c8\n") == 50_000
    assert "rank 0 raised ValueError: \\u03c8" in result.stdout


def test_report_writes_a_page_and_a_perfetto_trace(tmp_path):
    result = allranks("report", STORED / "mpi", "--html", "page.html", "--perfetto", "trace.json", cwd=tmp_path)
    assert result.returncode == 1
    assert "another order" in (tmp_path / "page.html").read_text()
    assert any(
        "Allreduce" in event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    )


@pytest.mark.slow
def test_the_doctor_passes_a_sound_machine():
    result = allranks("doctor")
    assert result.returncode == 0
    assert "All 20 checks passed" in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "job.py", "--timeut", "3"], "unrecognized arguments: --timeut"),
        (["run", "job.py", "--timeout", "soon"], "'soon' is not a positive number of seconds"),
        (["run", "job.py", "-n", "0"], "must be from 1 to 1024"),
        (["run", "job.py", "--json", "no/where.json"], "Cannot write no/where.json"),
        (["run", "job.py", "--html", "-"], "only --json can write to stdout"),
        (["run", "job.py", "--out", "job.py/trace"], "job.py is not a writable folder"),
        (["run", "missing.py"], "Cannot read missing.py: No such file"),
        (["report", "missing"], "missing does not exist"),
        (["report", "."], ". holds no trace"),
        (["report", "job.py"], "job.py"),
        ([], "the following arguments are required: COMMAND"),
    ],
)
def test_a_wrong_call_exits_2_with_one_message(tmp_path, monkeypatch, capsys, words, message):
    (tmp_path / "job.py").write_text("print('hello')\n")
    monkeypatch.chdir(tmp_path)
    status = main(words)
    stdout, stderr = capsys.readouterr()
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr


@pytest.mark.parametrize(
    ("program", "message"),
    [(["missing.py"], "Cannot read missing.py: No such file"), (["-m", "missing"], "There is no module named missing")],
)
def test_record_exits_2_with_one_message_if_there_is_no_such_program(tmp_path, program, message):
    result = allranks("record", "--out", "trace", *program, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_the_parser_of_all_subcommands_imports_nothing_heavy():
    """`record` builds it inside the user's job."""
    code = "import sys; from allranks.frontends.cli.main import parser; parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    heavy = {"numpy", "jax", "IPython", "psutil", "allranks.cluster", "allranks.diagnosis", "allranks.report"}
    assert "allranks.frontends.cli.commands.record" in loaded
    assert heavy.isdisjoint(loaded)
