"""`allranks run`: a script on fresh local ranks, once or in a hunt for races."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from allranks.arrays.loading import load_numpy_without_threads
from allranks.frontends.cli.destinations import Destinations, add_destination_flags, check_folder
from allranks.frontends.cli.scripts import add_rank_flags, job_and_runtime
from allranks.frontends.cli.subcommand import INTERRUPTED, NO_FINDING, Subcommand
from allranks.frontends.flags import add_check_flags, checks_of
from allranks.protocol.checks import Checks

if TYPE_CHECKING:
    from allranks.cluster.job import Job
    from allranks.cluster.start.options import Options


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    program = parser.add_mutually_exclusive_group(required=True)
    program.add_argument("script", type=Path, nargs="?")
    program.add_argument("-m", dest="module", help="run a module, as python -m does")
    add_rank_flags(parser)
    add_check_flags(parser, Checks(timeout=60))
    parser.add_argument(
        "--repeat",
        type=functools.partial(_whole_number, 1),
        metavar="N",
        help="hunt for races: run up to N times, with late ranks and other hash seeds, and stop at the first finding",
    )
    parser.add_argument(
        "--seed",
        type=functools.partial(_whole_number, 0),
        metavar="S",
        help="the seed of the first of those runs (default: a random one); without --repeat, make just that run",
    )
    parser.add_argument("--out", metavar="DIR", help="where to store the trace: a folder or a URL")
    add_destination_flags(parser)


def _whole_number(least: int, text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) >= least:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")


def _run(arguments: argparse.Namespace) -> int:
    from allranks.cluster.start.hub_handle import hub_started_ahead
    from allranks.cluster.start.options import Options

    job, runtime = job_and_runtime(arguments.script, arguments)
    job = dataclasses.replace(job, checks=checks_of(arguments))
    destinations = Destinations.chosen_by(arguments)
    if arguments.out:
        check_folder(arguments.out)
    options = Options(arguments.n, runtime, arguments.devices, for_script=True)
    if arguments.repeat is not None or arguments.seed is not None:
        return _hunt(options, job, arguments, destinations)
    with hub_started_ahead(options):
        load_numpy_without_threads()
        return _run_once(options, job, arguments, destinations)


def _run_once(options: Options, job: Job, arguments: argparse.Namespace, destinations: Destinations) -> int:
    from allranks.cluster.output.screens import Terminal
    from allranks.frontends.cli.commands.run.once import run_once

    run = run_once(options, job, Terminal(destinations.stream), arguments.out)
    status = destinations.present(run.report)
    if status == NO_FINDING and run.interrupted:
        return INTERRUPTED
    return status


def _hunt(options: Options, job: Job, arguments: argparse.Namespace, destinations: Destinations) -> int:
    from allranks.frontends.cli.commands.run.hunt import Hunt, with_seed

    hunt = Hunt(options, job, arguments.repeat or 1, arguments.seed)
    hunt.run(destinations.stream, arguments.out)
    status = INTERRUPTED
    try:
        if hunt.last_run:
            status = destinations.present(hunt.last_run.report)
    finally:  # a file that cannot be written must not cost the command that repeats the run
        command = functools.partial(with_seed, arguments.words, arguments.script_arguments)
        destinations.say(f"\n{hunt.conclusion(command)}")
    if hunt.interrupted:
        return INTERRUPTED
    return status


RUN = Subcommand(
    "run",
    "run a script on fresh local ranks; its own arguments follow --",
    _add_arguments,
    _run,
    takes_script_arguments=True,
)
