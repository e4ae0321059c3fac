"""Sketch every value inside a program, into a log that the program carries along and returns.

No value is kept or gathered. Within shard_map the devices add up their sketches, once for each way in which their parts
may make up a whole, since only the other run can tell which is meant.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from allranks.arrays import projections
from allranks.arrays.spelling import shape_of, spell_number
from allranks.rank.probes import frames
from allranks.rank.probes.jax.numbers import recipes
from allranks.rank.probes.jax.private import jaxprs
from allranks.rank.probes.jax.walk import Context
from allranks.trace import operations, sketches
from allranks.trace.entries.base import Frame
from allranks.trace.entries.numbers import Node
from allranks.trace.records import digest

_WIDTH = sketches.TAP_COLUMNS + sketches.LENGTH
_HASHES = 8191
_MOST_AT_ONCE = 256  # rows that are added to the log together

Log = Any  # its rows, and how many are filled


class Tap(NamedTuple):
    """What a value is to the log: the nodes that stand for it, or a plain number."""

    nodes: tuple[int, ...] = ()
    literal: str = ""

    @staticmethod
    def joined(taps: Iterable[Tap]) -> Tap:
        nodes: dict[int, None] = {}
        for tap in taps:
            nodes |= dict.fromkeys(tap.nodes)
        return Tap(tuple(nodes))


class Applied(NamedTuple):
    """An equation, and the data that it has got."""

    equation: Any
    operands: Sequence[Any]


@dataclass
class Body:
    """The jaxpr that is being traced: the program, or the body of a loop, branch or map."""

    log: Log = ()
    loop: str = ""  # the innermost that it lies in
    is_silent: bool = False
    axes: Mapping[Any, int] = field(default_factory=dict)  # that the enclosing shard_maps split
    mapped_at: Frame | None = None
    pending: list[tuple[int, Any]] = field(default_factory=list)  # a node, and its sketch for each placement


class NoTaps:
    """Takes the place of `Taps` in a walk that only nudges."""

    def __init__(self) -> None:
        self._body = Body()

    @property
    def log(self) -> Log:
        return self._body.log

    @log.setter
    def log(self, log: Log) -> None:
        self._body.log = log

    def literal(self, data: Any) -> Tap:
        return Tap()

    def add(
        self, operation: str, data: Any, operands: Sequence[Tap], context: Context, applied: Applied | None = None
    ) -> Tap:
        """Log an operation's result."""
        return Tap()

    def add_operand(self, state: Tap, result: Tap) -> None:
        """Note what becomes a loop's state in its next pass."""

    def flushed(self) -> Log:
        """The log, with all values so far."""
        return self.log

    def in_body(self, log: Log, *, loop: str = "", is_in_step: bool = True) -> Any:
        """A context for the body of a loop or branch. Devices that are not in step there cannot add up sketches."""
        outer = self._body
        is_silent = outer.is_silent or (max(outer.axes.values(), default=1) > 1 and not is_in_step)
        return self._inside(replace(outer, loop=loop or outer.loop, is_silent=is_silent), log)

    def in_map(self, log: Log, equation: Any, context: Context) -> Any:
        """A context for the body of a shard_map. Its place is the mapped function, since its caller says little."""
        outer, place = self._body, jaxprs.definition(equation.params["jaxpr"])
        mapped_at = _frame(context)
        if place and frames.is_users(place[0]):
            mapped_at = frames.describe([place])[0]
        axes = {**outer.axes, **jaxprs.mapped_axes(equation)}
        return self._inside(replace(outer, axes=axes, mapped_at=mapped_at), log)

    @contextlib.contextmanager
    def _inside(self, body: Body, log: Log) -> Iterator[Body]:
        outer, self._body = self._body, body
        body.log, body.pending = log, []
        try:
            yield body
            self.flushed()
        finally:
            self._body = outer

    @contextlib.contextmanager
    def undone_by_errors(self) -> Iterator[None]:
        log = self.flushed()
        try:
            yield
        except Exception:
            self.log = log
            raise


