"""What programs may rely on. Names can be added to these lists, but never taken off them."""

import dataclasses
import inspect
from pathlib import Path

import allranks
from allranks.frontends.cli import main as cli
from allranks.frontends.magics import grammar
from allranks.frontends.magics.commands import COMMANDS
from allranks.report import as_json

REPORT = allranks.load(Path(__file__).parent / "trace" / "format-1" / "jax")


def public(thing):
    return " ".join(name for name in dir(thing) if not name.startswith("_"))


def parameters(function):
    return " ".join(str(p.replace(annotation=p.empty)) for p in inspect.signature(function).parameters.values())


def flags(parser):
    return " ".join(sorted(set(parser._option_string_actions) - {"-h", "--help"}))


def test_the_python_names():
    assert allranks.__all__ == ["AllranksError", "Cluster", "Divergence", "Report", "load"]
    assert public(allranks.Cluster) == "pull recover run save stop"
    assert parameters(allranks.Cluster.pull) == "self expr"
    assert (
        parameters(allranks.Cluster) == "n=2 runtime='jax' devices=1 env=None launcher=None profile=None settings=None"
    )
    assert (
        parameters(allranks.Cluster.run)
        == "self code ranks=None timeout=None guard=True deep=False values=True nans=False"
    )
    assert public(allranks.Report) == "cause comms culprits dashboard events findings notes shapes site summary"
    assert " ".join(dataclasses.asdict(REPORT.findings[0])) == "cause culprits site summary position text"
    assert REPORT.site._fields == ("file", "line")
    assert (
        " ".join(REPORT.events.columns)
        == "rank kind state operation shape group position peer tag device file line start end"
    )
    assert (
        " ".join(grammar.CAUSES)
        == "absent order mismatch program compile blocked error crash cycle runtime values nan none"
    )


def test_the_magics():
    assert flags(grammar.CELL) == "--background --deep --expect --nans --no-guard --no-values --out --ranks --timeout"
    assert flags(grammar.DEBUG) == "-c"
    assert flags(grammar.START) == "--devices --env --launcher --profile --runtime --set"
    assert " ".join(sorted(COMMANDS)) == (
        "attach auto comms compare debug doctor pull push recover restart save shapes show stacks start status stop "
        "sync"
    )


def test_the_commands():
    assert flags(cli.parser()) == "--verbose --version"
    commands = cli.parser()._subparsers._group_actions[0].choices
    assert {name: flags(parser) for name, parser in commands.items()} == {
        "demo": "--html --json --perfetto --verbose",
        "run": "--deep --devices --html --json --nans --no-guard --no-values --out --perfetto --repeat --runtime "
        "--seed --timeout --verbose -m -n",
        "record": "--abort --deep --no-values --out --timeout --verbose -m",
        "report": "--html --json --perfetto --verbose",
        "peek": "--html --job --json --verbose",
        "doctor": "--devices --timeout --verbose -n",
    }


def test_the_json_keys():
    verdict = as_json(REPORT)
    assert " ".join(verdict) == "cause culprits site summary findings notes"
    assert " ".join(verdict["findings"][0]) == "cause culprits site summary position text"
    assert verdict["site"] == {"file": "train.py", "line": 25}
