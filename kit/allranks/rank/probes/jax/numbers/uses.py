"""Find out what a program does with its inputs, so that `diff` can say what one is without reading its name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from allranks.rank.probes.jax.private import jaxprs

_DRAWS = frozenset({"random_bits", "random_fold_in", "random_seed", "random_split", "rng_bit_generator"})
_LOOK_UPS = frozenset({"dynamic_slice", "gather"})

Inputs = frozenset[int]  # the positions of those whole numbers among the program's inputs that a value is made of


class Uses:
    """Which inputs steer random numbers, which pick rows, and whether a gradient is taken."""

    def __init__(self, jaxpr: Any) -> None:
        self.seeds: set[int] = set()
        self.indices: set[int] = set()
        self.has_gradient = False
        if jaxpr is not None:
            count = len(jaxprs.opened(jaxpr)[0].invars)
            self._follow(jaxpr, [frozenset({position}) for position in range(count)])

    def _follow(self, jaxpr: Any, arguments: Sequence[Inputs]) -> list[Inputs]:
        """Return the same for its outputs. The arguments are the last ones, since a branch or a loop has more."""
        body = jaxprs.opened(jaxpr)[0]
        made_of = dict(zip(reversed(body.invars), reversed(arguments)))

        def read(variable: Any) -> Inputs:
            if isinstance(variable, jaxprs.Literal) or _is_float(variable):
                return frozenset()
            return made_of.get(variable, frozenset())

        for equation in body.eqns:
            made_of.update(zip(equation.outvars, self._results(equation, list(map(read, equation.invars)))))
        return list(map(read, body.outvars))

    def _results(self, equation: Any, operands: list[Inputs]) -> list[Inputs]:
        self.has_gradient = self.has_gradient or "transpose(" in str(equation.source_info.name_stack)
        if equation.primitive.name in _DRAWS:
            self.seeds.update(*operands)
            return []
        if equation.primitive.name in _LOOK_UPS and equation.invars[0].aval.ndim > 1:
            self.indices.update(*operands[1:])
        for inner in jaxprs.inner_jaxprs(equation):
            results = self._follow(inner, operands)
            if jaxprs.called_jaxpr(equation) is not None:
                return results
        return [frozenset().union(*operands)] * len(equation.outvars)


def _is_float(variable: Any) -> bool:
    return bool(jax.dtypes.issubdtype(getattr(variable.aval, "dtype", bool), jax.numpy.inexact))
