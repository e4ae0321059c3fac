"""`allranks diff`: the first number that differs between one device and many, or between two traces."""

from __future__ import annotations

import argparse
import os

from allranks.arrays.loading import load_numpy_without_threads
from allranks.errors import AllranksError
from allranks.frontends.cli.destinations import Destinations, add_destination_flags
from allranks.frontends.cli.scripts import add_rank_flags, job_and_runtime
from allranks.frontends.cli.subcommand import Subcommand
from allranks.frontends.flags import add_timeout_flag

_USAGE = "Give a script, -m MODULE, or two traces. A script's own arguments follow `--`."


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="SCRIPT | TRACE TRACE", help="the traces need --numbers")
    parser.add_argument("-m", dest="module", help="run a module, as python -m does")
    add_rank_flags(parser)
    add_timeout_flag(parser, 60)
    add_destination_flags(parser, perfetto=False)


def _run(arguments: argparse.Namespace) -> int:
    from allranks.trace.storage import urls

    load_numpy_without_threads()
    paths, destinations = arguments.paths, Destinations.chosen_by(arguments)
    if len(paths) == 2 and arguments.module is None and not arguments.script_arguments:
        from allranks.report import diff, load_for_diff

        return destinations.present(diff(*map(load_for_diff, paths)))
    if len(paths) + (arguments.module is not None) != 1:
        raise AllranksError(_USAGE)
    if paths and (urls.is_url(paths[0]) or os.path.isdir(paths[0])) and not os.path.isfile(f"{paths[0]}/__main__.py"):
        raise AllranksError(f"{paths[0]} is no script. To compare traces, give two of them.")

    from allranks.frontends.cli.commands.diff.runs import ScriptDiff

    job, runtime = job_and_runtime(next(iter(paths), None), arguments)
    return destinations.present(ScriptDiff(job, runtime, arguments, destinations.stream).report())


DIFF = Subcommand(
    "diff",
    "find the first number that differs between one device and many, or between two traces",
    _add_arguments,
    _run,
    takes_script_arguments=True,
)
