"""What programs may rely on: each name in promises.toml works, and the manual has all that there are."""

import ast
import dataclasses
import inspect
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import allranks
from allranks.cache import cache_folder
from allranks.cluster.start import site
from allranks.cluster.start.options import Options
from allranks.frontends.cli import main as cli
from allranks.frontends.flags import checks_of
from allranks.frontends.magics import grammar
from allranks.frontends.magics.commands import COMMANDS
from allranks.frontends.pytest_plugin import mark
from allranks.protocol.channel import LOOPBACK, free_port
from allranks.protocol.checks import Checks
from allranks.report import as_json
from tests.ranks import JAX_SETUP

TESTS = Path(__file__).parent
PROMISED = tomllib.loads((TESTS / "promises.toml").read_text())
REPORT = allranks.load(TESTS / "trace" / "format-1" / "jax")


def parse(line):
    return cli.parser().parse_args(shlex.split(line))


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=100, check=True)


def flags_of(parser):
    return set(parser._option_string_actions) - {"-h", "--help"}


# The command


@pytest.mark.parametrize("line", PROMISED["command_lines"])
def test_the_command_takes(line):
    assert parse(line).subcommand.name == line.removeprefix("--verbose ").split()[0]


def test_the_default_timeouts():
    lines = {"run": "run train.py", "record": "record --out trace train.py", "doctor": "doctor"}
    assert {name: parse(line).timeout for name, line in lines.items()} == PROMISED["default_timeouts"]


@pytest.mark.parametrize(
    ("flag", "change"),
    [
        ("", {}),
        ("--no-guard", {"guard": False}),
        ("--no-values", {"values": False}),
        ("--nans", {"nans": True}),
        ("--numbers", {"numbers": True}),
        ("--deep", {"deep": True}),
        ("--timeout 5", {"timeout": 5}),
    ],
)
def test_a_flag_changes_its_own_check_and_no_other(flag, change):
    usual = {"guard": True, "values": True, "nans": False, "deep": False}
    assert checks_of(grammar.CELL.read(flag)) == Checks(**usual | {"timeout": None} | change)
    assert checks_of(parse(f"run train.py {flag}")) == Checks(**usual | {"timeout": 60} | change)
    recording = f"record --out trace {flag} train.py"
    if flag in ("--no-guard", "--nans"):
        with pytest.raises(allranks.AllranksError, match=f"unrecognized arguments: {flag}"):
            parse(recording)
    else:
        assert checks_of(parse(recording)) == Checks(**usual | {"guard": False, "timeout": 300} | change)


def test_the_engine_can_be_started_as_a_module():
    assert "Start an IPython engine" in python("-m", "allranks.engine", "--help").stdout


def test_the_extra_for_mpi():
    assert "mpi" in metadata.metadata("allranks").get_all("Provides-Extra")


# The magics


def test_the_extension_registers_its_magics(tmp_path):
    code = """
from IPython import InteractiveShell
shell = InteractiveShell.instance()
shell.run_line_magic("load_ext", "allranks")
print({kind: list(magics) for kind, magics in shell.magics_manager.magics.items()})
"""
    magics = ast.literal_eval(python("-c", code, IPYTHONDIR=str(tmp_path)).stdout)
    assert set(PROMISED["line_magics"]) <= set(magics["line"])
    assert set(PROMISED["cell_magics"]) <= set(magics["cell"])


@pytest.mark.parametrize("line", PROMISED["cell_lines"])
def test_a_cell_takes(line):
    assert grammar.CELL.read(line) != grammar.CELL.read("")


@pytest.mark.parametrize("cause", [cause for cause in PROMISED["causes"] if cause != "differs"])  # only `diff` says it
def test_a_cell_can_expect(cause):
    assert grammar.CELL.read(f"--expect {cause}").expect == cause


@pytest.mark.parametrize("line", PROMISED["ranks_lines"])
def test_ranks_takes(line):
    name, _, rest = line.partition(" ")
    arguments = COMMANDS[name].parser.read(rest)
    assert "--" not in getattr(arguments, "expression", "")  # which takes whatever is no flag


@pytest.mark.filterwarnings("ignore:.*for dict-traits is deprecated")  # by traitlets, and hidden from users
@pytest.mark.parametrize("setting", PROMISED["settings"])
def test_start_can_set(setting):
    name, _, value = setting.partition("=")
    owner, trait = name.split(".")
    assert trait in site.configuration(Options(settings={name: value}))[owner]


# The mark


