"""Sketch the reductions and broadcasts of mpi4jax inside the compiled program. Only the sketches go to the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from allranks.arrays import projections
from allranks.rank.probes.callsite.sites import TracedCall
from allranks.rank.probes.jax.private import lowering_rules
from allranks.rank.probes.mpi.mpi_private import reduction_name
from allranks.rank.probes.mpi.numbers import contents, nudges
from allranks.rank.probes.mpi.numbers.contents import SketchedValue
from allranks.rank.probes.mpi.numbers.writing import OpenCall, Signature
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace import sketches

Add = Callable[[OpenCall], None]


def install(patches: Patches, recorder: Recorder, add: Add) -> None:
    """Programs are compiled anew when the sketches come, and again when they go."""
    for name in ("allreduce", "reduce", "bcast"):
        lowering_rules.surround(patches, f"{name}_mpi", functools.partial(_filters, recorder, add, name))
    jax.clear_caches()
    patches.on_undo(jax.clear_caches)


def _filters(recorder: Recorder, add: Add, name: str, parameters: Mapping[str, Any]) -> lowering_rules.Filters:
    if parameters.get("transpose"):  # the transpose of a sum moves nothing
        return lowering_rules.Filters()
    comm, root = parameters["comm"].wrapped, parameters.get("root")
    reduction = reduction_name(parameters["op"].wrapped) if "op" in parameters else ""
    signature = Signature(name, reduction, None if root is None else int(root), comm.size)
    site = recorder.site_of(getattr(parameters["comm"], "allranks", TracedCall([])).places, call=name)
    has_result, rerun = root in (None, comm.rank), recorder.checks.rerun
    is_nudged = bool(rerun and rerun.is_nudged) and reduction in nudges.ROUNDING

    def sketch(operand: Any, result: Any) -> Any:
        if is_nudged:
            result = nudges.nudged(result, jnp)
        inputs, results = [operand], [result]
        if not reduction:  # the root keeps its operand
            inputs, results = [], [] if contents.may_be_text(operand.dtype) else [operand]
        if not has_result:
            results = []
        dtype, shape, given = operand.dtype, operand.shape, len(inputs)

        def note(*sums: Any) -> Any:
            values = [SketchedValue("", dtype, shape, _row(each)) for each in sums]
            add(OpenCall(signature, site, values[:given], values[given:]))
            return np.True_

        sums = [projections.sketch_in_program(array.ravel(), (0,), jnp) for array in (*inputs, *results)]
        is_noted = io_callback(note, jax.ShapeDtypeStruct((), bool), *sums)
        return jnp.where(is_noted, result, jnp.zeros_like(result))  # so what depends on this call is noted after it

    return lowering_rules.Filters(with_operand=sketch)


def _row(sums: Any) -> np.ndarray:
    row = np.zeros(sketches.ROW)
    row[: sketches.LENGTH], row[sketches.SHARE] = np.asarray(sums), 1
    return row
