"""`allranks run` lets a script start, set itself up and end as `python` does."""

import json
import os
import re
import signal
import subprocess

import pytest

from tests.ranks import ALLRANKS, allranks, eventually, printers

pytestmark = pytest.mark.slow

SETTINGS = """\
import os
os.environ.setdefault("XLA_FLAGS", f"--xla_force_host_platform_device_count={1 + 2}")
os.environ["XLA_FLAGS"] += " --xla_cpu_enable_fast_math=false"
os.environ.update(JAX_ENABLE_X64="1")
"""
TRAIN = """\
import sys
from . import settings
import jax, numpy as np, psutil
print("threads", settings.os.environ.get("OPENBLAS_NUM_THREADS"))
print("connected", jax.distributed.is_initialized())
jax.jit(lambda x: x + jax.device_count())(1)  # the backend starts while a function is traced
sockets = len(psutil.Process().net_connections("tcp"))
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("data",)), jax.P("data"))
total = jax.make_array_from_process_local_data(rows, np.ones(3)).sum()
print(__name__, __spec__.name, sys.argv[1:], sys.argv[0] == __file__, total, total.dtype)
print("gloo had met", sockets == len(psutil.Process().net_connections("tcp")))
"""
# The ranks cannot ask JAX who they are without starting it.
ONE_RANK = """\
import contextlib, os, time
first = False
with contextlib.suppress(FileExistsError):
    first = not os.mkdir("taken")
"""


def run(folder, files, *words, **variables):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    result = allranks("run", "--json", "-", *words, cwd=folder, env=os.environ | variables)
    assert result.stdout, result.stderr
    return json.loads(result.stdout), result.stderr


def test_a_package_runs_with_its_arguments_and_with_what_its_helper_sets(tmp_path):
    files = {"lab/__init__.py": "", "lab/settings.py": SETTINGS, "lab/__main__.py": TRAIN}
    verdict, output = run(tmp_path, files, "-m", "lab", "--", "-m", "a b")
    assert printers(output, f"threads {os.environ.get('OPENBLAS_NUM_THREADS')}") == [0, 1]
    assert printers(output, "connected True") == [0, 1]
    assert printers(output, "__main__ lab.__main__ ['-m', 'a b'] True 6.0 float64") == [0, 1]
    assert printers(output, "gloo had met True") == [0, 1]
    assert (verdict["cause"], verdict["notes"]) == ("none", [])
    assert "1 collective," in verdict["summary"]


@pytest.mark.parametrize("runtime", ["mpi", pytest.param("jax", marks=pytest.mark.exhaustive)])
def test_ranks_that_end_while_they_start_are_quoted(tmp_path, runtime):
    refusal = 'import os\nif "ALLRANKS_LINK" in os.environ:\n    os.write(2, b"no licence")\n    os._exit(3)\n'
    (tmp_path / "sitecustomize.py").write_text(refusal)
    (tmp_path / "job.py").touch()
    result = allranks("run", "job.py", "--runtime", runtime, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."})
    assert result.returncode == 2
    assert "no licence" in result.stderr.partition("The ranks ended while they started. They wrote:")[2]


@pytest.mark.exhaustive
def test_an_installed_module_is_the_users_code_while_its_peers_wait_for_the_backend(tmp_path):
    files = {
        "site-packages/lab/__init__.py": "",
        "site-packages/lab/data.py": f"{ONE_RANK}def load():\n    time.sleep(600 * first)\n",
        "site-packages/lab/jobs/train.py": "import jax\nfrom ..data import load\nload()\njax.devices()\n",
    }
    path = os.pathsep.join([str(tmp_path / "site-packages"), os.environ.get("PYTHONPATH", "")])
    verdict, output = run(tmp_path, files, "-m", "lab.jobs.train", "--timeout", 3, PYTHONPATH=path)
    assert (verdict["cause"], len(verdict["culprits"])) == ("blocked", 1)
    assert verdict["site"] == {"file": str(tmp_path / "site-packages/lab/data.py"), "line": 6}
    assert "the start of JAX's backend  train.py:4" in output


@pytest.mark.parametrize(
    ("words", "count"),
    [
        pytest.param([], 3, marks=pytest.mark.exhaustive),
        pytest.param(["--devices", 1], 1, marks=pytest.mark.exhaustive),
        (["--runtime", "mpi", "--devices", 2], 2),
        pytest.param(["--runtime", "mpi"], 3, marks=pytest.mark.exhaustive),
    ],
)
def test_the_script_chooses_the_number_of_devices_unless_the_command_does(tmp_path, words, count):
    script = "import jax\njax.config.update('jax_num_cpu_devices', 3)\nprint('devices', jax.local_device_count())\n"
    verdict, output = run(tmp_path, {"job.py": script}, "-n", 1, *words, "job.py")
    assert verdict["cause"] == "none"
    assert f"[rank 0] devices {count}" in output


def test_a_script_may_initialise_and_shut_down_jax_distributed_itself(tmp_path):
    script = (
        "import jax\njax.config.update('jax_num_cpu_devices', 2)\njax.distributed.initialize()\n"
        "print('devices', jax.device_count())\njax.distributed.shutdown()\n"
    )
    verdict, output = run(tmp_path, {"job.py": script}, "job.py")
    assert verdict["cause"] == "none"
    assert printers(output, "devices 4") == [0, 1]


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("assert not first\nimport jax", "error"),
        pytest.param("if first: os._exit(3)\nimport jax", "crash", marks=pytest.mark.exhaustive),
        pytest.param("import jax\nif first: jax.numpy.ones(1)", "absent", marks=pytest.mark.exhaustive),
    ],
)
def test_a_rank_that_diverges_before_jax_has_started_is_the_one_finding(tmp_path, rest, cause):
    verdict, _ = run(tmp_path, {"job.py": ONE_RANK + rest}, "job.py", "-n", 3)
    assert [(finding["cause"], len(finding["culprits"])) for finding in verdict["findings"]] == [(cause, 1)]


