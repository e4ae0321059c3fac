"""Round otherwise, in the run by which `allranks diff` learns how far a program amplifies rounding.

On more ranks, sums come out a few steps apart. So may the state that they measure, as when forces are added up in
another order, and only a nudge to that shows whether a system is chaotic.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

import numpy as np

from allranks.arrays import leaves
from allranks.arrays.blocks import boxes
from allranks.rank.probes import frames

ROUNDING = ("SUM", "PROD", "custom")  # the reductions whose results depend on the order
_DIGITS_KEPT = 0.85  # that makes 11 steps of a float32, and 200 of a float64
_ROUND = 4096  # a number of so few digits is a count, a bound or a constant, and has not been rounded


def nudged(values: Any, xp: Any = np) -> Any:
    """Equal numbers stay equal. `xp` is NumPy on the host, and jax.numpy in a program."""
    if not xp.issubdtype(values.dtype, xp.inexact):
        return values
    digits = xp.frexp(xp.where(xp.isfinite(values), values, 0).real)[0]
    share = float(xp.finfo(values.dtype).eps) ** _DIGITS_KEPT
    if digits.dtype.itemsize == 8:  # as a Python float, which may have been computed in single precision
        share = xp.where(digits.astype(np.float32) == digits, float(np.finfo(np.float32).eps) ** _DIGITS_KEPT, share)
    digits = digits.astype(xp.promote_types(digits.dtype, np.float32))
    is_round = (digits * _ROUND % 1 == 0) if values.dtype.itemsize > 2 else (values % 1 == 0)
    return xp.where(is_round, values, values * (1 + share * xp.sin(1e5 * digits))).astype(values.dtype)


def nudge_in_place(array: np.ndarray) -> None:
    if array.flags.writeable and array.dtype.kind in "fc":
        array = np.atleast_1d(array)
        for box in boxes(array.shape):
            block = array[tuple(slice(start, stop) for start, stop in box)]
            with np.errstate(all="ignore"):
                block[...] = nudged(block)


def nudged_object(value: Any) -> Any:
    """A copy of what a reduction of objects has returned."""
    kind = type(value)
    if kind in (float, complex) or isinstance(value, np.inexact):
        return kind(nudged_object(np.array(value)))
    if kind is np.ndarray:
        copy = value.copy(order="K")
        nudge_in_place(copy)
        return copy
    if kind in (tuple, list):
        return kind(map(nudged_object, value))
    if kind is dict:
        return {key: nudged_object(part) for key, part in value.items()}
    return value


def nudge_variables() -> None:
    """Nudge the arrays of the user's functions on the stack, and of their modules."""
    arrays = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename == frames.BOUNDARY:
            break
        if frames.is_users_function(frames.file_of(frame), frame.f_code.co_name):
            for leaf in leaves.walk(frame.f_globals | frames.variables(frame), "arrays").by_path.values():
                if isinstance(leaf, np.ndarray) and _is_in_own_memory(leaf):
                    arrays[id(leaf)] = leaf
    for array in arrays.values():
        nudge_in_place(array)


def _is_in_own_memory(array: np.ndarray) -> bool:
    """Any other may lie in a file."""
    owner = array if array.base is None else array.base
    return type(array) is np.ndarray and isinstance(owner, np.ndarray) and owner.flags.owndata
