"""Follow a result that differs back through its launch, to the operation from which it could not recover.

The way leads only through values that do not agree. So a partial value is never blamed if what is made of it agrees.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.numbers.gaps import kind_of, unordered_gap
from allranks.trace import operations, sketches
from allranks.trace.entries.base import Frame
from allranks.trace.entries.numbers import Inside, Node

_MARGIN = 2
_CLEAR = 3  # times the allowance. A value that is only just beyond it may have been unlucky.
_CONFIRMING = 1.5
_FEW_TIPPED = 0.3  # the relative gap that a few elements make, if they fall on the other side of a threshold
_MOST_CANDIDATES = 400


class Status(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    UNKNOWN = enum.auto()  # the first run has no such value, as it has no halo


@dataclass(eq=False)
class InnerValue:
    """What a node was at one time: in a loop, in one pass."""

    node: Node
    position: int  # of the node
    order: int  # among all values of the launch
    occurrence: int  # among those of its node
    rows: np.ndarray  # a sketch for each placement
    varying: int  # a bit for each mesh axis
    operands: list[InnerValue] = field(default_factory=list)
    used_at: Frame | None = None
    noise: float = 0.0  # how far rounding moves it


class Match(NamedTuple):
    """How near a value of the second run comes to one of the first."""

    status: Status
    size: float = 0.0
    allowance: float = 0.0
    first: np.ndarray | None = None  # the sketches
    second: np.ndarray | None = None
    other: InnerValue | None = None
    is_partial: str = ""  # "sum" or "mean", if only that over the devices agrees

    @property
    def excess(self) -> float:
        if not self.size:
            return 0.0
        return self.size / self.allowance if self.allowance else math.inf

    def share(self, size: float) -> float:
        """A size relative to the value's norm."""
        assert self.first is not None and self.second is not None
        return size / (float(sketches.norm(self.first)) or float(sketches.distance(self.first, self.second)) or 1)


class Blame(NamedTuple):
    seen: InnerValue  # the first value that is known to differ
    origin: InnerValue  # the same, or an operation before it whose result cannot be compared
    is_whole_map: bool = False  # several operations come into question, so only their shard_map is named


