"""What a comparison of two runs finds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from allranks.diagnosis.faults import Explanation
from allranks.protocol.checks import Rerun
from allranks.trace.entries.base import Frame
from allranks.trace.entries.numbers import Node, Operand

if TYPE_CHECKING:
    import numpy as np


class Point(NamedTuple):
    """The gap of a call, an array or an operation. The figures are relative to the array's norm."""

    name: str  # such as "launch 9 of decode", "params['w']" or "dot_general"
    frame: Frame | None
    gap: float
    allowance: float
    shape: str = ""
    is_blamed: bool = False


@dataclass(frozen=True)
class Miscomputed:
    """An operation whose equal operands gave another result."""

    node: Node
    indices: np.ndarray  # what `Operand.logged` counts, one operand after another
    counts: Sequence[int]  # into how many shards its launch splits arrays

    @property
    def operands(self) -> Sequence[Operand]:
        return self.node.recipe.operands if self.node.recipe else ()

    def operands_with_indices(self) -> Iterator[tuple[Operand, np.ndarray]]:
        start = 0
        for operand in self.operands:
            yield operand, self.indices[start : start + operand.logged]
            start += operand.logged


@dataclass(frozen=True)
class FirstDifference:
    """Where the runs first differ by more than rounding explains, in words and for the views."""

    words: Explanation
    site: Frame | None
    title: str  # of the call, such as "launch 9 of decode"
    inputs: Sequence[Point] = ()
    results: Sequence[Point] = ()
    operations: Sequence[Point] = ()  # on the way to a result that differs, in order
    miscomputed: Miscomputed | None = None


@dataclass(frozen=True)
class Ruling:
    """What the launches come to: a difference, a loose end, or neither if they agree."""

    difference: FirstDifference | None = None
    loose_end: str = ""  # completes "no finding, but ..."
    notes: Sequence[str] = ()
    reruns: tuple[Rerun, Rerun] | None = None
    needs_nudged_run: bool = False


@dataclass
class RunComparison:
    names: tuple[str, str]  # of the runs, such as "1 device" and "4"
    are_unrelated: bool = False  # they seem to be of two programs
    difference: FirstDifference | None = None
    calls: list[Point] = field(default_factory=list)  # for each pair, the result that comes nearest to its allowance
    agreement: str = ""  # what was compared, and how far it drifts; follows "the runs agree: "
    loose_end: str = ""  # completes "no finding, but ..."
    notes: list[str] = field(default_factory=list)

    # What `allranks diff SCRIPT` can do to learn more.
    reruns: tuple[Rerun, Rerun | None] | None = None  # of the first run, and of the second
    nudged_run: Rerun | None = None


def percent(share: float) -> str:
    """Write a share with two digits and no exponent, such as 31% or 0.00001%, unless that takes many zeros."""
    value = float(f"{100 * share:.2g}")
    if value and not 1e-12 <= value < 1e7:
        return f"{value:.1g}%"
    return f"{value:,.13f}".rstrip("0").rstrip(".") + "%"