class Taps(NoTaps):
    """Use it within the function that is traced, and end with `flushed`."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._dtype = jax.dtypes.canonicalize_dtype(np.float64)
        self.log = jnp.zeros((sketches.MOST_TAPS + _MOST_AT_ONCE, _WIDTH), self._dtype), jnp.zeros((), np.int32)

    def literal(self, data: Any) -> Tap:
        if np.ndim(data) or not jax.dtypes.issubdtype(np.asarray(data).dtype, np.number):
            return Tap()
        return Tap(literal=spell_number(np.asarray(data).item()))

    def add(
        self, operation: str, data: Any, operands: Sequence[Tap], context: Context, applied: Applied | None = None
    ) -> Tap:
        body = self._body
        if operation in operations.CHANGES_OF_TYPE and len(operands) == 1:
            return operands[0]
        if body.is_silent or not _has_numbers(data):
            return Tap.joined(operands)
        split = tuple((name, size) for name, size in body.axes.items() if size > 1)
        node = Node(
            operation,
            shape_of(jax.typeof(data)),
            Tap.joined(operands).nodes,
            _frame(context),
            within=context.function.strip("_"),
            is_backward=context.is_backward,
            literals=tuple(operand.literal for operand in operands if operand.literal),
            parameters=_parameters(applied),
            loop=body.loop,
            mesh=tuple(size for _, size in split),
            mapped_at=body.mapped_at,
        )
        rows = _placed_sketches(data, split).astype(self._dtype)
        if applied and not body.axes:
            literals = [operand.literal for operand in operands]
            node = msgspec.structs.replace(node, recipe=recipes.recipe_of(*applied, literals))
            if node.recipe and operation in operations.INDEXING:
                rows = jnp.concatenate([rows, recipes.index_rows(*applied, literals, self._dtype)])
        if sum(len(each) for _, each in body.pending) + len(rows) > _MOST_AT_ONCE:
            self.flushed()
        body.pending.append((len(self.nodes), rows))
        self.nodes.append(node)
        return Tap((len(self.nodes) - 1,))

    def add_operand(self, state: Tap, result: Tap) -> None:
        for position in state.nodes:
            node = self.nodes[position]
            if node.operation == operations.LOOP_STATE:
                self.nodes[position] = msgspec.structs.replace(node, operands=(*node.operands, *result.nodes))

    def flushed(self) -> Log:
        body = self._body
        if not body.pending:
            return body.log
        labels = []
        for node, rows in body.pending:
            labels += [(node, placement) for placement in range(len(rows))]
        rows = jnp.concatenate([rows for _, rows in body.pending])
        body.pending = []

        # A full log is written past its end. Loops leave room for what follows them.
        log, count = body.log
        has_room = count + len(rows) <= (sketches.MOST_TAPS_IN_LOOPS if body.loop else sketches.MOST_TAPS)
        rows = jnp.concatenate([np.array(labels, self._dtype), _added_up(rows, body.axes, has_room)], axis=1)
        start = jnp.where(has_room, count, sketches.MOST_TAPS)
        body.log = jax.lax.dynamic_update_slice_in_dim(log, rows, start, 0), count + has_room * np.int32(len(rows))
        return body.log


def sketch(data: Any) -> Any:
    """The sketch of a global array, within a program."""
    if not _has_numbers(data):
        return jnp.zeros(sketches.LENGTH, np.float32)
    return _placed_sketches(data, ())[0]


def _has_numbers(data: Any) -> bool:
    kind = jax.typeof(data)
    if not isinstance(kind, jax.core.ShapedArray) or not kind.size:
        return False
    return any(jax.dtypes.issubdtype(kind.dtype, each) for each in (np.number, np.bool_, jax.dtypes.prng_key))


@functools.partial(jax.jit, static_argnums=1)
def _placed_sketches(data: Any, split: tuple[tuple[Any, int], ...]) -> Any:
    """This device's sketch for each of the `placements`, and two that only the first and the last device fill.

    `split` has the name and size of each mesh axis.
    """
    is_key = jax.dtypes.issubdtype(data.dtype, jax.dtypes.prng_key)
    dimensions = data.ndim
    if is_key:
        data = jax.random.key_data(data)
    is_key |= data.dtype == np.uint32
    if not split:
        return projections.sketch_in_program(data, (0,) * data.ndim, jnp, is_key=is_key)[np.newaxis]

    numbers, marked = projections.cleared(projections.numbers_of(jnp.atleast_1d(data), jnp, is_key=is_key), jnp)
    ways = sketches.placements(dimensions, len(split))
    factors = []
    for axis, length in enumerate(numbers.shape):
        starts = jnp.stack([length * _position(axis, way, split) for way in ways])
        indices = np.arange(length, dtype=np.int32)[:, np.newaxis] + starts
        factors.append(projections.signs(indices, axis, numbers.dtype, jnp).reshape(length, -1))
    sums = projections.project(numbers, factors, jnp).reshape(len(ways), sketches.SUMS)
    rest = jnp.stack([jnp.sum(numbers * numbers), marked])
    rows = jnp.concatenate([sums, jnp.broadcast_to(rest, (len(ways), 2))], axis=1)
    device = _position(0, (0,) * len(split), split)
    is_at_end = jnp.stack([device == 0, device == math.prod(size for _, size in split) - 1])
    return jnp.concatenate([rows, rows[:1] * is_at_end[:, np.newaxis]])


def _position(axis: int, placement: sketches.Placement, split: Sequence[tuple[Any, int]]) -> Any:
    """How many devices' parts lie before this one's, on one axis of the value."""
    position = np.int32(0)
    for placed_on, (name, size) in zip(placement, split):
        if placed_on == axis:
            position = position * size + jax.lax.axis_index(name)
    return position


def _parameters(applied: Applied | None) -> str:
    """Shardings and functions are left out, since they differ between the runs anyway."""
    if applied is None:
        return ""
    equation = applied.equation
    plain = {name: value for name, value in equation.params.items() if isinstance(value, int | float | str | tuple)}
    return f"{digest([item for item in sorted(plain.items()) if 'shard' not in item[0]]):x}"


def _added_up(rows: Any, axes: Mapping[Any, int], is_wanted: Any) -> Any:
    """The sums of the devices' rows, each after a bit for each mesh axis along which they differ.

    One collective does both, since a loop may make it at each pass: a hash of each row, times the device's distance
    from the middle of an axis, adds up to zero if the rows are equal.
    """
    if not axes:
        return jnp.pad(rows, ((0, 0), (1, 0)))
    bits = jax.lax.bitcast_convert_type(rows.astype(np.float32), np.uint32)
    hashes = (bits % _HASHES).sum(axis=1, keepdims=True) % _HASHES
    moments = []
    for name, size in axes.items():
        if size > 1:
            moments.append(hashes.astype(rows.dtype) * (2 * jax.lax.axis_index(name) - (size - 1)))
    own = jnp.concatenate([rows, *moments], axis=1)
    total = jax.lax.cond(is_wanted, lambda: jax.lax.psum(own, tuple(axes)), lambda: jnp.zeros(own.shape, own.dtype))
    sums, moments = total[:, : sketches.LENGTH], total[:, sketches.LENGTH :]
    varying = ((moments != 0) * 2 ** np.arange(moments.shape[1])).sum(axis=1, keepdims=True)
    return jnp.concatenate([varying.astype(rows.dtype), sums], axis=1)


def _frame(context: Context) -> Frame | None:
    return next(iter(frames.describe(place[:3] for place in context.places[:1])), None)
