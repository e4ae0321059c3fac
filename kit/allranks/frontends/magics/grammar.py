"""The flags and commands of the magics."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import NoReturn

from allranks.cluster.start.options import LAUNCHERS, RUNTIMES
from allranks.diagnosis.faults import Cause
from allranks.errors import AllranksError
from allranks.frontends.flags import add_check_flags, add_timeout_flag
from allranks.protocol.checks import Checks

CAUSES = [cause.value for cause in Cause]


class Parser(argparse.ArgumentParser):
    """Reads a magic's line, and raises where argparse would exit."""

    def __init__(self, prog: str, description: str | None = None) -> None:
        super().__init__(prog, description=description, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        magic = self.prog.split()[0]
        raise AllranksError(f"{message}. See `{magic}?`.")

    def next_words(self, words: list[str]) -> list[str]:
        """What may follow these words: a flag's choices, or else the flags and the choices that need none."""
        if words and (flag := self._option_string_actions.get(words[-1])) and flag.nargs != 0:
            return list(flag.choices or ())
        return [word for action in self._actions for word in action.option_strings or action.choices or ()]

    def read(self, line: str) -> argparse.Namespace:
        try:
            return self.parse_args(shlex.split(line, comments=True))
        except ValueError as error:
            self.error(str(error))


def _assignment(word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{word!r} is not NAME=VALUE")
    return name, value


CELL = Parser(prog="%%allranks", description="Run the cell on all ranks, and name the first place where they disagree.")
CELL.add_argument("--ranks", metavar="0,2-3", help="run on these ranks only")
add_check_flags(CELL, Checks())
CELL.add_argument("--expect", choices=CAUSES, metavar="CAUSE", help=f"pass only if this is found: {', '.join(CAUSES)}")
CELL.add_argument("--out", metavar="NAME", help="store the Report in this notebook variable")
CELL.add_argument("--background", action="store_true", help="return at once; watch with %%ranks status, stacks or show")

START = Parser(prog="%ranks start")
START.add_argument("n", type=int, nargs="?", default=2, help="the number of ranks (default: 2)")
START.add_argument("--runtime", choices=RUNTIMES, default="jax", help="jax.distributed, or MPI for mpi4jax and mpi4py")
START.add_argument("--devices", type=int, default=1, metavar="D", help="devices per rank (default: 1)")
START.add_argument(
    "--env", type=_assignment, action="append", default=[], metavar="K=V", help="set a variable on the ranks"
)
START.add_argument("--launcher", choices=LAUNCHERS, help="how ipyparallel starts the engines")
START.add_argument("--profile", metavar="NAME", help="an IPython profile with the site's options")
START.add_argument(
    "--set", type=_assignment, action="append", default=[], metavar="Class.trait=VALUE", help="one such option"
)

ATTACH = Parser(prog="%ranks attach")
ATTACH.add_argument("target", nargs="?", default="")
ATTACH.add_argument("--runtime", choices=RUNTIMES, default="jax")
SAVE = Parser(prog="%ranks save")
SAVE.add_argument("folder", type=Path)
SYNC = Parser(prog="%ranks sync")
SYNC.add_argument("names", nargs="*")
SYNC.add_argument("--from", dest="source", type=int, default=0)
PUSH = Parser(prog="%ranks push")
PUSH.add_argument("names", nargs="+", metavar="NAME")
SHOW = Parser(prog="%ranks show")
SHOW.add_argument("folder", type=Path, nargs="?")
AUTO = Parser(prog="%ranks auto")
AUTO.add_argument("mode", choices=("on", "off"), nargs="?")
DEBUG = Parser(prog="%ranks debug")
DEBUG.add_argument("-c", dest="commands", action="append", metavar="CMD")
DOCTOR = Parser(prog="%ranks doctor")
add_timeout_flag(DOCTOR, 20)

COMMANDS = {
    "start": "[N] [options]: start N ranks; the options are listed below",
    "attach": "[PROFILE or FILE] [--runtime R]: use ipyparallel engines that already run",
    "auto": "on|off: run every plain cell on the ranks, except under %%local",
    "status": ": what each rank is doing",
    "show": "[DIR]: the dashboard of this and earlier cells, or of a saved or recorded trace",
    "comms": ": what the last cell communicated, largest first",
    "debug": "[-c CMD]...: a prompt where the last cell failed or was refused; with -c, only those commands",
    "stacks": ": the Python stacks of busy ranks, merged",
    "shapes": "[EXPR]: shape, dtype and sharding of each leaf, or of all arrays",
    "compare": "EXPR [--rtol R] [--atol A]: the ranks grouped by value, leaf by leaf",
    "pull": "EXPR: a value from the ranks, with global arrays assembled as NumPy",
    "push": "NAME...: send the notebook's variables, functions or classes to the ranks",
    "sync": "[NAME...] [--from RANK]: give all ranks one rank's host values, by default those that were equal before",
    "save": "DIR: store the trace, for `allranks report` and `allranks.load`",
    "doctor": "[--timeout S]: check that collectives work on these ranks (JAX ranks only)",
    "recover": ": end a background cell, and free ranks that are stuck, keeping their variables",
    "restart": ": new ranks with the same options; variables are lost",
    "stop": ": end the ranks, or leave attached ones running",
}

_PARSERS = {parser.prog: parser for parser in (CELL, START, ATTACH, SYNC, AUTO, DEBUG, DOCTOR)}


def choices(magic: str, words: list[str]) -> list[str]:
    """The words that may come next on a magic's line."""
    if magic == "%ranks" and not words:
        return list(COMMANDS)
    if words[:1] == ["compare"]:
        return ["--rtol", "--atol"]
    parser = _PARSERS.get(magic) or _PARSERS.get(f"{magic} {words[0]}")
    return parser.next_words(words) if parser else []
