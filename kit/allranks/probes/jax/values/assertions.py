"""Say which ranks and elements differ when JAX's own `assert_equal` ends a cell, as it may within `device_put`."""

from __future__ import annotations

import jax
import numpy as np
from msgspec.structs import replace

from allranks.arrays import gaps
from allranks.arrays.digests import fingerprint
from allranks.arrays.leaves import portable
from allranks.probes.jax import jax_private
from allranks.probes.recorder import Recorder
from allranks.trace.entries import Found, Problem
from allranks.trace.ranges import alike

_NANS = (
    "The value that JAX compared is the same on all ranks, but holds a NaN, which JAX takes for unequal to itself. "
    "jax.make_array_from_callback makes no such comparison."
)


def explain(error: BaseException, recorder: Recorder) -> None:
    """JAX has gathered all ranks' values by then, so one rank can tell."""
    compared = jax_private.failed_equality_check(error)
    if compared is None or jax.process_index():
        return
    own, gathered = compared
    for (path, leaf), copies in zip(jax.tree_util.tree_leaves_with_path(own), jax.tree.leaves(gathered)):
        if np.size(copies) != np.size(leaf) * jax.process_count():
            continue
        copies = portable(np.asarray(copies)).reshape(jax.process_count(), *np.shape(leaf))
        sides = sorted(alike(dict(enumerate(map(fingerprint, copies)))), key=len, reverse=True)
        if len(sides) > 1:
            versions = [np.asarray(copies[side[0]]) for side in sides[: gaps.MOST_SAMPLED]]
            values = gaps.describe(recorder.cell, jax.tree_util.keystr(path), sides, versions)
            recorder.note(replace(values, found=Found.BY_JAX))
            return
    if any(np.any(leaf != leaf) for leaf in jax.tree.leaves(gathered)):
        recorder.note(Problem(_NANS, recorder.cell))
