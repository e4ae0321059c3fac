"""Sketch every value inside a program, into a log that the program carries along and returns.

No value is kept or gathered. Each is described by a `Node` as it is traced, and gets rows in the log at each pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from allranks.arrays.spelling import shape_of, spell_number
from allranks.rank.probes import frames
from allranks.rank.probes.jax.numbers import placements, recipes
from allranks.rank.probes.jax.private import jaxprs
from allranks.rank.probes.jax.walk import Context
from allranks.trace import operations, sketches
from allranks.trace.entries.base import Frame
from allranks.trace.entries.numbers import Node
from allranks.trace.records import digest

_WIDTH = sketches.TAP_COLUMNS + sketches.LENGTH
_MOST_AT_ONCE = 256  # rows that are added to the log together


class Log(NamedTuple):
    """Traced values, which pass through all loops, branches and maps. `NoTaps` leaves them empty."""

    rows: Any = None
    filled: Any = None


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

    log: Log = field(default_factory=Log)
    loop: str = ""  # the innermost that it lies in
    is_silent: bool = False
    axes: Mapping[Any, int] = field(default_factory=dict)  # that the enclosing shard_maps split
    mapped_at: Frame | None = None
    pending: list[tuple[int, Any]] = field(default_factory=list)  # a node, and its sketch for each placement

    @property
    def split(self) -> tuple[tuple[Any, int], ...]:
        """The name and size of each of the `axes` that has several devices."""
        return tuple((name, size) for name, size in self.axes.items() if size > 1)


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
        is_silent = outer.is_silent or (bool(outer.split) and not is_in_step)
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
        rows = jnp.zeros((sketches.MOST_TAPS + _MOST_AT_ONCE, _WIDTH), self._dtype)
        self.log = Log(rows, jnp.zeros((), np.int32))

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
        if body.is_silent or not placements.has_numbers(data):
            return Tap.joined(operands)
        node = self._node(operation, data, operands, context, applied)
        rows = placements.placed_sketches(data, body.split).astype(self._dtype)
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

    def _node(
        self, operation: str, data: Any, operands: Sequence[Tap], context: Context, applied: Applied | None
    ) -> Node:
        return Node(
            operation,
            shape_of(jax.typeof(data)),
            Tap.joined(operands).nodes,
            _frame(context),
            within=context.function.strip("_"),
            is_backward=context.is_backward,
            literals=tuple(operand.literal for operand in operands if operand.literal),
            parameters=_parameters(applied),
            loop=self._body.loop,
            mesh=tuple(size for _, size in self._body.split),
            mapped_at=self._body.mapped_at,
        )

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
        log, room = body.log, sketches.MOST_TAPS_IN_LOOPS if body.loop else sketches.MOST_TAPS
        has_room = log.filled + len(rows) <= room
        start = jnp.where(has_room, log.filled, sketches.MOST_TAPS)
        rows = placements.added_up(rows, body.axes, has_room)
        rows = jnp.concatenate([np.array(labels, self._dtype), rows], axis=1)
        written = _updated(log.rows, rows, start)
        body.log = Log(written, log.filled + has_room * np.int32(len(rows)))
        return body.log


def _updated(table: Any, rows: Any, start: Any) -> Any:
    """jax 0.7 wants both to have the same mesh in their types. A `where` that XLA drops again gives them that."""
    if jax.typeof(table).sharding.mesh != jax.typeof(rows).sharding.mesh:
        table, rows = jnp.where(True, table, rows[0, 0]), jnp.where(True, rows, table[0, 0])
    return jax.lax.dynamic_update_slice_in_dim(table, rows, start, 0)


def _parameters(applied: Applied | None) -> str:
    """Shardings and functions are left out, since they differ between the runs anyway."""
    if applied is None:
        return ""
    equation = applied.equation
    plain = {name: value for name, value in equation.params.items() if isinstance(value, int | float | str | tuple)}
    return f"{digest([item for item in sorted(plain.items()) if 'shard' not in item[0]]):x}"


def _frame(context: Context) -> Frame | None:
    return next(iter(frames.describe(place[:3] for place in context.places[:1])), None)