AT_EXIT = {
    "jax": "from jax.experimental.multihost_utils import process_allgather as gather\nimport jax\n"
    "rank, total = jax.process_index(), lambda: gather(1).sum()\n",
    "mpi": "from mpi4py import MPI\nrank, total = MPI.COMM_WORLD.rank, lambda: MPI.COMM_WORLD.allreduce(1)\n",
}

RUNTIMES = [pytest.param("jax", marks=pytest.mark.exhaustive), "mpi"]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_threads_and_exit_hooks_communicate_after_the_script(tmp_path, runtime):
    script = f"""{AT_EXIT[runtime]}
import atexit, threading, time
total()
atexit.register(lambda: print("hook", total()))
threading.Thread(target=lambda: (time.sleep(0.5 + rank), print("thread", total()))).start()
"""
    verdict, output = run(tmp_path, {"job.py": script}, "job.py")
    assert (verdict["cause"], verdict["notes"]) == ("none", [])
    assert printers(output, "thread 2") == printers(output, "hook 2") == [0, 1]


@pytest.mark.parametrize("runtime", AT_EXIT)
def test_after_a_finding_exit_hooks_run_and_open_files_are_flushed(tmp_path, runtime):
    script = f"""{AT_EXIT[runtime]}
import atexit, sys
log = open(f"log-{{rank}}", "w")
atexit.register(log.write, "hook")
atexit.register(total)
if rank == 1:
    atexit.unregister(total)
    sys.exit(0)
total()
"""
    verdict, output = run(tmp_path, {"job.py": script}, "job.py")
    assert verdict["cause"] == "absent"
    assert re.search(r"rank 1 +ended without it, by an exit .* sys.exit\(0\)", output)
    assert "Traceback" not in output
    assert [(tmp_path / f"log-{rank}").read_text() for rank in (0, 1)] == ["hook", "hook"]


@pytest.mark.exhaustive
def test_after_a_finding_a_slow_exit_hook_finishes_and_a_stuck_thread_does_not_hold_it_up(tmp_path):
    script = f"""{AT_EXIT["mpi"]}
import atexit, os, threading, time
atexit.register(os.mkdir, f"saved-{{rank}}")
if rank == 1:
    atexit.register(lambda: (time.sleep(6), os.mkdir("checkpoint")))
    raise ValueError("bad batch")
threading.Thread(target=lambda: threading.Event().wait()).start()
total()
"""
    verdict, _ = run(tmp_path, {"job.py": script}, "job.py", "--timeout", 1000)
    assert (verdict["cause"], verdict["culprits"]) == ("error", [1])
    assert {"checkpoint", "saved-0", "saved-1"} <= set(os.listdir(tmp_path))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_ranks_may_leave_at_once_with_status_0(tmp_path, runtime):
    verdict, _ = run(tmp_path, {"job.py": f"{AT_EXIT[runtime]}import os\ntotal()\nos._exit(0)"}, "job.py")
    assert (verdict["cause"], verdict["notes"]) == ("none", [])


@pytest.mark.exhaustive
def test_child_processes_and_finalizers_may_outlast_the_timeout(tmp_path):
    script = """\
import multiprocessing, os, time, weakref
def save(name):
    time.sleep(1.5)
    os.mkdir(name)
multiprocessing.get_context("fork").Process(target=save, args=["child"]).start()
weakref.finalize(save, save, "finalizer")
"""
    verdict, _ = run(tmp_path, {"job.py": script}, "job.py", "-n", 1, "--timeout", 1)
    assert (verdict["cause"], verdict["notes"]) == ("none", [])
    assert (tmp_path / "child").exists() and (tmp_path / "finalizer").exists()


