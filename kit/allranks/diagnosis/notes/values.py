"""Notes on values that differ between ranks without being a finding, and on shards that should differ and do not."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import MOST_NOTES
from allranks.diagnosis.pairing.digests import Comparison, identical_shards
from allranks.diagnosis.pairing.replicas import unequal_replicas
from allranks.english import label, listed
from allranks.trace.entries.base import at_line
from allranks.trace.entries.values import DigestRole, Found


def unequal_keys(evidence: Evidence) -> Iterator[str]:
    keys = [each for each in evidence.unequal_digests if each.launch.role == DigestRole.KEY]
    for key in _one_for_each_value(keys)[:1]:
        yield (
            f"The random key {_where(key)} differs between ranks. That is harmless while it only feeds sharded arrays, "
            "as dropout does. No replicated result was seen to differ."
        )


def rounded_copies(evidence: Evidence) -> Iterator[str]:
    rounded = [each for each in evidence.unequal_digests if each.is_rounded]
    for first in _one_for_each_value(rounded)[:1]:
        yield f"The copies of {_where(first)} differ between ranks, but by no more than rounding would explain."


def own_copies(evidence: Evidence) -> Iterator[str]:
    if paths := [values.path for values in evidence.cell.values_found(Found.OWN)]:
        yield (
            f"The ranks have their own copies of {listed(paths)}. JAX calls them replicated, as it does any result "
            "under jax.set_mesh, but that matters only once a collective takes them."
        )


def same_data_everywhere(evidence: Evidence) -> Iterator[str]:
    for shards in _one_for_each_value(identical_shards(evidence.cell))[:MOST_NOTES]:
        yield f"The shards of {_where(shards)} are identical on {label(shards.sides[0])}: {_effect_and_remedy(shards)}"


def _effect_and_remedy(shards: Comparison) -> str:
    if shards.first.is_key:
        return (
            "every rank draws the same random numbers. Unless that is meant, split the keys from "
            "jax.random.fold_in(key, jax.process_index())."
        )
    if re.fullmatch(rf"[su]\d+\[{len(shards.operation.devices)}\]", shards.first.shape):  # an integer for each device
        return (
            "every rank gives its devices the same numbers. An index or a seed must count over all hosts: add "
            "jax.process_index() * jax.local_device_count()."
        )
    return "every rank loads the same data. Unless that is meant, give the loader jax.process_index()."


def excused_copies(evidence: Evidence) -> Iterator[str]:
    """Variables that differed at the end of the cell, and that gave no finding."""
    for values in evidence.cell.values_found(Found.AT_END)[:MOST_NOTES]:
        excuse = "at rounding level" if values.rounding else "after a cell that not all ranks ran"
        yield f"The copies of {values.path} differ between ranks {excuse}: {values.difference}."


def unfetched_copies(evidence: Evidence) -> Iterator[str]:
    """Variables of which the trace says only that their hashes differ."""
    cell = evidence.cell
    fetched = {values.path for values in cell.values}
    paths = []
    for comparison in unequal_replicas(cell):
        if not comparison.is_own and comparison.path not in fetched:
            paths.append(comparison.path)
    if not paths:
        return
    note = f"The copies of {listed(paths)} differ between ranks, but it was not checked whether by more than rounding."
    if cell.in_notebook:
        note += " `%ranks compare` does that."
    yield note


def _one_for_each_value(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """The first comparison of each argument or result of each function, in the order of their last ones."""
    firsts: dict[tuple[str, str], Comparison] = {}
    for comparison in comparisons:
        key = comparison.operation.name, comparison.name
        firsts[key] = firsts.pop(key, comparison)
    return list(firsts.values())


def _where(comparison: Comparison) -> str:
    return f"{comparison.name} (of {comparison.function}{at_line(comparison.frame)})"
