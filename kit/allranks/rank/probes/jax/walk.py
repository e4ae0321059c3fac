"""Go through a jaxpr operation by operation, knowing the user's line of each. `--nans` and `diff` build on this."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from allranks.rank.probes import frames
from allranks.rank.probes.jax.private import jaxprs

V = TypeVar("V")  # a value, with whatever a walk knows about it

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


class Walk(abc.ABC, Generic[V]):
    """Steps into the functions that a jaxpr calls. What an operation does is up to the subclass."""

    keeps_prints = False  # as a rule the real launch makes them

    def run(self, jaxpr: Any, arguments: Sequence[V], context: Context) -> list[V]:
        """Evaluate a jaxpr, and return its outputs. Each value in between is dropped after its last use."""
        body, constants = jaxprs.opened(jaxpr)
        values = dict(zip(body.invars, arguments))
        values.update(zip(body.constvars, map(self._constant, constants)))
        last_use = _last_uses(body)

        def read(variables: Sequence[Any], context: Context) -> list[V]:
            found = []
            for variable in variables:
                if isinstance(variable, jaxprs.Literal):
                    found.append(self._literal(variable.val, context))
                else:
                    found.append(values[variable])
            return found

        for equation in body.eqns:
            here = context.of(equation)
            results = self._equation(equation, read(equation.invars, here), here)
            for variable, result in zip(equation.outvars, results):
                if variable in last_use:
                    values[variable] = result
            for variable in equation.invars:
                if not isinstance(variable, jaxprs.Literal) and last_use[variable] is equation:
                    values.pop(variable, None)
        return read(body.outvars, context)

    def _equation(self, equation: Any, operands: list[V], context: Context) -> list[V]:
        if (called := jaxprs.called_jaxpr(equation)) is not None:
            return self.run(called, operands, context.inside(called))
        if equation.primitive.name.startswith("debug_") and not (equation.outvars or self.keeps_prints):
            return []
        return self._operation(equation, operands, context)

    @abc.abstractmethod
    def _constant(self, data: Any) -> V:
        """The value for an array that the function has closed over."""

    @abc.abstractmethod
    def _literal(self, data: Any, context: Context) -> V:
        """The value for a number that stands in an equation."""

    @abc.abstractmethod
    def _operation(self, equation: Any, operands: list[V], context: Context) -> list[V]:
        """The results of an equation that is no mere call."""


def _last_uses(body: Any) -> dict[Any, Any]:
    """By variable: the last equation that reads it, or None for an output."""
    last_use = {}
    for equation in body.eqns:
        for variable in equation.invars:
            if not isinstance(variable, jaxprs.Literal):
                last_use[variable] = equation
    for variable in body.outvars:
        if not isinstance(variable, jaxprs.Literal):
            last_use[variable] = None
    return last_use


def scan_operands(equation: Any, operands: list[V]) -> tuple[list[V], list[V], list[V]]:
    """Split the operands of a scan into its constants, what it carries, and what it goes through."""
    constant_count, carried_count = jaxprs.scan_counts(equation)
    constants, rest = operands[:constant_count], operands[constant_count:]
    return constants, rest[:carried_count], rest[carried_count:]


def acts_outside(effect: object) -> bool:
    """Whether an effect must not happen twice. Prints may, and to JAX even reading an axis's name is an effect."""
    name = type(effect).__name__
    return "Debug" not in name and "NamedAxis" not in name


def is_jax_function(jaxpr: Any) -> bool:
    """Whether it is the trace of one of JAX's own functions."""
    file = jaxprs.source_file(jaxpr)
    return "/jax/" in file and not frames.is_users(file)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
