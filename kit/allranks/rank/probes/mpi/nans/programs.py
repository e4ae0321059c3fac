"""Look for NaNs on both sides of each call of mpi4jax, inside the compiled program.

A program cannot be stopped halfway, so here the NaN does travel. Each rank notes the first that it sends or receives,
and the roots are those that sent one before they had received any.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mpi4py import MPI

from allranks.arrays.spelling import shape_of
from allranks.rank.probes import frames
from allranks.rank.probes.callsite.sites import TracedCall
from allranks.rank.probes.jax.private import lowering_rules
from allranks.rank.probes.mpi.mpi_private import OPERATIONS
from allranks.rank.probes.mpi.nans import floats
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.runtimes.calls import MayLeave, who_may_leave
from allranks.trace.entries.nans import NanMessage

Note = Callable[[NanMessage], None]


def install(patches: Patches, recorder: Recorder, note: Note) -> None:
    """Put checks around mpi4jax's calls. Programs are compiled anew when those come, and again when they go."""
    for name in OPERATIONS:
        checks = functools.partial(_checks, recorder, note, name)
        lowering_rules.surround(patches, f"{name}_mpi", checks)
    jax.clear_caches()
    patches.on_undo(jax.clear_caches)


def _checks(recorder: Recorder, note: Note, name: str, parameters: Mapping[str, Any]) -> lowering_rules.Filters:
    places = getattr(parameters["comm"], "allranks", TracedCall([])).places
    own_frames = tuple(frame for frame in frames.describe(places) if frame.user)

    def report(data: Any, *, is_received: bool) -> Any:
        found = floats.tally([np.asarray(data)])
        if recorder.checks.nans:  # a program that was compiled ahead of time keeps its checks
            note(
                NanMessage(
                    recorder.cell,
                    call=name.capitalize(),
                    data=shape_of(data),
                    frames=own_frames,
                    nans=found.nans,
                    size=found.size,
                    first=found.first,
                    is_received=is_received,
                )
            )
        return data

    def check(data: Any, *, is_received: bool) -> Any:
        """Report data that holds a NaN. It passes through the callback, so that XLA cannot drop or delay that."""
        if not jnp.issubdtype(data.dtype, jnp.inexact):
            return data
        on_host = functools.partial(report, is_received=is_received)
        shape = jax.ShapeDtypeStruct(data.shape, data.dtype)
        return jax.lax.cond(jnp.isnan(data).any(), lambda: jax.pure_callback(on_host, shape, data), lambda: data)

    sends, receives = _directions(name, parameters)
    before = after = None
    if sends:
        before = functools.partial(check, is_received=False)
    if receives:
        after = functools.partial(check, is_received=True)
    return lowering_rules.Filters(before, after)


def _directions(name: str, parameters: Mapping[str, Any]) -> tuple[bool, bool]:
    """Whether the first operand is sent, and whether the first result was received."""
    if name == "barrier" or parameters.get("transpose"):  # the transpose of a sum moves nothing
        return False, False
    if "root" in parameters:
        is_root = parameters["comm"].wrapped.rank == parameters["root"]
        if who_may_leave(name) is MayLeave.ROOT:
            return is_root, not is_root
        return True, is_root
    sends = name != "recv" and parameters.get("dest") != MPI.PROC_NULL
    receives = name != "send" and parameters.get("source") != MPI.PROC_NULL
    return sends, receives
