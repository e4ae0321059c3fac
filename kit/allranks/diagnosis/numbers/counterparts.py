"""Find, for a value inside the second run's launch, the value of the first run that it stands for."""

from __future__ import annotations

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.numbers.gaps import is_marked_in_one, kind_of, unordered_gap
from allranks.diagnosis.numbers.inner_values import InnerValue, grouped_by_node, read_values, wholes_of
from allranks.trace import operations, sketches
from allranks.trace.entries.numbers import Inside, Node

_MARGIN = 2
_MOST_CANDIDATES = 400
_NEARLY_FULL = 0.9  # of the room in the log


class Status(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    UNKNOWN = enum.auto()  # the first run has no such value, as it has no halo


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


class Counterparts:
    """Goes by the operation and its line. Only a value whose line has no such operation may match any other."""

    def __init__(self, first: Inside, second: Inside, *, has_reordered_input: bool) -> None:
        self._first, self.values = read_values(first), read_values(second)
        self._is_order_free = has_reordered_input
        self._is_cut_short = sum(len(value.rows) for value in self.values) > _NEARLY_FULL * sketches.MOST_TAPS_IN_LOOPS
        self._by_node = grouped_by_node(self._first), grouped_by_node(self.values)
        self._by_line = _by_line(first.nodes), _by_line(second.nodes)
        self._matches: dict[InnerValue, Match] = {}

    def is_found_on_an_end(self, value: InnerValue) -> bool | None:
        """Whether the first or the last device ever has, at this value's node, a value that the first run has.

        A pipeline's stages do, and so does a halo at the end of the mesh. None if nothing of that shape is there.
        """
        kind = kind_of(value.node.shape)
        others = self._with_dimensions({kind.dimensions})
        if not others or not kind.step or not value.node.mesh:
            return None
        theirs = np.array([other.rows[0] for other in others])
        allowances = np.array([_allowance(other, value) for other in others])
        own = np.concatenate([each.on_end_devices for each in self._by_node[1][value.position][:_MOST_CANDIDATES]])
        if value.node.loop == "scan" and value.node.operation not in operations.COLLECTIVES:
            own = own[1::2]  # the first stage has the right values even where a later one has not
        own = own[sketches.norm(own) > 0]
        if not len(own):
            return None
        return bool(np.any(sketches.distance(own[:, np.newaxis], theirs) <= allowances))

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
            alike = self._with_dimensions({dimensions for dimensions, _, _ in wholes_of(value)})
            anywhere = _best(self._matches_with(value, alike))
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

    def _with_dimensions(self, shapes: set[tuple[int, ...]]) -> list[InnerValue]:
        alike = (other for other in self._first if kind_of(other.node.shape).dimensions in shapes)
        return list(itertools.islice(alike, _MOST_CANDIDATES))

    def _matches_with(self, value: InnerValue, others: Sequence[InnerValue]) -> Iterator[Match]:
        own = kind_of(value.node.shape)
        for other in others:
            kind, first = kind_of(other.node.shape), other.rows[0]
            norm, allowance = float(sketches.norm(first)), _allowance(other, value)
            for dimensions, second, is_partial in wholes_of(value):
                is_alike = dimensions == kind.dimensions
                size = float(sketches.distance(first, second)) if is_alike else math.inf
                if size > allowance and (self._is_order_free if is_alike else not value.node.mesh):
                    size = min(size, norm * unordered_gap(first, second, kind, own._replace(dimensions=dimensions)))
                if is_alike and not value.node.mesh and is_marked_in_one(first, second):  # as NaNs in place of zeros
                    size = max(size, norm or 1)
                if size <= allowance:
                    yield Match(Status.AGREES, size, allowance, first, second, other, is_partial)
                elif is_alike and not (is_partial and value.node.operation in operations.MOVES):  # as a halo is
                    yield Match(Status.DIFFERS, size, allowance, first, second, other)


def _allowance(first: InnerValue, second: InnerValue) -> float:
    floor = max(kind_of(each.node.shape).floor for each in (first, second))
    if second.node.mesh:  # the devices' sketches are added up, which rounds once more
        floor *= 2
    return _MARGIN * first.noise + floor * float(sketches.norm(first.rows[0]))


def _best(matches: Iterable[Match]) -> Match | None:
    """The first that agrees, or else the first at all: `wholes_of` gives the plainest reading first."""
    best = None
    for match in matches:
        if match.status is Status.AGREES:
            return match
        best = best or match
    return best


def _by_line(nodes: Sequence[Node]) -> dict[Hashable, list[int]]:
    grouped = defaultdict(list)
    for position, node in enumerate(nodes):
        grouped[_line_of(node)].append(position)
    return grouped


def _line_of(node: Node) -> Hashable:
    return node.frame, node.operation, node.within, node.is_backward
