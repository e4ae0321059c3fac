"""The values inside one run's launch, read from its log, and the wholes that they may stand for within shard_map."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from allranks.diagnosis.numbers.gaps import kind_of
from allranks.trace import operations, sketches
from allranks.trace.entries.base import Frame
from allranks.trace.entries.numbers import Inside, Node


@dataclass(eq=False)
class InnerValue:
    """What a node was at one time: in a loop, in one pass."""

    node: Node
    position: int  # of the node
    order: int  # among all values of the launch
    occurrence: int  # among those of its node
    rows: np.ndarray  # a sketch for each placement, and within shard_map then those of the first and the last device
    varying: int  # a bit for each mesh axis
    operands: list[InnerValue] = field(default_factory=list)
    used_at: Frame | None = None
    noise: float = 0.0  # how far rounding moves it

    @property
    def on_end_devices(self) -> np.ndarray:
        """Within shard_map: its sketches on the first device and on the last."""
        return self.rows[len(_placements(self.node)) :]


def read_values(inside: Inside) -> list[InnerValue]:
    """In the order of time, each with the noise that the nudged launches have shown."""
    values = _values(inside, inside.rows)
    _add_noise(values, [_values(inside, rows) for rows in inside.nudged])
    return values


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
    by_node = grouped_by_node(values)
    for other in itertools.chain(*nudged):
        if other.occurrence < len(by_node[other.position]):
            value = by_node[other.position][other.occurrence]
            value.noise = max(value.noise, float(sketches.distance(value.rows[0], other.rows[0])))


def grouped_by_node(values: Sequence[InnerValue]) -> dict[int, list[InnerValue]]:
    grouped = defaultdict(list)
    for value in values:
        grouped[value.position].append(value)
    return grouped


def wholes_of(value: InnerValue) -> Iterator[tuple[tuple[int, ...], np.ndarray, str]]:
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