def test_interrupt_ends_an_exit_hook_quietly_and_says_so(tmp_path):
    (tmp_path / "job.py").write_text(
        "import atexit, os, time\natexit.register(time.sleep, 600)\natexit.register(os.mkdir, 'exiting')\n"
    )
    command = [ALLRANKS, "run", "-n", "1", "job.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        eventually((tmp_path / "exiting").exists)
        job.send_signal(signal.SIGINT)
        output = job.communicate()[0]
    assert job.returncode == 130
    assert "Rank 0 was still joining threads or running exit hooks." in output
    assert "Traceback" not in output


DESTRUCTOR = """\
from mpi4py import MPI
import os
class Log:
    def __del__(self, comm=MPI.COMM_WORLD, abort=os.abort):
        if comm.rank == 0:
            {action}
log = Log()
"""


@pytest.mark.exhaustive
def test_a_destructor_that_hangs_at_exit_is_named_at_the_timeout(tmp_path):
    verdict, _ = run(tmp_path, {"job.py": DESTRUCTOR.format(action="comm.Barrier()")}, "job.py", "--timeout", 2)
    assert (verdict["cause"], verdict["culprits"], verdict["site"]["line"]) == ("blocked", [0], 6)


def test_a_death_in_a_destructor_is_told(tmp_path):
    verdict, _ = run(tmp_path, {"job.py": DESTRUCTOR.format(action="abort()")}, "job.py")
    assert verdict["notes"] == ["After the script and its exit hooks had ended, rank 0 died: killed by SIGABRT."]


@pytest.mark.exhaustive
def test_a_thread_that_never_ends_is_named_at_the_timeout(tmp_path):
    script = "import queue, threading\ndef work():\n    queue.Queue().get()\nthreading.Thread(target=work).start()"
    verdict, _ = run(tmp_path, {"job.py": script}, "job.py", "--timeout", 3)
    assert (verdict["cause"], verdict["culprits"], verdict["site"]["line"]) == ("blocked", [0, 1], 3)


def test_a_script_sets_up_numpy_and_mpi_before_they_start(tmp_path):
    script = """\
import sys
print("loaded", [name for name in ("numpy", "mpi4py.MPI", "jax", "IPython") if name in sys.modules])
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print("started", MPI.Is_initialized(), MPI.Init_thread(MPI.THREAD_FUNNELED) == MPI.THREAD_FUNNELED)
MPI.COMM_WORLD.Barrier()
MPI.Finalize()
"""
    verdict, output = run(tmp_path, {"job.py": script}, "job.py")
    assert printers(output, "loaded []") == printers(output, "started False True") == [0, 1]
    assert (verdict["cause"], verdict["notes"]) == ("none", [])
    assert "1 collective," in verdict["summary"]


HANGS_IN_MPI = "from mpi4py import MPI\nif MPI.COMM_WORLD.rank == 0:\n    MPI.COMM_WORLD.Barrier()\n"


def test_a_script_that_imports_mpi4py_gets_mpi_ranks(tmp_path):
    verdict, _ = run(tmp_path, {"job.py": HANGS_IN_MPI}, "job.py")
    assert verdict["cause"] == "absent"


def test_mpi_that_a_helper_imports_stops_the_script_or_is_a_gap_in_the_verdict(tmp_path):
    files = {"job.py": "try:\n    import helper\nexcept Exception:\n    pass\nprint('ran')", "helper.py": HANGS_IN_MPI}
    verdict, _ = run(tmp_path, files, "job.py", "--runtime", "jax")
    assert "evidence is missing" in verdict["summary"]
    assert "--runtime mpi" in verdict["notes"][0]
    result = allranks("run", "job.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "Pass --runtime mpi" in result.stderr


def test_a_script_that_swallows_the_stop_for_mpi_does_not_pass(tmp_path):
    (tmp_path / "job.py").write_text("try:\n    from mpi4py import MPI\nexcept:\n    MPI = None\n")
    result = allranks("run", "job.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "Pass --runtime mpi" in result.stderr


def test_a_rank_that_fails_before_mpi_has_started_is_the_one_finding(tmp_path):
    verdict, _ = run(tmp_path, {"job.py": f"{ONE_RANK}assert not first\nfrom mpi4py import MPI"}, "job.py", "-n", 3)
    assert [(finding["cause"], len(finding["culprits"])) for finding in verdict["findings"]] == [("error", 1)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "one of the arguments script -m is required"),
        (["job.py", "-m", "job"], "not allowed with argument script"),
        (["-m", "job.py"], "There is no module named job.py. Leave out the .py."),
        (["-m", "lab.missing"], "There is no module named lab.missing"),
        (["-m", ".job"], "There is no module named .job"),
        (["-m", "lab"], "lab is a package without a __main__.py"),
        (["-m", "sys"], "sys has no Python source"),
    ],
)
def test_a_wrong_module_is_refused_without_running_any_of_it(tmp_path, words, message):
    (tmp_path / "lab").mkdir()
    for name in ("job.py", "lab/__init__.py"):
        (tmp_path / name).write_text("print('ran')\n")
    result = allranks("run", *words, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
