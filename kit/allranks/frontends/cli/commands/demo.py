"""`allranks demo`: make a real mistake on local ranks, read the verdict, and run the fix."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from allranks.errors import AllranksError
from allranks.frontends.cli.destinations import Destinations, add_destination_flags
from allranks.frontends.cli.subcommand import NO_FINDING, Subcommand
from allranks.protocol.checks import Checks

if TYPE_CHECKING:
    from allranks.report import Report

SETUP = """\
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
field = jax.make_array_from_process_local_data(rows, np.full((2, 4), rank + 1.0, np.float32))

@jax.jit
def relax(field):
    return 0.5 * (field + field.mean(axis=0))
"""
MISTAKE = """\
for step in range(8):
    field = relax(field)
    if rank == 0 and step == 4:
        print("peak", float(jnp.max(field)))
"""
FIX = """\
for step in range(8):
    field = relax(field)
    if step == 4:
        peak = float(jnp.max(field))
        if rank == 0:
            print(f"peak {peak:.3f}")
"""


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add_destination_flags(parser, html="allranks-demo.html")


def _run(arguments: argparse.Namespace) -> int:
    destinations = Destinations.chosen_by(arguments)
    destinations.write_files(_demonstrate(destinations))
    destinations.say(f"\nThe timeline of the hang is in {destinations.html}")
    return NO_FINDING


def _demonstrate(destinations: Destinations) -> Report:
    """Run the mistake and then the fix, and tell the user about both. Returns the report of the mistake."""
    from allranks.cluster.job import Job
    from allranks.cluster.output.screens import Terminal
    from allranks.cluster.session import Session
    from allranks.cluster.start.options import Options

    def run(name: str, source: str) -> Report:
        session.start_cell(Job(source, name, Checks(timeout=60)), Terminal(destinations.stream))
        return session.finish()

    say = destinations.say
    say("Starting 3 ranks on this machine.")
    session = Session(Options(3, env={"JAX_PLATFORMS": "cpu"}))
    try:
        run("setup", SETUP)
        say(f"\nIn plain JAX this loop hangs without a word:\n\n{MISTAKE}")
        hang = run("mistake", MISTAKE)
        say(hang)
        say(f"\nThe corrected loop, on the same ranks and variables:\n\n{FIX}")
        fixed = run("fix", FIX)
        say(fixed)
    finally:
        session.stop()
    if (hang.cause, fixed.cause) != ("absent", "none"):
        raise AllranksError("The demo did not go as it should. Run `allranks doctor` to test this installation.")
    return hang


DEMO = Subcommand("demo", "diagnose a real hang on local ranks, and write an HTML report", _add_arguments, _run)
