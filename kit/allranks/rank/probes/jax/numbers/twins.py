"""Compile and launch a program's twin, which computes the same from the same inputs, but rounds otherwise.

The ranks that meet in the program do so together, just before its real launch. The twin leaves no records, and
donates nothing.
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
from allranks.rank.probes.jax.numbers import placements, shards, taps
from allranks.rank.probes.jax.numbers.nudges import NudgedWalk, ReplacingWalk, precision
from allranks.rank.probes.jax.private import dispatching, jaxprs, locations, refs
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.functions import JittedFunction
from allranks.rank.probes.jax.private.keys import has_key_type
from allranks.rank.probes.jax.walk import Context, acts_outside, first_line
from allranks.trace import operations, sketches
from allranks.trace.entries.numbers import Inside, Node, Rounding
from allranks.verbose import tolerate

_MORE_MEMORY = 0.1  # of what the real launch needs
_SPARE_BYTES = 32 << 20
_MOST_DONATED_BYTES = 8 << 20  # for which the results of a twin may take new memory
_MOST_UNOPTIMISED_BYTES = 32 << 20  # A smaller program without loops takes far longer to optimise than to run.
_AUTO = jax.sharding.AxisType.Auto


class NoTwin(Exception):
    """Its message completes "since ..."."""


def nudged_for_good(jaxpr: Any) -> Any:
    """The jaxpr to compile in a run that is rounded otherwise throughout."""
    if _has_effects(jaxpr):
        return jaxpr

    def nudged(*inputs: Any) -> list[Any]:
        return [result.data for result in ReplacingWalk(jnp.float32(1), taps.NoTaps()).launch(jaxpr, inputs)]

    with usual_options():
        return jaxprs.traced_like(jaxpr, nudged)


class Twin:
    """Knows how a program lays out its arrays, and how much memory it takes.

    A twin returns the program's results, and each rank sketches its shards. Where those would take much more memory
    than the real ones, it sketches them itself. That takes longer to compile, and adds a collective, so it is done only
    if `is_in_step`: all ranks of the program meet in it anyway.
    """

    def __init__(self, executable: Executable, function: JittedFunction, signature: int, *, is_in_step: bool) -> None:
        self._name = f"twin_{signature:x}"
        self._jaxpr = function.jaxpr
        self._argument_shardings = executable.argument_shardings()[function.constants :]
        self._result_shardings = [sharding for sharding, _ in executable.results()]
        self._bytes = executable.bytes_needed()
        self._is_on_cpu = executable.devices()[0].platform == "cpu"
        self._returns_sketches = is_in_step and self._bytes.donated > _MOST_DONATED_BYTES
        self._compiled: Any = None
        self.obstacle = "--numbers had stopped"  # why `rounding` cannot be called

    def prepare(self, inputs: Sequence[Any]) -> None:
        """Compile what `rounding` launches, or else set the `obstacle`."""
        try:
            self._compiled, self.obstacle = self._compile_nudged(inputs), ""
        except Exception as error:
            self.obstacle = _obstacle(error)

    def rounding(self, inputs: Sequence[Any]) -> Rounding:
        """Measure how far rounding moves the results. Nudges in both directions tip every close comparison."""
        steps = _steps(inputs)
        try:
            up = self._sketches(1, steps, inputs)
            down = self._sketches(-1, steps, inputs)
            far = self._sketches(1, np.maximum(steps, sketches.COARSE), inputs)
        except Exception as error:
            self.obstacle = _obstacle(error)
            return Rounding(0, obstacle=self.obstacle)
        fine, coarse = sketches.distance(up, down) / 2, sketches.distance(far, down)
        return Rounding(0, tuple(np.nan_to_num(fine).tolist()), tuple(np.nan_to_num(coarse).tolist()))

    def inside(self, inputs: Sequence[Any], result: int, drifts: Sequence[float]) -> Inside:
        """Sketch the values on the way to one result. With `drifts`, also with the inputs nudged that far."""
        try:
            return self._inside(inputs, result, drifts)
        except Exception as error:  # all ranks fail alike
            return Inside(obstacle=_obstacle(error))

    def _sketches(self, strength: int, amounts: np.ndarray, inputs: Sequence[Any]) -> np.ndarray:
        """Of the twin's results. Those of this rank's shards are scaled up to stand for the whole."""
        results = _launch(self._compiled, strength, amounts, inputs)
        if self._returns_sketches:
            return _read(results[0])
        rows = shards.Rows()
        rows.add(shards.Plan(results, list(map(has_key_type, results))), results)
        own = rows.read().astype(np.float64)
        return np.asarray(own / np.sqrt(own[:, sketches.SHARE, np.newaxis]))

    def _compile_nudged(self, inputs: Sequence[Any]) -> Any:
        jaxpr = self._repeatable_jaxpr()

        def nudged(strength: Any, amounts: Any, *arguments: Any) -> Any:
            results = [each.data for each in NudgedWalk(strength, taps.NoTaps()).launch(jaxpr, arguments, amounts)]
            if self._returns_sketches:
                return jnp.stack(list(map(placements.sketch, map(_placed, results, self._result_shardings))))
            return results

        options = {"out_shardings": self._replicated() if self._returns_sketches else self._result_shardings}
        is_small = self._bytes.arguments + self._bytes.on_top < _MOST_UNOPTIMISED_BYTES
        if self._is_on_cpu and is_small and not jaxprs.primitives_in(jaxpr) & {"scan", "while"}:
            options["compiler_options"] = {"xla_backend_optimization_level": 0}
        compiled = self._compile(nudged, inputs, **options)

        stats, real = compiled.memory_analysis(), self._bytes
        allowed = real.on_top + max(_MORE_MEMORY * (real.arguments + real.on_top), _SPARE_BYTES)
        if stats.temp_size_in_bytes + stats.output_size_in_bytes > allowed:
            raise NoTwin("that would take more memory than the launch itself")
        return compiled

    def _inside(self, inputs: Sequence[Any], result: int, drifts: Sequence[float]) -> Inside:
        jaxpr = jaxprs.cut_down(self._repeatable_jaxpr(), result)
        nodes: list[Node] = []

        def tapped(strength: Any, amounts: Any, *arguments: Any) -> Any:
            log = taps.Taps()
            walk = NudgedWalk(strength if drifts else None, log)
            [output] = walk.launch(jaxpr, arguments, amounts if drifts else None)
            log.add(operations.RESULT, _placed(output.data, self._result_shardings[result]), [output.tap], Context())
            nodes[:] = log.nodes
            return log.flushed()

        compiled = self._compile(tapped, inputs, out_shardings=self._replicated())
        amounts = _steps(inputs)
        strengths = [0]
        if drifts:
            amounts, strengths = np.maximum(amounts, drifts), [0, 1, -1]
        logs = []
        for strength in strengths:
            rows, count = map(_read, _launch(compiled, strength, amounts, inputs))
            logs.append(rows[: int(count)].tobytes())
        return Inside(tuple(nodes), logs[0], tuple(logs[1:]))

    def _repeatable_jaxpr(self) -> Any:
        jaxpr = self._jaxpr()
        if jaxpr is None:
            raise NoTwin("JAX no longer has its trace, or never had")
        if _has_effects(jaxpr):
            raise NoTwin("it has effects, so it must not run twice")
        if any(sharding.memory_kind == "pinned_host" for sharding in self._shardings):
            raise NoTwin("it has arrays in pinned host memory")
        if not all(isinstance(variable.aval, jax.core.ShapedArray) for variable in jaxprs.opened(jaxpr)[0].invars):
            raise NoTwin("it takes a token")
        return jaxpr

    @property
    def _shardings(self) -> list[Any]:
        return [*self._result_shardings, *self._argument_shardings]

    def _replicated(self) -> Any:
        for sharding in self._shardings:
            if isinstance(sharding, NamedSharding):
                return NamedSharding(sharding.mesh, jax.P())
        return None

    def _compile(self, function: Callable[..., Any], inputs: Sequence[Any], **options: Any) -> Any:
        arguments = [np.float32(0), list(_steps(inputs))]
        variables = jaxprs.opened(self._jaxpr())[0].invars
        for data, variable, sharding in zip(inputs, variables, self._argument_shardings, strict=True):
            kind = variable.aval
            if has_key_type(kind):  # C++ dispatch hands us its bare words
                data = jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)
            arguments.append(data)
        shardings = None, None, *self._argument_shardings
        return compile_apart(self._name, function, arguments, in_shardings=shardings, **options)


def compile_apart(name: str, function: Callable[..., Any], arguments: Sequence[Any], **options: Any) -> Any:
    """Compile a program whose fingerprint, by which gloo may pair it, is the same on all ranks.

    So it has no source lines, which JAX's caches take from whatever a rank did first. `name` tells it from its like.
    """
    function.__name__ = name
    with usual_options(), locations.separate_caches():
        return jax.jit(function, **options).lower(*arguments).compile()


@contextlib.contextmanager
def usual_options() -> Iterator[None]:
    """The user's strict settings are meant for the user's code."""
    with (
        jaxprs.untransformed(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.no_tracing(False),
        jax.check_tracer_leaks(False),
        jax.log_compiles(False),
    ):
        yield


def _launch(compiled: Any, strength: int, amounts: np.ndarray, inputs: Sequence[Any]) -> list[Any]:
    with usual_options():
        arguments = [np.float32(strength), *(strength * amounts).astype(np.float32), *inputs]
        return dispatching.launch_unseen(compiled, arguments)


def _read(array: Any) -> np.ndarray:
    with jax.transfer_guard("allow"):
        return local_values(array).astype(np.float64)


def _has_effects(jaxpr: Any) -> bool:
    return refs.are_used(jaxpr) or any(map(acts_outside, jaxpr.effects))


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


def _obstacle(error: Exception) -> str:
    if isinstance(error, NoTwin):
        return str(error)
    with tolerate("run a program's twin", jax.errors.JaxRuntimeError, Exception):
        raise error
    return f"JAX would not run it so ({first_line(error).rstrip('.')})"