def test_the_mark_takes_its_arguments_by_name_and_in_order(request):
    node = request.node
    given = PROMISED["mark"]
    for decorator in (pytest.mark.allranks(**given), pytest.mark.allranks(*given.values())):
        node.own_markers.append(decorator.mark)
        try:
            assert given.items() <= dataclasses.asdict(mark.read(node)).items()
        finally:
            node.own_markers.pop()
    assert mark.Mark() == mark.Mark(n=2, runtime="jax", devices=1, timeout=60, expect=None)


# Python


@pytest.mark.parametrize("name", PROMISED["python_names"])
def test_python_has(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize("name", PROMISED["signatures"])
def test_the_parameters_of(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == f"({PROMISED['signatures'][name]})"


def test_nothing_else_is_public():
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    assert {f"allranks:{name}" for name in public(allranks)} <= set(PROMISED["python_names"])
    assert {f"allranks:Cluster.{name}" for name in public(allranks.Cluster)} <= PROMISED["signatures"].keys()
    assert public(allranks.Report) == set(PROMISED["report_attributes"])


def test_a_report():
    assert (REPORT.cause, REPORT.culprits, REPORT.site._asdict()) == ("absent", [0], {"file": "train.py", "line": 25})
    assert str(REPORT).startswith(REPORT.summary)
    assert isinstance(REPORT.notes, list)
    assert list(dataclasses.asdict(REPORT.findings[0])) == PROMISED["finding_keys"]
    assert list(REPORT.events.columns) == PROMISED["columns"]["events"]
    assert list(REPORT.comms.columns) == PROMISED["columns"]["comms"]
    assert isinstance(REPORT.comms.attrs["caveats"], list)
    assert REPORT.shapes.index.names == ["group", "position"]
    assert "image/png" in REPORT.dashboard()._repr_mimebundle_()
    assert allranks.Divergence("a finding", REPORT).report is REPORT


def test_the_json_keys():
    verdict = as_json(REPORT)
    assert list(verdict) == PROMISED["json_keys"]
    assert list(verdict["findings"][0]) == PROMISED["finding_keys"]
    assert verdict["site"] == {"file": "train.py", "line": 25}


def test_a_cluster_with_its_methods_and_the_variables_of_its_ranks(tmp_path, capsys):
    port = free_port(LOOPBACK)
    env = {"JAX_COORDINATOR_PORT": port, "JAX_LOCAL_DEVICE_IDS": "3", "PYTHONBREAKPOINT": "0"}
    with allranks.Cluster(2, env=env) as cluster:
        assert cluster.run(f"{JAX_SETUP}\nbreakpoint()", timeout=60).cause == "none"
        assert "breakpoint" not in "".join(capsys.readouterr())
        assert cluster.pull("jax._src.distributed.global_state.coordinator_address").endswith(f":{port}")
        assert cluster.pull("jax.config.values['jax_cuda_visible_devices']") == "3"

        np.testing.assert_array_equal(cluster.pull("x"), [1, 1, 2, 2])
        assert cluster.pull("size") == 2
        assert cluster.pull("rank") == {0: 0, 1: 1}
        with pytest.raises(allranks.AllranksError, match="'nothing' is not defined"):
            cluster.pull("nothing")
        with pytest.raises(allranks.AllranksError, match="an expression as text"):
            cluster.pull("")

        report = cluster.run("float(x.sum())", ranks=[1], timeout=60)
        assert report.cause == "absent"
        assert allranks.load(cluster.save(tmp_path / "trace")).summary == report.summary
        assert "stuck" in cluster.recover()
    with pytest.raises(allranks.AllranksError, match="has been stopped"):
        cluster.pull("x")


# Variables


def test_the_code_knows_each_variable():
    """This only finds a name that was changed. What each one does is tested with its feature."""
    words = set()
    for file in Path(allranks.__file__).parent.rglob("*.py"):
        words.update(re.findall(r'"([A-Z_]+)[="]', file.read_text(encoding="utf-8")))
    assert set(PROMISED["variables"]) - words == set()


def test_a_variable_turns_the_verbose_log_on():
    code = "from allranks.verbose import logger; logger.debug('survived')"
    assert "survived" in python("-c", code, ALLRANKS_VERBOSE="1").stderr
    assert python("-c", code, ALLRANKS_VERBOSE="").stderr == ""


def test_a_variable_moves_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "allranks"


# The manual


def test_the_manual_has_every_command_flag_and_variable():
    names = {*PROMISED["variables"], *PROMISED["causes"], *COMMANDS, *flags_of(cli.parser()), *flags_of(grammar.CELL)}
    for name, parser in cli.parser()._subparsers._group_actions[0].choices.items():
        names |= {f"allranks {name}", *flags_of(parser)}
    for command in COMMANDS.values():
        names |= flags_of(command.parser)
    manual = "".join(page.read_text(encoding="utf-8") for page in (TESTS.parent / "docs").rglob("*.md"))
    assert [name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", manual)] == []
