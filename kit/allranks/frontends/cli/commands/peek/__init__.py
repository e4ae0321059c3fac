"""`allranks peek`: the verdict on a job that hangs now, from its stacks."""

from __future__ import annotations

import argparse

from allranks.errors import AllranksError
from allranks.frontends.cli.destinations import Destinations, add_destination_flags
from allranks.frontends.cli.subcommand import Subcommand


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pids", type=int, nargs="*", metavar="PID", help="a rank, or a launcher such as mpiexec")
    parser.add_argument("--job", metavar="ID", help="a running Slurm job or step, on all of its nodes")
    add_destination_flags(parser, perfetto=False)


def _run(arguments: argparse.Namespace) -> int:
    from allranks.frontends.cli.commands.peek.watch import peek

    if bool(arguments.pids) == (arguments.job is not None):
        raise AllranksError("peek needs either process ids or --job. See `allranks peek --help`.")
    destinations = Destinations.chosen_by(arguments)
    return destinations.present(peek(arguments.pids, arguments.job))


PEEK = Subcommand("peek", "diagnose a job that hangs now and was never recorded, from its stacks", _add_arguments, _run)
