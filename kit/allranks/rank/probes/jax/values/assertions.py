"""Say which ranks and elements differ when JAX's own `assert_equal` ends a cell, as it may within `device_put`."""

from __future__ import annotations

import jax
import numpy as np
from msgspec.structs import replace

from allranks.arrays import gaps
from allranks.arrays.digests import fingerprint
from allranks.arrays.leaves import portable
from allranks.arrays.owners import ranks_of
from allranks.arrays.paths import written_leaves
from allranks.ranges import alike
from allranks.rank.probes import jax_frames
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.cells import Problem
from allranks.trace.entries.values import Found

_NANS = (
    "The value that JAX compared is the same on all ranks, but holds a NaN, which JAX takes for unequal to itself. "
    "jax.make_array_from_callback makes no such comparison."
)


def explain(error: BaseException, recorder: Recorder) -> None:
    """Write what JAX found unequal into the trace, if `error` is that of its check."""
    compared = jax_frames.failed_equality_check(error)
    if compared is None:
        return
    own, gathered, has_all = compared
    copy_count = 1
    if has_all:
        if jax.process_index():
            return  # rank 0 tells
        copy_count = jax.process_count()
    ranks = {device.process_index: rank for device, rank in zip(jax.devices(), ranks_of(jax.devices()))}
    for (path, leaf), other in zip(written_leaves(own), jax.tree.leaves(gathered)):
        if np.size(other) != np.size(leaf) * copy_count:
            continue
        copies = dict(enumerate(portable(np.asarray(other)).reshape(-1, *np.shape(leaf))))
        copies.setdefault(jax.process_index(), portable(np.asarray(leaf)))
        copies = dict(sorted((ranks[index], copy) for index, copy in copies.items()))
        sides = sorted(alike(copies, fingerprint), key=len, reverse=True)
        if len(sides) > 1:
            versions = [np.asarray(copies[side[0]]) for side in sides[: gaps.MOST_SAMPLED]]
            values = gaps.describe(recorder.cell, path, sides, versions)
            recorder.note(replace(values, found=Found.BY_JAX))
            return
    if any(np.any(leaf != leaf) for leaf in jax.tree.leaves(gathered)):
        recorder.note(Problem(_NANS, recorder.cell))
