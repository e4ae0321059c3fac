"""`allranks run --repeat` finds the races in programs/, and leaves their corrected twins alone."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

import allranks
from allranks.frontends.cli import main as cli
from allranks.frontends.cli.commands.run.hunt import with_seed
from allranks.rank.probes.delays.schedule import hash_seed, seed_of_run
from tests.ranks import ALLRANKS, eventually

PROGRAMS = Path(__file__).with_name("programs")
UNDER_MPI = ["--runtime", "mpi"]
RACES = {
    "file_jax": ([], "absent"),
    "file_mpi": (UNDER_MPI, "absent"),
    "set_order": ([], "order"),
    "wildcard": ([*UNDER_MPI, "-n", 3], "error"),
}


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.chdir(tmp_path)


def run(*words):
    """With a limit that 20 runs fit in."""
    return subprocess.run([ALLRANKS, "run", *map(str, words)], capture_output=True, text=True, timeout=800)


@pytest.mark.slow
def test_a_hunt_stops_at_the_finding_and_its_command_repeats_it():
    source = "import os, sys\nprint('hash seed', os.environ['PYTHONHASHSEED'], sys.argv[1:])\n"
    Path("my job.py").write_text(source + (PROGRAMS / "file_mpi.py").read_text())
    first, second = 3, seed_of_run(3, 1)
    arguments = ["it's", "--seed", "$HOME"]
    flags = [*UNDER_MPI, "--json", "-", "--out", "trace"]
    hunt = run("--repeat=20", "my job.py", "--seed", first, *flags, "--", *arguments)
    verdict = json.loads(hunt.stdout)
    assert (hunt.returncode, verdict["cause"]) == (1, "absent"), hunt.stderr
    assert re.findall(r"^run (\d+) of 20: seed (\d+)", hunt.stderr, re.M) == [("1", str(first)), ("2", str(second))]
    assert "Run 2 of 20 failed, after 1 clean run.\nRank 0 was made late:" in hunt.stderr
    assert "s before the file access at my job.py:" in hunt.stderr
    printed = [line for line in hunt.stderr.splitlines() if re.match(r"\[rank.*hash seed", line)]
    assert sorted(printed) == [f"[rank {rank}] hash seed {hash_seed(second, rank)} {arguments}" for rank in (0, 1)]
    assert allranks.load("trace").summary == verdict["summary"]

    again = subprocess.run(hunt.stderr.splitlines()[-1], shell=True, capture_output=True, text=True, timeout=200)
    assert (again.returncode, json.loads(again.stdout)["summary"]) == (1, verdict["summary"])
    assert again.stderr.partition("was made late")[2] == hunt.stderr.partition("was made late")[2]
    assert all(line in again.stderr for line in printed)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("set_order", 1),
        pytest.param("wildcard", 3000010, marks=pytest.mark.slow),
        pytest.param("file_jax", 0, marks=pytest.mark.exhaustive),
    ],
)
def test_a_known_seed_finds_the_race_at_once(name, seed):
    flags, cause = RACES[name]
    result = run(PROGRAMS / f"{name}.py", *flags, "--repeat", 20, "--seed", seed, "--json", "-")
    assert (result.returncode, json.loads(result.stdout)["cause"]) == (1, cause), result.stderr
    assert "Run 1 of 20 failed." in result.stderr
    assert "may fail in every run" in result.stderr


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("name", RACES)
def test_each_race_is_found_within_twenty_runs(name, seed):
    flags, cause = RACES[name]
    result = run(PROGRAMS / f"{name}.py", *flags, "--repeat", 20, "--seed", seed, "--json", "-")
    assert (result.returncode, json.loads(result.stdout)["cause"]) == (1, cause), result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["file_jax", "file_mpi", "wildcard"])
def test_a_plain_run_does_not_show_the_race(name):
    result = run(PROGRAMS / f"{name}.py", *RACES[name][0])
    assert result.returncode == 0, result.stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "flags", "seed", "runs"),
    [
        pytest.param("corrected_jax", [], 0, 1, marks=pytest.mark.exhaustive),
        pytest.param("corrected_mpi", [*UNDER_MPI, "-n", 3], 3000010, 2, marks=pytest.mark.exhaustive),
        pytest.param("corrected_jax", [], 1, 20, marks=pytest.mark.exhaustive),
        pytest.param("corrected_mpi", [*UNDER_MPI, "-n", 3], 1, 20, marks=pytest.mark.exhaustive),
    ],
)
def test_the_corrected_twins_stay_clean(name, flags, seed, runs):
    result = run(PROGRAMS / f"{name}.py", *flags, "--repeat", runs, "--seed", seed, "--out", "trace")
    last_line = f"All {runs} runs were clean." if runs > 1 else "1 run was clean."
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, last_line), result.stdout
    assert len(re.findall(r"^\[ranks? 0\S* (largest|ranks that saw it)", result.stdout, re.M)) == 1
    assert allranks.load("trace").cause == "none"


@pytest.mark.slow
def test_delays_do_not_count_against_a_short_timeout_and_a_fixed_hash_seed_stays(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "11")
    Path("job.py").write_text(
        "import os\nfrom mpi4py import MPI\nprint('hash seed', os.environ['PYTHONHASHSEED'])\n"
        "for _ in range(400):\n    MPI.COMM_SELF.Barrier()\n    os.path.exists('file')\n"
        "for _ in range(20):\n    MPI.COMM_WORLD.Barrier()\nraise ValueError('the end')\n"
    )
    result = run("job.py", *UNDER_MPI, "--seed", 0, "--timeout", 0.1)
    assert "ranks 0-1 raised ValueError: the end" in result.stdout
    assert "Rank 0 was made late" in result.stdout
    assert set(re.findall(r"\] hash seed (\w+)", result.stdout)) == {"11"}
    assert "The hash seed does not vary" in result.stderr
    assert result.stdout.splitlines()[-1].startswith("  PYTHONHASHSEED=11 ")


@pytest.mark.slow
def test_ctrl_c_says_how_far_the_hunt_came(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    Path("job.py").write_text(
        "import os, time\nif os.path.exists('first'):\n    print('second run')\n    os.mkdir('second')\n"
        "    time.sleep(600)\nos.mkdir('first')\n"
    )
    command = [ALLRANKS, "run", "job.py", "-n", "1", "--repeat", "5", "--seed", "3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as hunt:
        try:
            eventually(lambda: os.path.exists("second"), 120)
        finally:
            hunt.send_signal(signal.SIGINT)
        output, progress = hunt.communicate(timeout=60)
    assert hunt.returncode == 130
    assert "each rank has another hash seed" in progress
    assert "[rank 0] second run" in output
    assert "Interrupted in run 2 of 5, after 1 clean run." in output
    assert output.endswith(f"run job.py -n 1 --seed {seed_of_run(3, 1)}\n")


@pytest.mark.parametrize(
    ("flag", "value", "least"),
    [("--repeat", "0", 1), ("--repeat", "2.5", 1), ("--repeat", "many", 1), ("--seed", "-1", 0), ("--seed", "", 0)],
)
def test_a_wrong_number_is_refused(capsys, flag, value, least):
    assert cli.main(["run", "job.py", flag, value]) == 2
    assert f"argument {flag}: {value!r} is not a whole number of {least} or more" in capsys.readouterr().err


def test_the_command_keeps_a_module_and_the_way_allranks_was_called(monkeypatch):
    monkeypatch.setattr("sys.argv", ["/lib/allranks/__main__.py"])
    monkeypatch.setattr("sys.orig_argv", ["my env/python"])
    command = with_seed(["--verbose", "run", "--seed=4", "-m", "lab", "--repeat", "9", "--nans"], [], 5)
    assert command == "'my env/python' -m allranks --verbose run -m lab --nans --seed 5"


def test_the_command_leaves_the_results_of_the_failed_run_alone(monkeypatch):
    monkeypatch.setattr("sys.argv", ["pytest"])
    results = ["--out", "trace", "--json=verdict.json", "--html", "report.html", "--perfetto", "timeline.json"]
    command = with_seed(["run", "job.py", *results, "--repeat", "9", "-n", "3"], ["--out", "model"], 5)
    assert command == "allranks run job.py -n 3 --seed 5 -- --out model"