class Interior:
    """The values on the way to one result, in both runs."""

    def __init__(self, first: Inside, second: Inside, *, has_reordered_input: bool) -> None:
        self._first, self.values = _values(first, first.rows), _values(second, second.rows)
        self._is_order_free = has_reordered_input
        self._is_cut_short = sum(len(value.rows) for value in self.values) > 0.9 * sketches.MOST_TAPS_IN_LOOPS
        _add_noise(self._first, [_values(first, rows) for rows in first.nudged])
        self._by_node = _by_node(self._first), _by_node(self.values)
        self._by_line = _by_line(first.nodes), _by_line(second.nodes)
        self._matches: dict[InnerValue, Match] = {}
        self.on_the_way = self._not_agreeing(self.values[-1:], through=(Status.DIFFERS, Status.UNKNOWN))

    @property
    def is_confirmed(self) -> bool:
        """Whether the result differs here too, by more than the rounding of this very launch explains."""
        match = self.match(self.values[-1])
        return match.status is Status.UNKNOWN or match.excess > _CONFIRMING

    def blame(self) -> Blame:
        differing = [value for value in self.on_the_way if self.match(value).status is Status.DIFFERS]
        if not differing:
            return self._before(self.values[-1])
        least = min(_CLEAR, self.match(differing[-1]).excess)
        return self._before(next(value for value in differing if self.match(value).excess >= least))

    def is_tipped(self, value: InnerValue) -> bool:
        """Whether rounding has made a few close comparisons come out the other way."""
        match = self.match(value)
        if value.node.operation not in operations.THRESHOLDS or match.status is not Status.DIFFERS:
            return False
        operands = [self.match(operand) for operand in value.operands]
        is_rounded = any(each.other and each.other.noise and not each.is_partial for each in operands)
        return is_rounded and match.share(match.size) < _FEW_TIPPED

    def _before(self, seen: InnerValue) -> Blame:
        """The fault may lie in values that lead to this one, and that cannot be compared."""
        if seen.node.operation == "shard_map":
            for operand in seen.operands:
                if self.match(operand).is_partial:  # it is returned as if it were whole
                    return Blame(seen, operand)
        unknown = self._not_agreeing(seen.operands, through=(Status.UNKNOWN,))
        if not unknown:
            return Blame(seen, seen)
        exchanges = [value for value in unknown if value.node.operation in operations.COLLECTIVES]
        computed = [value for value in unknown if value.node.operation not in operations.MOVES]
        if not exchanges:
            return Blame(seen, computed[0] if computed else unknown[-1])
        if any(value.node.operation in operations.SUMS - operations.COLLECTIVES for value in unknown):
            return Blame(seen, exchanges[0], is_whole_map=True)
        return Blame(seen, exchanges[0])

    def _not_agreeing(self, start: Sequence[InnerValue], through: Sequence[Status]) -> list[InnerValue]:
        """These values and those that they are made of, as far as they have such a status, in the order of time."""
        found, waiting = set(), list(start)
        while waiting:
            value = waiting.pop()
            is_result = value is self.values[-1]
            if value not in found and (is_result or self.match(value).status in through):
                found.add(value)
                waiting += value.operands
        return sorted(found, key=lambda value: value.order)

    def match(self, value: InnerValue) -> Match:
        if value not in self._matches:
            self._matches[value] = self._match(value)
        return self._matches[value]

    def _match(self, value: InnerValue) -> Match:
        kind = kind_of(value.node.shape)
        if value.varying and not kind.step and kind.size == 1:  # a device's own index or offset
            return Match(Status.AGREES)
        others, is_certain = self._counterparts(value)
        best = _best(self._matches_with(value, others))
        if best and (best.status is Status.AGREES or (is_certain and best.status is Status.DIFFERS)):
            return best
        if not is_certain:
            anywhere = _best(self._matches_with(value, self._alike(value)))
            if anywhere and anywhere.status is Status.AGREES:
                return anywhere
        return Match(Status.UNKNOWN)

    def _counterparts(self, value: InnerValue) -> tuple[list[InnerValue], bool]:
        """The values that the same operation on the same line has in the first run, and whether it is just one."""
        first, second = (nodes.get(_line_of(value.node), []) for nodes in self._by_line)
        if len(first) != len(second):
            return [other for position in first for other in self._by_node[0][position]][:_MOST_CANDIDATES], False
        others = self._by_node[0][first[second.index(value.position)]]
        # A scan of another length has other passes, as a ring or a pipeline has. A while_loop only ends elsewhere.
        has_as_many = len(others) == len(self._by_node[1][value.position]) or self._is_cut_short
        if (has_as_many or value.node.loop == "while") and value.occurrence < len(others):
            return [others[value.occurrence]], True
        return others[:_MOST_CANDIDATES], False

    def _alike(self, value: InnerValue) -> list[InnerValue]:
        """The values of the first run that have a shape which this one can make up."""
        shapes = {_whole_dimensions(value.node, way) for way in _placements(value.node)}
        alike = (other for other in self._first if kind_of(other.node.shape).dimensions in shapes)
        return list(itertools.islice(alike, _MOST_CANDIDATES))

    def _matches_with(self, value: InnerValue, others: Sequence[InnerValue]) -> Iterator[Match]:
        own = kind_of(value.node.shape)
        for other in others:
            kind, first = kind_of(other.node.shape), other.rows[0]
            norm = float(sketches.norm(first))
            allowance = _MARGIN * other.noise + max(kind.floor, own.floor) * norm * (1 + bool(value.node.mesh))
            for dimensions, second, is_partial in _wholes(value):
                is_alike = dimensions == kind.dimensions
                size = float(sketches.distance(first, second)) if is_alike else math.inf
                if size > allowance and (self._is_order_free if is_alike else not value.node.mesh):
                    size = min(size, norm * unordered_gap(first, second, kind, own._replace(dimensions=dimensions)))
                if size <= allowance:
                    yield Match(Status.AGREES, size, allowance, first, second, other, is_partial)
                elif is_alike and not (is_partial and value.node.operation in operations.MOVES):  # as a halo is
                    yield Match(Status.DIFFERS, size, allowance, first, second, other)


