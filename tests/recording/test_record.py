"""`allranks record` on real jobs: its log, `--abort`, and what the program keeps of its own."""

import shutil
import signal
import subprocess
import time

import pytest

import allranks
from allranks.trace.layout import MAX_FILE_SIZE
from tests.ranks import ALLRANKS, CASES_BY_NAME, eventually
from tests.ranks import allranks as command
from tests.recording.jobs import kill, log_of, recorded, report_so_far


def test_a_healthy_job_ends_as_usual_and_gets_no_finding(tmp_path):
    case = CASES_BY_NAME["healthy_pmap_pmean"]
    with recorded(tmp_path, case.checked_source, case.ranks, devices=case.devices, flags=["--abort"]) as jobs:
        assert [job.wait(100) for job in jobs] == [0, 0]
    assert "allranks" not in log_of(tmp_path)
    report = allranks.load(tmp_path / "trace")
    assert report.summary.startswith("no divergence: 2 ranks")


@pytest.mark.slow
def test_a_hang_is_logged_once_can_be_read_meanwhile_and_survives_sigkill(tmp_path):
    case = CASES_BY_NAME["prefetch_queue_starves"]
    with recorded(tmp_path, case.source, 2, flags=["--timeout", 2]) as jobs:
        eventually(lambda: "For the timeline" in log_of(tmp_path))
        case.check(allranks.load(tmp_path / "trace"))
        kill(jobs)
    assert log_of(tmp_path).count("rank 1 stays in host code") == 1
    (tmp_path / "job.py").unlink()
    report = allranks.load(shutil.move(tmp_path / "trace", tmp_path / "elsewhere"))
    case.check(report)
    assert "local = ready.get()" in str(report)


@pytest.mark.slow
def test_abort_ends_the_job_and_a_second_run_does_not_mix_with_it(tmp_path):
    hang = "from mpi4py import MPI\nif MPI.COMM_WORLD.rank: MPI.COMM_WORLD.Barrier()\n"
    with recorded(tmp_path, hang, 3, "mpi", flags=["--timeout", 1, "--abort"]) as [job]:
        assert job.wait(100) != 0
    [first] = (tmp_path / "trace").iterdir()
    with recorded(tmp_path, hang.replace("if MPI.COMM_WORLD.rank: ", ""), 2, "mpi") as [job]:
        assert job.wait(100) == 0
    assert (allranks.load(first).cause, allranks.load(first).culprits) == ("absent", [0])
    assert allranks.load(tmp_path / "trace").summary == "no divergence: 2 ranks, 1 collective, 0 compiles"


@pytest.mark.exhaustive
def test_a_hang_whose_trace_is_past_the_limit_is_still_logged_and_ended(tmp_path):
    hang = "from mpi4py import MPI\nimport time\nMPI.COMM_WORLD.Barrier() if MPI.COMM_WORLD.rank else time.sleep(600)\n"
    with recorded(tmp_path, hang, 2, "mpi", flags=["--timeout", 1, "--abort"]) as [job]:
        home = eventually(lambda: next(tmp_path.glob("trace/*/rank-*"), None))
        with (home / "deep.ring").open("wb") as file:
            file.truncate(MAX_FILE_SIZE + 1)
        # As if the agent of the sleeping rank came first in every turn of two seconds.
        for turn in range(60):
            (home.parent / f".turn-{int(time.time() / 2) + turn}").touch()
        assert job.wait(100) != 0
    assert log_of(tmp_path).count("there is no verdict. The trace in") == 1


@pytest.mark.slow
def test_a_job_whose_values_differ_is_told_so_in_a_pause_and_is_not_ended(tmp_path):
    source = CASES_BY_NAME["learning_rate_differs"].source
    source += "import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)\nprint('went on')\n"
    with recorded(tmp_path, source, 3, flags=["--timeout", 2, "--abort"]) as jobs:
        eventually(lambda: "lr = 0.5" in log_of(tmp_path))
        # An order to abort would come with the verdict, and no agent would take another turn to judge.
        [run] = (tmp_path / "trace").iterdir()
        turns = set(run.glob(".turn-*"))
        eventually(lambda: set(run.glob(".turn-*")) - turns)
        assert not (run / "abort").exists()
        (tmp_path / "go").touch()
        assert [job.wait(100) for job in jobs] == [0, 0, 0]
    assert log_of(tmp_path).count("went on") == 3


