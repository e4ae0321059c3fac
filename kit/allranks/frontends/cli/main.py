"""The `allranks` command: read its words, run the subcommand that they name, and give the exit status."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from allranks.errors import AllranksError, without_magics
from allranks.frontends.cli.commands import demo, diff, doctor, peek, record, report, run
from allranks.frontends.cli.subcommand import INTERRUPTED, WRONG_CALL, Subcommand
from allranks.verbose import be_verbose

SUBCOMMANDS = (demo.DEMO, run.RUN, record.RECORD, report.REPORT, diff.DIFF, peek.PEEK, doctor.DOCTOR)

_VERBOSE_HELP = "print the errors that allranks itself survives, from all of its processes"
_PYTHONS_OPTION = re.compile(r"-(?![hm]$)[A-Za-z]")  # such as -u. Ours have two dashes, but for -h and -m.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these words, by default the process's own. Returns the exit status."""
    if argv is None:
        argv = sys.argv[1:]
    subcommand = _named_in(argv)
    becomes_the_script = subcommand is not None and subcommand.becomes_the_script
    if not becomes_the_script:
        _adapt_process()
    try:
        arguments = _parse(list(argv), subcommand)
        if arguments.verbose:
            be_verbose()
        return int(arguments.subcommand.run(arguments))
    except AllranksError as error:
        print(f"allranks: {without_magics(str(error))}", file=sys.stderr)
        return WRONG_CALL
    except KeyboardInterrupt:
        if becomes_the_script:
            raise
        return INTERRUPTED


def _adapt_process() -> None:
    atexit.register(gc.freeze)  # or Python's exit would search all modules for garbage, several times
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The verdict quotes the user's code, which the terminal may be unable to encode.
        sys.stdout.reconfigure(errors="backslashreplace")


def parser() -> argparse.ArgumentParser:
    """Build the parser of the whole command. It takes no abbreviations, or a script's own --ver would be ambiguous."""
    description = "Name the first place where the ranks of a JAX or MPI job disagree."
    top = _RaisingParser(prog="allranks", description=description, allow_abbrev=False)
    top.add_argument("--version", action=_ShowVersion, nargs=0, help="print the version and exit")
    top.add_argument("--verbose", action="store_true", help=_VERBOSE_HELP)
    subparsers = top.add_subparsers(required=True, metavar="COMMAND")
    for subcommand in SUBCOMMANDS:
        summary = subcommand.summary
        sub = subparsers.add_parser(subcommand.name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(subcommand=subcommand)
        # A default here would overwrite a --verbose that stands before the subcommand.
        sub.add_argument("--verbose", action="store_true", default=argparse.SUPPRESS, help=_VERBOSE_HELP)
        subcommand.add_arguments(sub)
    return top


def _named_in(words: Sequence[str]) -> Subcommand | None:
    """Find the subcommand before parsing, which depends on it. It is the first word that is no flag."""
    by_name = {subcommand.name: subcommand for subcommand in SUBCOMMANDS}
    for word in words:
        if not word.startswith("-"):
            return by_name.get(word)
    return None


def _parse(words: list[str], subcommand: Subcommand | None) -> argparse.Namespace:
    """Parse the words. The result also holds them as `words`, without any `script_arguments`."""
    script_arguments: list[str] = []
    if subcommand and subcommand.takes_script_arguments and "--" in words:
        split = words.index("--")
        words, script_arguments = words[:split], words[split + 1 :]
    if subcommand and subcommand.becomes_the_script:  # argparse would take them for mistakes
        split = next((index for index, word in enumerate(words) if _PYTHONS_OPTION.match(word)), len(words))
        words, script_arguments = words[:split], words[split:]
    top = parser()
    arguments, unknown = top.parse_known_args(words)
    if unknown and arguments.subcommand.takes_script_arguments:
        top.error(f"unrecognized arguments: {' '.join(unknown)}. A script's own arguments follow `--`")
    if unknown:
        top.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.words = words
    arguments.script_arguments = script_arguments
    return arguments


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AllranksError(f"{message}. See `{self.prog} --help`.")


class _ShowVersion(argparse.Action):
    """Looks the version up only when asked. argparse's own action would need it on every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from allranks.protocol.version import RELEASE

        print(f"allranks {RELEASE}")
        parser.exit()
