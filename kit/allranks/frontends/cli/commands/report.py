"""`allranks report`: the verdict on a stored trace, or on logs."""

from __future__ import annotations

import argparse

from allranks.arrays.loading import load_numpy_without_threads
from allranks.frontends.cli.destinations import Destinations, add_destination_flags
from allranks.frontends.cli.subcommand import Subcommand


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="trace folders or logs, also by URL; - is stdin")
    add_destination_flags(parser)


def _run(arguments: argparse.Namespace) -> int:
    load_numpy_without_threads()
    from allranks.report import load_all

    destinations = Destinations.chosen_by(arguments)
    return destinations.present(load_all(arguments.paths))


REPORT = Subcommand("report", "diagnose a running or ended job by its trace folders or its logs", _add_arguments, _run)
