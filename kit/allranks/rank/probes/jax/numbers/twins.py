"""Compile and launch a program's twin, which computes the same from the same inputs but returns only sketches.

All ranks of the program do so together, just before its real launch. The twin leaves no records, and donates nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from allranks.arrays.leaves import local_values
from allranks.rank.probes.jax.numbers import taps
from allranks.rank.probes.jax.numbers.nudges import NudgedWalk, precision
from allranks.rank.probes.jax.private import dispatching, jaxprs, refs
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.functions import JittedFunction
from allranks.rank.probes.jax.walk import Context, acts_outside
from allranks.trace import operations, sketches
from allranks.trace.entries.numbers import Inside, Node, Rounding

_MORE_MEMORY = 0.1  # of what the real launch needs
_SPARE_BYTES = 32 << 20
_AUTO = jax.sharding.AxisType.Auto


class NoTwin(Exception):
    """Its message completes "since ..."."""


def check_repeatable(jaxpr: Any) -> None:
    if jaxpr is None:
        raise NoTwin("its program was not traced in this process")
    if refs.are_used(jaxpr) or any(map(acts_outside, jaxpr.effects)):
        raise NoTwin("it has effects, so it must not run twice")


def nudged_for_good(jaxpr: Any) -> Any:
    """The jaxpr to compile in a run that is rounded otherwise throughout."""
    if refs.are_used(jaxpr) or any(map(acts_outside, jaxpr.effects)):
        return jaxpr

    def nudged(*inputs: Any) -> list[Any]:
        return [result.data for result in NudgedWalk(jnp.float32(1), taps.NoTaps()).launch(jaxpr, inputs)]

    with _usual_options():
        return jaxprs.traced_like(jaxpr, nudged)


class Twin:
    """Knows how a program lays out its arguments, and how much memory it takes."""

    def __init__(self, executable: Executable, function: JittedFunction) -> None:
        self._jaxpr = function.jaxpr
        self._argument_shardings = executable.argument_shardings()[function.constants :]
        self._result_shardings = [sharding for sharding, _ in executable.results()]
        self._bytes = executable.bytes_needed()
        self._compiled: Any = None

    def rounding(self, call: int, inputs: Sequence[Any]) -> Rounding:
        """Measure how far rounding moves the results. Nudges in both directions tip every close comparison."""
        steps = _steps(inputs)
        up = _launch(self._compiled, 1, steps, inputs)[0]
        down = _launch(self._compiled, -1, steps, inputs)[0]
        far = _launch(self._compiled, 1, np.maximum(steps, sketches.COARSE), inputs)[0]
        fine, coarse = sketches.distance(up, down) / 2, sketches.distance(far, down)
        return Rounding(call, tuple(np.nan_to_num(fine).tolist()), tuple(np.nan_to_num(coarse).tolist()))

    def inside(self, inputs: Sequence[Any], result: int, drifts: Sequence[float]) -> Inside:
        """Sketch the values on the way to one result. With `drifts`, also with the inputs nudged that far."""
        check_repeatable(self._jaxpr())
        jaxpr = jaxprs.cut_down(self._jaxpr(), result)
        nodes: list[Node] = []

        def tapped(strength: Any, amounts: Any, *arguments: Any) -> Any:
            log = taps.Taps()
            walk = NudgedWalk(strength if drifts else None, log)
            [output] = walk.launch(jaxpr, arguments, amounts if drifts else None)
            log.add(operations.RESULT, _placed(output.data, self._result_shardings[result]), [output.tap], Context())
            nodes[:] = log.nodes
            return log.flushed()

        compiled = self._compile(tapped, inputs)
        amounts = _steps(inputs)
        strengths = [0]
        if drifts:
            amounts, strengths = np.maximum(amounts, drifts), [0, 1, -1]
        logs = []
        for strength in strengths:
            rows, count = _launch(compiled, strength, amounts, inputs)
            logs.append(rows[: int(count)].tobytes())
        return Inside(tuple(nodes), logs[0], tuple(logs[1:]))

    def prepare(self, inputs: Sequence[Any]) -> None:
        """Compile what `rounding` launches."""
        jaxpr = self._jaxpr()
        check_repeatable(jaxpr)

        def nudged(strength: Any, amounts: Any, *arguments: Any) -> Any:
            results = NudgedWalk(strength, taps.NoTaps()).launch(jaxpr, arguments, amounts)
            rows = [taps.sketch(_placed(each.data, where)) for each, where in zip(results, self._result_shardings)]
            return jnp.stack(rows)

        compiled = self._compile(nudged, inputs)
        arguments, on_top = self._bytes
        allowed = on_top + max(_MORE_MEMORY * (arguments + on_top), _SPARE_BYTES)
        if compiled.memory_analysis().temp_size_in_bytes > allowed:
            raise NoTwin("that would take more memory than the launch itself")
        self._compiled = compiled

    def _compile(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        options: dict[str, Any] = {"in_shardings": (None, None, *self._argument_shardings)}
        for sharding in (*self._argument_shardings, *self._result_shardings):
            if isinstance(sharding, NamedSharding):
                options["out_shardings"] = NamedSharding(sharding.mesh, jax.P())
        with _usual_options():
            return jax.jit(function, **options).lower(np.float32(0), list(_steps(inputs)), *inputs).compile()


def _launch(compiled: Any, strength: int, amounts: np.ndarray, inputs: Sequence[Any]) -> list[np.ndarray]:
    with _usual_options():
        arguments = [np.float32(strength), *(strength * amounts).astype(np.float32), *inputs]
        return [local_values(each).astype(np.float64) for each in dispatching.launch_unseen(compiled, arguments)]


def _steps(inputs: Sequence[Any]) -> np.ndarray:
    """One step of each input's type, relative to its size."""
    precisions = [precision(data) for data in inputs]
    return np.array([found.epsilon if found else 0 for found in precisions], np.float32)


def _placed(data: Any, sharding: Any) -> Any:
    """Lay a result out as the real program does, since that steers how XLA splits the work."""
    is_left_to_xla = isinstance(sharding, NamedSharding) and set(sharding.mesh.axis_types) == {_AUTO}
    if is_left_to_xla and not jax.dtypes.issubdtype(jax.typeof(data).dtype, jax.dtypes.extended):
        return jax.lax.with_sharding_constraint(data, sharding)
    return data


@contextlib.contextmanager
def _usual_options() -> Iterator[None]:
    """The user's strict settings are meant for the user's code."""
    with (
        jaxprs.untransformed(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.no_tracing(False),
    ):
        yield
