"""Engines that others started, profiles and launcher options, all on loopback."""

import contextlib
import json
import logging
import os
from pathlib import Path

import ipyparallel
import psutil
import pytest

from allranks.protocol.channel import LOOPBACK, free_port
from tests.hosts.notebook import FAULTY, FIXED, SETUP, Notebook
from tests.ranks import break_agents, eventually, free_address

pytestmark = pytest.mark.slow

# Against the order of the engines, to show that a rank is what JAX says it is.
INITIALIZE = """
import jax
from allranks.rank.probes.jax.private import distributed
from allranks.rank.probes import patching
distributed.bind_gloo(patching.Patches(), "127.0.0.1")  # a test listens nowhere else
jax.distributed.initialize(
    coordinator, 2, 1 - engine, [0], cluster_detection_method="deactivate", coordinator_bind_address=coordinator
)
"""
HOOKS = """
import builtins, sys, jax
from jax._src.interpreters import pxla
hooks = [jax.distributed.initialize, pxla.ExecuteReplicated.__call__, builtins.input, sys.stdout, sys.breakpointhook]
"""


@pytest.fixture
def notebook(tmp_path):
    variables = {"JAX_PLATFORMS": "cpu", "IPYTHONDIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    with Notebook(env=os.environ | variables) as notebook:
        yield notebook


@pytest.fixture
def engines(tmp_path):
    """Two engines of plain ipyparallel, in the profile `plain`."""
    (profile := tmp_path / "profile_plain").mkdir()
    cluster = ipyparallel.Cluster(
        n=2,
        profile_dir=str(profile),
        controller_args=["--ping=200", "--usethreads"],
        log_level=logging.ERROR,
    )
    # A plain cell's file name holds a pid, and gloo pairs only programs that come from the same file.
    cluster.config.LocalEngineSetLauncher.environment = {"JAX_PLATFORMS": "cpu", "IPYKERNEL_CELL_NAME": "cell"}
    cluster.config.LocalProcessLauncher.stop_seconds_until_kill = 1
    with cluster as client:
        view = client[:]
        view.block = True
        view.scatter("engine", [0, 1], flatten=True)
        yield view


def assert_unhooked_and_working(engines):
    engines.execute("before = hooks\n" + HOOKS + "unhooked = [a == b for a, b in zip(before, hooks)]")
    assert engines["unhooked"] == [[True] * 5] * 2
    assert engines.execute("print(float(total(x)), float(x.max()))").stdout == ["3.0 2.0\n"] * 2
    with contextlib.suppress(AssertionError):  # the next line says what is left
        eventually(lambda: not leftovers(engines), 20)
    assert leftovers(engines) == []


def leftovers(engines):
    """The threads, agents and trace files of allranks that the engines still have."""
    engines.execute("import os, threading; pid, threads = os.getpid(), [t.name for t in threading.enumerate()]")
    found = [name for names in engines["threads"] for name in names]
    for pid in engines["pid"]:
        for child in psutil.Process(pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(" ".join(child.cmdline()[1:]))
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found.append(os.readlink(fd))
    return [name for name in found if name.startswith(("allranks ", "/memfd:allranks", "-P -m allranks.agent"))]


def test_attach_initialises_jax_and_stop_leaves_the_engines_running_and_unhooked(engines, notebook):
    engines.execute(HOOKS)
    assert "2 ranks ready" in notebook.run("%ranks attach plain").output
    notebook.run(SETUP)
    assert notebook.attempt(FAULTY).verdict == ("absent", [1], 3)
    assert "[ranks 0-1] total 3.0" in notebook.run(FIXED).output
    assert "keep running" in notebook.run("%ranks stop").output
    assert_unhooked_and_working(engines)

    notebook.run("%ranks attach plain")
    assert notebook.attempt(FAULTY).verdict == ("absent", [1], 3)
    notebook.run("%ranks stop")


@pytest.mark.exhaustive
def test_attach_keeps_the_ranks_and_programs_of_engines_that_run_jax_already(engines, notebook, tmp_path):
    engines["coordinator"] = free_address()
    engines.execute(INITIALIZE + SETUP.removeprefix("%%allranks") + "float(total(x))\n" + HOOKS)
    [file] = tmp_path.glob("profile_plain/security/*-client.json")
    notebook.run(f"%ranks attach {file}")
    assert "[rank 1] engine 0" in notebook.run("%%allranks\nprint('engine', engine)").output
    assert notebook.attempt(FAULTY).verdict == ("absent", [1], 3)
    assert "[ranks 0-1] total 3.0" in notebook.run(FIXED).output
    notebook.run("%ranks stop")
    assert_unhooked_and_working(engines)


@pytest.mark.exhaustive
def test_engines_whose_agents_cannot_start_are_unhooked(engines, notebook, tmp_path):
    engines.execute(f"{HOOKS}import os; os.environ['PYTHONPATH'] = {break_agents(tmp_path)!r}")
    assert "import of msgspec halted" in notebook.attempt("%ranks attach plain").error
    engines.execute(SETUP.removeprefix("%%allranks"))
    assert_unhooked_and_working(engines)


def write_profile(folder: Path, name: str, text: str) -> None:
    (folder / f"profile_{name}").mkdir()
    (folder / f"profile_{name}" / "ipcluster_config.py").write_text(text)


def test_mpiexec_starts_jax_ranks_with_the_options_of_a_profile_and_set_wins(notebook, tmp_path):
    profile = """
print("a profile may print")
c.IPController.ip = "127.0.0.1"
c.MPILauncher.mpi_args = ["-genv", "QUEUE", "profile"]
c.MPIEngineSetLauncher.environment = {"SITE": "profile"}
"""
    write_profile(tmp_path, "site", profile)
    option = """--set "MPILauncher.mpi_args=['-genv', 'QUEUE', 'set']" """
    notebook.run(f"%ranks start 2 --launcher mpi --profile site {option}")
    variables = "import os; print(os.environ['SITE'], os.environ['QUEUE'], int(os.environ['PMI_RANK']) == rank)"
    assert "[ranks 0-1] profile set True" in notebook.run(SETUP + variables).output
    assert notebook.attempt(FAULTY).verdict == ("absent", [1], 3)
    assert "[ranks 0-1] total 3.0" in notebook.run(FIXED).output


def test_a_wrong_profile_file_or_option_gives_one_clear_message(notebook, tmp_path):
    write_profile(tmp_path, "broken", "c.Cluster.n = two")
    write_profile(tmp_path, "typed", "c.LocalEngineSetLauncher.delay = 'soon'")
    stale = {"interface": f"tcp://{LOOPBACK}", "location": "here", "registration": free_port(LOOPBACK)}
    (tmp_path / "engine.json").write_text(json.dumps(stale))
    (tmp_path / "stale.json").write_text(json.dumps(stale | {"notification": 1}))
    expected = {
        "attach nowhere": "No running cluster was found for nowhere.",
        f"attach {tmp_path}/engine.json": "engine.json is not a controller's client file.",
        f"attach {tmp_path}/stale.json": f"does not answer at {LOOPBACK}:{stale['registration']}: Connection refused.",
        "start --profile nowhere": "There is no IPython profile 'nowhere'.",
        "start --profile broken": "ipcluster_config.py raised NameError: name 'two' is not defined.",
        "start --profile typed": "expected a float, not the str 'soon'.",
        "start --set queue=debug": "'queue' is no ipyparallel option.",
        "start --set SlurmEngineSetLauncher.que=debug": "ipyparallel has no option SlurmEngineSetLauncher.que.",
        "start --set IPEngine.timeout=soon": "IPEngine.timeout takes a float, not 'soon'.",
    }
    for command, message in expected.items():
        error, output, _ = notebook.attempt(f"%ranks {command}")
        assert message in error
        assert output.splitlines()[-1:] == error.splitlines()
        assert "Traceback" not in output
    assert list(tmp_path.glob("allranks/*")) == []
