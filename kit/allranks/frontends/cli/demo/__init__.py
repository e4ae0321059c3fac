"""`allranks demo`: make a real mistake on local ranks, read the verdict, and run the fix."""

from __future__ import annotations

from typing import TextIO

from allranks.cluster.output.screens import Terminal
from allranks.cluster.session import Job, Session
from allranks.cluster.start.options import Options
from allranks.errors import AllranksError
from allranks.protocol.checks import Checks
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


def demonstrate(stdout: TextIO) -> Report:
    def run(name: str, source: str) -> Report:
        session.start_cell(Job(source, name, Checks(timeout=60)), Terminal(stdout))
        return session.finish()

    def say(text: str) -> None:
        print(text, file=stdout, flush=True)

    say("Starting 3 ranks on this machine.")
    session = Session(Options(3, env={"JAX_PLATFORMS": "cpu"}))
    try:
        run("setup", SETUP)
        say(f"\nIn plain JAX this loop hangs without a word:\n\n{MISTAKE}")
        hang = run("mistake", MISTAKE)
        say(str(hang))
        say(f"\nThe corrected loop, on the same ranks and variables:\n\n{FIX}")
        fixed = run("fix", FIX)
        say(str(fixed))
    finally:
        session.stop()
    if (hang.cause, fixed.cause) != ("absent", "none"):
        raise AllranksError("The demo did not go as it should. Run `allranks doctor` to test this installation.")
    return hang
