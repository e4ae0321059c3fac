"""`allranks doctor`: start local ranks, and try every kind of collective on them."""

from __future__ import annotations

import argparse

from allranks.frontends.cli.subcommand import FINDING, NO_FINDING, Subcommand
from allranks.frontends.flags import add_timeout_flag


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=int, default=2, help="the number of ranks (default: 2)")
    parser.add_argument("--devices", type=int, default=1, metavar="D", help="devices per rank (default: 1)")
    add_timeout_flag(parser, 20)


def _run(arguments: argparse.Namespace) -> int:
    from allranks.cluster.doctor import examine
    from allranks.cluster.session import Session
    from allranks.cluster.start.options import Options

    session = Session(Options(arguments.n, devices=arguments.devices))
    try:
        examination = examine(session, arguments.timeout)
    finally:
        session.stop()
    print(examination.text)
    if examination.healthy:
        return NO_FINDING
    return FINDING


DOCTOR = Subcommand("doctor", "check that collectives work here at all", _add_arguments, _run)
