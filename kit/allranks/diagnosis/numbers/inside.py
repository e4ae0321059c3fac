"""Follow a result that differs back through its launch, to the operation from which it could not recover.

The way leads only through values that do not agree. So a partial value is never blamed if what is made of it agrees.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from allranks.diagnosis.numbers.counterparts import Counterparts, Match, Status
from allranks.diagnosis.numbers.inner_values import InnerValue
from allranks.trace import operations

_CLEAR = 3  # times the allowance. A value that is only just beyond it may have been unlucky.
FEW_TIPPED = 0.3  # the relative gap that a few elements make, if they fall on the other side of a threshold


class Ground(enum.Enum):
    """Why an operation is blamed."""

    ITSELF = enum.auto()  # its operands agree, and its result does not
    FIRST_KNOWN = enum.auto()  # its result differs, and its operands cannot be compared
    BEFORE = enum.auto()  # its result cannot be compared, and is only moved about before it shows the difference
    RETURNED = enum.auto()  # its result is partial, and shard_map returns it as if it were whole
    STAGE = enum.auto()  # in a pipeline, it is the first whose result the other run has nowhere
    WHOLE_MAP = enum.auto()  # several operations come into question, so only their shard_map is named


class Blame(NamedTuple):
    seen: InnerValue  # the first value that is known to differ
    origin: InnerValue
    ground: Ground
    unlike: Sequence[InnerValue] = ()  # the values that lead to `seen`, and that cannot be compared


class Interior:
    """The values on the way to one result, in both runs."""

    def __init__(self, counterparts: Counterparts) -> None:
        self._counterparts, self._result = counterparts, counterparts.values[-1]
        self.on_the_way = self._not_agreeing([self._result], through=(Status.DIFFERS, Status.UNKNOWN))

    def match(self, value: InnerValue) -> Match:
        return self._counterparts.match(value)

    @property
    def result(self) -> Match:
        return self.match(self._result)

    def blame(self) -> Blame:
        differing = [value for value in self.on_the_way if self.match(value).status is Status.DIFFERS]
        if not differing:
            return self._blame_for(self._result)
        least = min(_CLEAR, self.match(differing[-1]).excess / 2)
        return self._blame_for(next(value for value in differing if self.match(value).excess >= least))

    def is_tipped(self, value: InnerValue) -> bool:
        """Whether rounding has made a few close comparisons come out the other way."""
        match = self.match(value)
        if value.node.operation not in operations.THRESHOLDS or match.status is not Status.DIFFERS:
            return False
        operands = [self.match(operand) for operand in value.operands]
        is_rounded = any(each.other and each.other.noise and not each.is_partial for each in operands)
        return is_rounded and match.share(match.size) < FEW_TIPPED

    def _blame_for(self, seen: InnerValue) -> Blame:
        """The fault may lie in the values that lead to this one, if those cannot be compared."""
        partial = [operand for operand in seen.operands if self.match(operand).is_partial]
        if seen.node.operation == "shard_map" and partial:
            return Blame(seen, partial[0], Ground.RETURNED)
        unlike = self._not_agreeing(seen.operands, through=(Status.UNKNOWN,))
        if not unlike:
            return Blame(seen, seen, Ground.ITSELF)
        if not unlike[0].node.operation:  # an input of another shape
            return Blame(seen, unlike[0], Ground.BEFORE, unlike)

        exchanges = [value for value in unlike if value.node.operation in operations.COLLECTIVES]
        has_sums = any(value.node.operation in operations.SUMS - operations.COLLECTIVES for value in unlike)
        if exchanges and not has_sums:
            wrong = [value for value in exchanges if not self._counterparts.is_found_on_an_end(value)]
            return Blame(seen, (wrong or exchanges)[0], Ground.BEFORE, unlike)
        if exchanges:
            if stage := self._first_wrong_stage(unlike):
                return Blame(seen, stage, Ground.STAGE, unlike)
            return Blame(seen, exchanges[0], Ground.WHOLE_MAP, unlike)
        if seen.node.operation in operations.MOVES or seen is self._result:
            computed = [value for value in unlike if value.node.operation not in operations.MOVES]
            return Blame(seen, (computed or unlike[-1:])[0], Ground.BEFORE, unlike)
        return Blame(seen, seen, Ground.FIRST_KNOWN, unlike)

    def _first_wrong_stage(self, unlike: Sequence[InnerValue]) -> InnerValue | None:
        """In a pipeline the last device has the other run's values at some pass, up to the fault."""
        by_node = {value.position: value for value in unlike if value.varying}
        has_found_any = False
        for _, value in sorted(by_node.items()):
            is_found = self._counterparts.is_found_on_an_end(value)
            if is_found is False and has_found_any and value.node.operation not in operations.OF_OUR_OWN:
                return value
            has_found_any |= bool(is_found)
        return None

    def _not_agreeing(self, start: Sequence[InnerValue], through: Sequence[Status]) -> list[InnerValue]:
        """These values and those that they are made of, as far as they have such a status, in the order of time."""
        found, waiting = set(), list(start)
        while waiting:
            value = waiting.pop()
            if value not in found and (value is self._result or self.match(value).status in through):
                found.add(value)
                waiting += value.operands
        return sorted(found, key=lambda value: value.order)
