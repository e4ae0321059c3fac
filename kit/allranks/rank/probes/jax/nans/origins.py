"""What a replay knows of each value: whether it holds NaNs or infinities, and where those came from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from allranks.rank.probes import frames
from allranks.rank.probes.jax.private import jaxprs

Place = tuple[str, int, str, int]  # as in `jaxprs.stack_of`


@dataclass(frozen=True)
class Context:
    """Where an equation stands in the launch."""

    places: tuple[Place, ...] = ()  # the user's frames, innermost first
    transforms: str = ""  # JAX's name stack, such as transpose(jvp(loss))
    function: str = ""  # the outermost of JAX's own functions that it lies in, below the user's code
    passes: tuple[str, ...] = ()  # of the enclosing loops, outermost first

    def inside(self, jaxpr: Any) -> Context:
        """The context within a function that is called from here."""
        if self.function or not is_jax_function(jaxpr):
            return self
        return replace(self, function=jaxprs.function_name(jaxpr))

    def of(self, equation: Any) -> Context:
        """The context of an equation of the function that we are in."""
        stack = jaxprs.stack_of(equation)
        if self.function:
            # JAX's functions keep the trace of their first call. Only user code that they call back is news.
            names = [name.rpartition(".")[2] for _, _, name, _ in stack]
            if self.function in names:
                del stack[names.index(self.function) :]
            else:
                stack = []
        transforms = f"{self.transforms}/{equation.source_info.name_stack}"
        if own := tuple(place for place in stack if frames.is_users(place[0])):
            return replace(self, places=own, transforms=transforms, function="")
        return replace(self, transforms=transforms)

    @property
    def is_backward(self) -> bool:
        return "transpose(" in self.transforms and "rematted_computation" not in self.transforms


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


def is_jax_function(jaxpr: Any) -> bool:
    """Whether it is the trace of one of JAX's own functions."""
    file = jaxprs.source_file(jaxpr)
    return "/jax/" in file and not frames.is_users(file)
