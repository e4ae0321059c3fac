"""What a replay knows of each value: whether it holds NaNs or infinities, and where those came from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from allranks.rank.probes.jax.walk import Context


@dataclass(eq=False)
class Origin:
    """An operation that made a NaN or an infinity, or an argument that brought a NaN in."""

    step: int  # counts the replay's operations
    kind: str  # NaN or infinity
    is_here: bool  # it arose in this rank's shards
    operation: str = ""
    argument: str = ""
    context: Context = field(default_factory=Context)
    operands: tuple[Any, ...] = ()
    obstacle: str = ""  # why the replay could not enter the operation
    went_forward: bool = False
    went_backward: bool = False

    def reaches(self, context: Context) -> None:
        """Note that its NaN or infinity has come to an equation in this context."""
        if context.is_backward:
            self.went_backward = True
        elif "jvp(" in context.transforms and context.places[:1] != self.context.places[:1]:
            self.went_forward = True

    @property
    def is_in_gradient(self) -> bool:
        """Whether it arose in the backward pass, or in a factor of a derivative.

        JAX computes those factors beside the function, but they skip the rest of the forward pass.
        """
        if self.context.is_backward:
            return True
        return "jvp(" in self.context.transforms and self.went_backward and not self.went_forward


# The program asked for it, as for a mask of -inf.
MEANT = Origin(step=2**62, kind="", is_here=False)


class Taint(NamedTuple):
    """None where a value has none, on any rank."""

    nan: Origin | None = None
    infinity: Origin | None = None


CLEAN = Taint()


class Value(NamedTuple):
    data: Any
    taint: Taint = CLEAN


def earliest(origins: Iterable[Origin | None]) -> Origin | None:
    return min(filter(None, origins), key=lambda origin: origin.step, default=None)


def merge(taints: Iterable[Taint]) -> Taint:
    """The earliest origin of a NaN, and of an infinity."""
    return Taint(*map(earliest, zip(CLEAN, *taints)))


def culprit(taints: Iterable[Taint]) -> Origin | None:
    """The earliest origin of either kind, unless all were meant."""
    origin = earliest(merge(taints))
    if origin is MEANT:
        return None
    return origin
