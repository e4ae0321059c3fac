"""What counts as rounding: a few steps of the type, as when two devices add the same numbers in another order."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

# Among many elements, a few come from sums that cancel more than most. They may move this many times as far.
_UNLUCKY_SHARE, _UNLUCKY_RATIO = 0.01, 4


class Precision(NamedTuple):
    dtype: type[np.inexact[Any]]  # of NumPy's, which holds all its numbers
    epsilon: float
    smallest_normal: float
    most_steps: int  # by which rounding moves one element; half precision has so few digits that two are a percent

    def step(self, sizes: Any) -> Any:
        """The distance between neighbouring numbers of these magnitudes."""
        _, exponents = np.frexp(np.maximum(sizes, self.smallest_normal))
        return np.ldexp(self.epsilon, exponents - 1)

    def slacks(self, numbers: np.ndarray) -> np.ndarray:
        """How far each may move. One near zero may come from cancellation, so it gets the slack of a typical one."""
        sizes = np.abs(numbers)
        typical = np.quantile(sizes, 0.5, method="lower")
        return np.asarray(self.most_steps * self.step(np.maximum(sizes, typical)))

    def are_counts(self, sizes: np.ndarray) -> Any:
        """Whether each row of these magnitudes is whole, though the type has room for fractions there.

        Rounding does not leave numbers so.
        """
        return (sizes == np.rint(sizes)).all(axis=-1) & (sizes.max(axis=-1, initial=0) < 0.5 / self.epsilon)


_PRECISIONS = {
    "bf16": Precision(np.float32, 2.0**-7, 2.0**-126, 2),
    "f16": Precision(np.float16, 2.0**-10, 2.0**-14, 2),
    "f32": Precision(np.float32, 2.0**-23, 2.0**-126, 32),
    "c64": Precision(np.complex64, 2.0**-23, 2.0**-126, 32),
    "f64": Precision(np.float64, 2.0**-52, 2.0**-1022, 32),
    "c128": Precision(np.complex128, 2.0**-52, 2.0**-1022, 32),
}


def precision_of(shape: str) -> Precision | None:
    """Look up a shape such as bf16[4]. None for types that must be equal: integers, and floats of 8 bits or fewer."""
    return _PRECISIONS.get(shape.partition("[")[0])


def _real_numbers(data: np.ndarray) -> np.ndarray:
    """A new row of doubles, with two for each complex element."""
    if data.dtype.kind == "c":
        return data.astype(np.complex128, order="C").ravel().view(np.float64)
    return data.astype(np.float64, order="C").ravel()


def is_rounding(a: np.ndarray, b: np.ndarray, shape: str) -> bool:
    """Whether two copies of an array differ only by rounding, judged element by element. `shape` gives their type."""
    precision = precision_of(shape)
    if precision is None:
        return False
    a, b = _real_numbers(a), _real_numbers(b)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return False
    a, b = a[finite], b[finite]
    if precision.are_counts(np.abs(a)) and precision.are_counts(np.abs(b)):
        return np.array_equal(a, b)
    with np.errstate(over="ignore"):
        ratios = np.abs(a - b) / np.maximum(precision.slacks(a), precision.slacks(b))
    return bool(np.mean(ratios > 1) <= _UNLUCKY_SHARE and ratios.max() <= _UNLUCKY_RATIO)