@pytest.mark.exhaustive
def test_a_job_that_lingers_after_an_error_gets_its_verdict_and_is_ended(tmp_path):
    # Rank 1 then sits in JAX's shutdown barrier, where no collective is open.
    source = "\nimport time\n1 / 0 if jax.process_index() else time.sleep(600)\n"
    with recorded(tmp_path, source, 2, flags=["--timeout", 1, "--abort"]) as jobs:
        assert all(job.wait(100) for job in jobs)
    assert log_of(tmp_path).count("allranks: rank 1 raised ZeroDivisionError") == 1


def test_the_script_keeps_its_arguments_and_exit_status_and_nothing_heavy_is_imported(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys\nprint(__name__, sys.argv, {'jax', 'ipyparallel', 'pandas', 'plotly'} & set(sys.modules))\n"
        "import jax\nprint({'ipyparallel', 'IPython', 'pandas', 'plotly'} & set(sys.modules))\nsys.exit(7)\n"
    )
    result = command("record", "--out", "trace", "job.py", "--out", "-m", "--", "x", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout == "__main__ ['job.py', '--out', '-m', '--', 'x'] set()\nset()\n"


@pytest.mark.slow
def test_a_module_gets_its_arguments_and_its_error_is_the_verdict(tmp_path):
    (tmp_path / "job.py").write_text("import sys\nraise ValueError(sys.argv[1:])\n")
    result = command("record", "--out", "trace", "-m", "job", "--abort", cwd=tmp_path)
    assert result.returncode == 1
    assert allranks.load(tmp_path / "trace").summary == "rank 0 raised ValueError: ['--abort']"


@pytest.mark.slow
def test_pytest_has_nothing_to_warn_of(tmp_path):
    (tmp_path / "test_job.py").write_text("def test_nothing(): pass\n")
    result = command("record", "--out", "trace", "-m", "pytest", "-q", "-W", "error", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_ends_the_script_as_it_would_without_us(tmp_path, number):
    (tmp_path / "job.py").write_text("import time\nprint(flush=True)\ntime.sleep(600)\n")
    words = [ALLRANKS, "record", "--out", "trace", "job.py"]
    with subprocess.Popen(
        words, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, preexec_fn=_default_sigint
    ) as job:
        job.stdout.readline()
        job.send_signal(number)
        assert job.wait(60) == -number


def _default_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a test run in the background inherits "ignore"


@pytest.mark.slow
def test_an_unwritable_folder_warns_once_and_the_job_goes_on(tmp_path):
    (tmp_path / "job.py").write_text("import jax, time\nprint(jax.numpy.ones(3).sum())\ntime.sleep(1.5)\n")
    result = command("record", "--out", "/proc/trace", "job.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "3.0\n")
    assert result.stderr.count("cannot write the trace to /proc/trace") == result.stderr.count("\n") == 1


@pytest.mark.slow
def test_a_jax_that_cannot_be_hooked_is_said_to_be_untraced(tmp_path):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax" / "__init__.py").write_text("__version__ = '9.9'\n")
    (tmp_path / "job.py").write_text("import jax\nprint('ran')\n")
    result = command("record", "--out", "trace", "job.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert (
        allranks.load(tmp_path / "trace")
        .notes[0]
        .startswith("JAX 9.9 could not be hooked, so its calls are NOT traced")
    )


@pytest.mark.exhaustive
def test_a_report_on_a_job_with_slow_steps_never_has_a_finding(tmp_path):
    source = "import time\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\n"
    source += "for _ in range(2):\n    time.sleep(7.5 * comm.rank)\n    comm.Barrier()\n"
    notes = set()
    with recorded(tmp_path, source, 2, "mpi") as [job]:
        while job.poll() is None:
            if report := report_so_far(tmp_path):
                assert report.cause == "none", str(report)
                notes.update(report.notes)
            time.sleep(0.1)
    assert any("A slow step looks the same" in note for note in notes)
    assert not any("damaged" in note for note in notes)
