"""`allranks diff`: the first number that differs between one device and many, or between two traces.

runs         which runs of a script are made, and what the verdict is on
runner       one run: its ranks, its output and its progress
changes      what a run did to files; `files` undoes that for further runs, and `remarks` puts it into words
reproducer   the plain-JAX script for a fault of the partitioner
"""

from __future__ import annotations

import argparse
import os

from allranks.arrays.loading import load_numpy_without_threads
from allranks.errors import AllranksError
from allranks.frontends.cli.destinations import Destinations, add_destination_flags
from allranks.frontends.cli.scripts import add_rank_flags, job_and_runtime
from allranks.frontends.cli.subcommand import INTERRUPTED, Subcommand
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

    paths, destinations = arguments.paths, Destinations.chosen_by(arguments)
    has_script = arguments.module is not None or arguments.script_arguments or any(p.endswith(".py") for p in paths)
    if len(paths) == 2 and not has_script:
        load_numpy_without_threads()
        from allranks.report import diff, load_for_diff

        return destinations.present(diff(*map(load_for_diff, paths)))
    if len(paths) + (arguments.module is not None) != 1:
        raise AllranksError(_USAGE)
    if paths and (urls.is_url(paths[0]) or os.path.isdir(paths[0])) and not os.path.isfile(f"{paths[0]}/__main__.py"):
        raise AllranksError(f"{paths[0]} is no script. To compare traces, give two of them.")
    return _diff_script(next(iter(paths), None), arguments, destinations)


def _diff_script(script: str | None, arguments: argparse.Namespace, destinations: Destinations) -> int:
    from allranks.cluster.start.hub_handle import hub_started_ahead
    from allranks.cluster.start.options import Options

    job, runtime = job_and_runtime(script, arguments)
    one = Options(1, runtime, 1, for_script=True)
    many = Options(arguments.n, runtime, arguments.devices, for_script=True)
    if many == one:
        raise AllranksError("That would compare one device with itself. Give -n 2 or more, or --devices 2 or more.")
    with hub_started_ahead(one):
        load_numpy_without_threads()
        from allranks.frontends.cli.commands.diff.runner import Interrupted
        from allranks.frontends.cli.commands.diff.runs import diff_script

        try:
            report = diff_script(job, one, many, arguments.timeout, destinations.stream)
        except Interrupted as interrupted:
            destinations.present(interrupted.report)
            return INTERRUPTED
    return destinations.present(report)


DIFF = Subcommand(
    "diff",
    "find the first number that differs between one device and many, or between two traces",
    _add_arguments,
    _run,
    takes_script_arguments=True,
)
