"""The parsers of the magics' lines."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from typing import NoReturn

from allranks.cluster.start.options import LAUNCHERS, RUNTIMES
from allranks.diagnosis.precedence import causes_of_one_run
from allranks.errors import AllranksError
from allranks.frontends.flags import add_check_flags, add_timeout_flag
from allranks.protocol.checks import Checks

CAUSES = causes_of_one_run()

_TOLERANCE = re.compile(r"(?:^|\s)--(rtol|atol)[=\s]+(\S+)")
_QUOTED = r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_COMMENT_AFTER_WORDS = re.compile(rf"{_QUOTED}|(?<!\S)#.*")
_COMMENT_AFTER_CODE = re.compile(rf"{_QUOTED}|#.*")


def without_comment(line: str, *, is_code: bool = False) -> str:
    """Cut off a line's comment. Among words, as in a shell, a `#` begins one only where it begins a word."""
    comment = _COMMENT_AFTER_CODE if is_code else _COMMENT_AFTER_WORDS
    return comment.sub(r"\1", line).strip()


class LineParser(argparse.ArgumentParser):
    """Reads a magic's line as a shell would, and raises where argparse would exit."""

    def __init__(self, prog: str, description: str | None = None) -> None:
        super().__init__(prog, description=description, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        magic = self.prog.split()[0]
        raise AllranksError(f"{message}. See `{magic}?`.")

    def read(self, line: str) -> argparse.Namespace:
        try:
            return self.parse_args(shlex.split(without_comment(line)))
        except ValueError as error:
            self.error(str(error))

    def next_words(self, words: list[str]) -> list[str]:
        """List what may follow these words: a flag's choices, or else the flags and the choices that need none."""
        if words:
            flag = self._option_string_actions.get(words[-1])
            if flag and flag.nargs != 0:
                return list(flag.choices or ())
        following: list[str] = []
        for action in self._actions:
            if action.option_strings:
                following += action.option_strings
            elif action.choices:
                following += action.choices
        return following


class _ExpressionParser(LineParser):
    """Takes the line as a Python `expression`, which must not go through a shell's quoting."""

    def read(self, line: str) -> argparse.Namespace:
        return argparse.Namespace(expression=without_comment(line, is_code=True))


class _ComparisonParser(LineParser):
    """Takes --rtol and --atol out of the line, and the rest as a Python `expression`."""

    def read(self, line: str) -> argparse.Namespace:
        line = without_comment(line, is_code=True)
        arguments = argparse.Namespace(expression=_TOLERANCE.sub("", line).strip(), rtol=0.0, atol=0.0)
        for name, value in _TOLERANCE.findall(line):
            try:
                setattr(arguments, name, float(value))
            except ValueError:
                raise AllranksError("--rtol and --atol take a number, such as 1e-6.") from None
        return arguments

    def next_words(self, words: list[str]) -> list[str]:
        return ["--rtol", "--atol"]


class _NamesParser(LineParser):
    """Also takes commas between its words."""

    def read(self, line: str) -> argparse.Namespace:
        return super().read(line.replace(",", " "))


class _PairParser(LineParser):
    """Takes exactly two `reports`. argparse would say of one that the argument is missing."""

    def read(self, line: str) -> argparse.Namespace:
        arguments = super().read(line)
        if len(arguments.reports) != 2:
            self.error(f"Give two reports or trace folders, not {len(arguments.reports)}")
        return arguments


def _assignment(word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{word!r} is not NAME=VALUE")
    return name, value


CELL = LineParser("%%allranks", "Run the cell on all ranks, and name the first place where they disagree.")
CELL.add_argument("--ranks", metavar="0,2-3", help="run on these ranks only")
add_check_flags(CELL, Checks())
CELL.add_argument("--expect", choices=CAUSES, metavar="CAUSE", help=f"pass only if this is found: {', '.join(CAUSES)}")
CELL.add_argument("--out", metavar="NAME", help="store the Report in this notebook variable")
CELL.add_argument("--background", action="store_true", help="return at once; watch with %%ranks status, stacks or show")

NO_ARGUMENTS = LineParser("%ranks")
EXPRESSION = _ExpressionParser("%ranks")
COMPARE = _ComparisonParser("%ranks compare")

START = LineParser("%ranks start")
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

ATTACH = LineParser("%ranks attach")
ATTACH.add_argument("target", nargs="?", default="")
ATTACH.add_argument("--runtime", choices=RUNTIMES, default="jax")

AUTO = LineParser("%ranks auto")
AUTO.add_argument("mode", choices=("on", "off"), nargs="?")

FOLDER = LineParser("%ranks")
FOLDER.add_argument("folder", type=os.path.expanduser, nargs="?")

DIFF = _PairParser("%ranks diff")
DIFF.add_argument("reports", nargs="*")

DEBUG = LineParser("%ranks debug")
DEBUG.add_argument("-c", dest="commands", action="append", metavar="CMD")

PUSH = _NamesParser("%ranks push")
PUSH.add_argument("names", nargs="+", metavar="NAME")

SYNC = LineParser("%ranks sync")
SYNC.add_argument("names", nargs="*")
SYNC.add_argument("--from", dest="source", type=int, default=0)

SAVE = LineParser("%ranks save")
SAVE.add_argument("path", type=os.path.expanduser)

DOCTOR = LineParser("%ranks doctor")
add_timeout_flag(DOCTOR, 20)
