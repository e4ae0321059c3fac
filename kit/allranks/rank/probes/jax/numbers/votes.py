"""Ranks agree on whether to run a twin, since one that ran it alone would wait in its collectives for good.

They may differ by right: one has filled its budget first, or has loaded the program that the others compiled.
The guard cannot serve here, as `record` has none.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from allranks.arrays.leaves import local_values
from allranks.rank.probes.jax.numbers.twins import compile_apart, usual_options
from allranks.rank.probes.jax.private import buffers, dispatching
from allranks.trace.records import digest


def is_unanimous(devices: tuple[Any, ...], says_yes: bool) -> bool:
    """Whether the ranks of all these devices say yes. Each of them must call this."""
    with usual_options():
        [least] = dispatching.launch_unseen(_program(devices), [np.full(len(devices), says_yes, np.int32)])
        return bool(local_values(least))


@functools.cache
def _program(devices: tuple[Any, ...]) -> Any:
    mesh = Mesh(np.array(devices), ("devices",))
    ballots = jax.ShapeDtypeStruct((len(devices),), np.int32, sharding=NamedSharding(mesh, jax.P("devices")))
    name = f"vote_{digest([device.id for device in devices]):x}"
    with buffers.outside_meshes():
        return compile_apart(name, lambda each: each.min(), [ballots], out_shardings=NamedSharding(mesh, jax.P()))


def forget() -> None:
    """Drop the programs, which would keep an old backend alive."""
    _program.cache_clear()
