"""An operation whose equal operands gave another result. Only a script that repeats that convicts the partitioner."""

from __future__ import annotations

import numpy as np

from allranks.diagnosis.numbers.counterparts import Status
from allranks.diagnosis.numbers.inner_values import InnerValue
from allranks.diagnosis.numbers.inside import Blame, Ground, Interior
from allranks.diagnosis.numbers.outcome import Miscomputed
from allranks.trace import operations
from allranks.trace.cell import Demonstration
from allranks.trace.entries.numbers import SketchedFunction

_RULE = "The same operation on the same operands must not depend on their sharding."
_WAY_AROUND = "replicate its operands and its result with with_sharding_constraint"
_UNDECIDED = (
    "So the cause is open: XLA's partitioner in this program, a partitioning rule of your own, or operands that differ "
    f"too little to be seen. To narrow it down, {_WAY_AROUND}, and compare again."
)
_REPEATED_INDICES = (
    "Some of its indices are equal, and JAX does not define which of their updates is kept. Give each element one "
    "update, or combine them with add, min or max."
)


def is_miscomputed(interior: Interior, blame: Blame) -> bool:
    """Whether one operation outside any shard_map has given another result for the same operands."""
    value = blame.origin
    other = interior.match(value).other
    is_in_map = value.node.mesh or value.node.mapped_at
    if blame.ground is not Ground.ITSELF or other is None or is_in_map or not value.operands:
        return False
    if value.node.operation in (*operations.WITH_BODY, *operations.OF_OUR_OWN):
        return False
    return _call_of(value) == _call_of(other) and all(_agrees_plainly(interior, each) for each in value.operands)


def _call_of(value: InnerValue) -> tuple[object, ...]:
    """All that an operation is given, but for the numbers in its arrays."""
    return value.node.literals, value.node.parameters, [operand.node.shape for operand in value.operands]


def _agrees_plainly(interior: Interior, value: InnerValue) -> bool:
    match = interior.match(value)
    return match.status is Status.AGREES and not match.is_partial


def miscomputed_of(value: InnerValue, function: SketchedFunction) -> Miscomputed | None:
    """None if the operation may differ by right. `function` is the launch's, in the second run."""
    counts = {function.devices}
    for array in (*function.inputs, *function.results):
        counts.update(array.shards)
    indices = np.nan_to_num(value.rows[1:].ravel()).astype(np.int64)
    miscomputed = Miscomputed(value.node, indices, sorted(counts - {1}, reverse=True) or [2])
    if _sets_an_element_twice(miscomputed):
        return None
    return miscomputed


def _sets_an_element_twice(miscomputed: Miscomputed) -> bool:
    if miscomputed.node.operation != "scatter" or len(miscomputed.operands) < 2:
        return False
    operand, logged = list(miscomputed.operands_with_indices())[1]
    if not len(logged):
        return False
    count = int(np.prod(operand.shape[:-1]))
    if len(logged) < np.prod(operand.shape):  # only their ranges are known
        least, most = logged.reshape(2, -1)
        return bool(count > np.prod(most - least + 1.0)) and not _has_batch_axes(miscomputed)
    return len(np.unique(logged.reshape(count, -1), axis=0)) < count and not _has_batch_axes(miscomputed)


def _has_batch_axes(miscomputed: Miscomputed) -> bool:
    """Under vmap, equal indices stand for different elements."""
    assert miscomputed.node.recipe
    return "operand_batching_dims=()" not in miscomputed.node.recipe.call


def advice(miscomputed: Miscomputed | None, demonstration: Demonstration | None) -> str:
    if miscomputed is None:
        return _REPEATED_INDICES
    if demonstration is None:
        return f"{_RULE} {_UNDECIDED}"
    file, outcome = demonstration.file, demonstration.outcome
    if demonstration.is_shown:
        return (
            f"{_RULE} XLA's partitioner is at fault: `python {file}` shows it with that operation alone, in plain JAX. "
            f"{outcome}\nReport it with that script. Until it is mended, {_WAY_AROUND}."
        )
    if file:
        return f"{_RULE} But {file}, which has that operation alone, does not show this: {outcome}. {_UNDECIDED}"
    return f"{_RULE} No script could be written to show this, since {outcome}. {_UNDECIDED}"
