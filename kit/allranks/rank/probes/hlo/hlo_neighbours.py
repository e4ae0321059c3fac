"""Source lines for the collectives to which XLA gives none: those it has moved, and gathers of arguments or results."""

from __future__ import annotations

import re

from allranks.rank.probes.hlo.hlo_text import Line, Location, Module

_MOST_STEPS = 8


class Neighbours:
    """Of the instructions in one computation."""

    def __init__(self, module: Module, computation: str) -> None:
        self._module = module
        self._by_name = {line.name: line for line in module.computations[computation]}
        self._first_user = {name: line for line in reversed(self._by_name.values()) for name in _operands(line)}
        self.has_several_results = any(line.root and line.opcode == "tuple" for line in self._by_name.values())

    def frames_of_operand(self, line: Line) -> tuple[Location, ...]:
        """For a reduction, which completes the sum that its operand has begun, and for one of several results."""
        operand = self._by_name.get(next(iter(_operands(line)), ""))
        return self._module.frames(operand) if operand else ()

    def frames_of_user(self, line: Line) -> tuple[Location, ...]:
        """For data that is moved because a later line needs it. Copies and the like may stand in between."""
        for _ in range(_MOST_STEPS):
            if line.name not in self._first_user:
                break
            line = self._first_user[line.name]
            if frames := self._module.frames(line):
                return frames
        return ()


def _operands(line: Line) -> list[str]:
    return re.findall(r"%([\w.-]+)", line.rest.partition(")")[0])