def _best(matches: Iterator[Match]) -> Match | None:
    """The first that agrees, or else the first at all: `_wholes` gives the plainest reading first."""
    best = None
    for match in matches:
        if match.status is Status.AGREES:
            return match
        best = best or match
    return best


def _wholes(value: InnerValue) -> Iterator[tuple[tuple[int, ...], np.ndarray, str]]:
    """Yield the shape and sketch of each whole that the devices' parts may stand for, and `Match.is_partial`."""
    mesh, wholes = value.node.mesh, []
    for way, row in zip(_placements(value.node), value.rows):
        options = []  # for each mesh axis: what to divide by, and what that makes of the parts
        for axis, (placed_on, size) in enumerate(zip(way, mesh)):
            if placed_on is not None:  # the gradient of a shard's mean is too large until it is averaged
                options.append([(1, ""), (size, "mean")])
            elif value.varying >> axis & 1:
                options.append([(size, "mean"), (1, "sum")])
            else:
                options.append([(size, "")])
        for choice in itertools.product(*options):
            divisor = math.prod(size for size, _ in choice)
            scaled = row / divisor
            scaled[sketches.SQUARES] = 0  # the squares of parts that are added up say nothing
            partial = max((word for _, word in choice), default="")
            wholes.append((_whole_dimensions(value.node, way), scaled if mesh else row, partial))
    yield from sorted(wholes, key=lambda whole: bool(whole[2]))


def _placements(node: Node) -> list[sketches.Placement]:
    return sketches.placements(len(kind_of(node.shape).dimensions), len(node.mesh))


def _whole_dimensions(node: Node, placement: sketches.Placement) -> tuple[int, ...]:
    dimensions = list(kind_of(node.shape).dimensions)
    for axis, size in zip(placement, node.mesh):
        if axis is not None:
            dimensions[axis] *= size
    return tuple(dimensions)


def _values(inside: Inside, log: bytes) -> list[InnerValue]:
    """Read a log. A value's operands are those of its node's since its last time, or else the latest."""
    rows = np.frombuffer(log).reshape(-1, sketches.TAP_COLUMNS + sketches.LENGTH)
    by_node: dict[int, list[InnerValue]] = defaultdict(list)
    values = []
    for order, own in enumerate(np.split(rows, np.flatnonzero(rows[:, 1] == 0))[1:]):
        position, earlier = int(own[0, 0]), by_node[int(own[0, 0])]
        node = inside.nodes[position]
        value = InnerValue(node, position, order, len(earlier), own[:, sketches.TAP_COLUMNS :], int(own[0, 2]))
        since = earlier[-1].order if earlier else -1
        for operand in node.operands:
            latest_first = reversed(by_node[operand])
            recent = list(itertools.takewhile(lambda each: each.order > since, latest_first))  # noqa: B023
            value.operands += recent or by_node[operand][-1:]
        for constant in value.operands:  # one that stands on no line of its own gets that of its first use
            if constant.node.operation == operations.CONSTANT:
                constant.used_at = constant.used_at or node.frame
        earlier.append(value)
        values.append(value)
    return values


def _add_noise(values: Sequence[InnerValue], nudged: Sequence[Sequence[InnerValue]]) -> None:
    by_node = _by_node(values)
    for other in itertools.chain(*nudged):
        if other.occurrence < len(by_node[other.position]):
            value = by_node[other.position][other.occurrence]
            value.noise = max(value.noise, float(sketches.distance(value.rows[0], other.rows[0])))


def _by_node(values: Sequence[InnerValue]) -> dict[int, list[InnerValue]]:
    grouped = defaultdict(list)
    for value in values:
        grouped[value.position].append(value)
    return grouped


def _by_line(nodes: Sequence[Node]) -> dict[Hashable, list[int]]:
    grouped = defaultdict(list)
    for position, node in enumerate(nodes):
        grouped[_line_of(node)].append(position)
    return grouped


def _line_of(node: Node) -> Hashable:
    return node.frame, node.operation, node.within, node.is_backward
