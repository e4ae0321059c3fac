"""What the frames of JAX's own functions say about a call."""

from __future__ import annotations

import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, NamedTuple

from allranks.rank.probes.callsite.operands import variables
from allranks.rank.probes.jax.private.imports import jaxlib


class JitCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static_positions: tuple[int, ...]
    static_names: tuple[str, ...]


def jit_call_in_progress() -> JitCall | None:
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), 40):
        if frame.f_code.co_name in ("cache_miss", "jit_trace") and frame.f_code.co_filename.endswith("pjit.py"):
            names = variables(frame)
            jitted = names.get("jit_func")
            function, info = (jitted._fun, jitted._jit_info) if jitted else (names["fun"], names["jit_info"])
            call = JitCall(function, names["args"], names["kwargs"], info.static_argnums, info.static_argnames)
            if getattr(function, "__name__", "") == "_fun":
                return _pmap_call(frame) or call
            return call
    return None


def _pmap_call(inner: FrameType) -> JitCall | None:
    """pmap jits a wrapper of its own, called `_fun`, around the user's function."""
    for frame, _ in itertools.islice(traceback.walk_stack(inner), 10):
        if frame.f_code.co_name == "wrapped" and frame.f_globals.get("__name__") == "jax._src.pmap":
            names = variables(frame)
            if "infer_params" in names:
                given = inspect.getclosurevars(names["infer_params"]).nonlocals
                function, static = given["wrapped_fun"].f, given["static_broadcasted_tuple"]
                return JitCall(function, names["args"], names["kwargs"], static, ())
    return None


def launches_local_data() -> bool:
    """Whether this thread is in pmap or multihost_utils, which pass each host's own data off as global arrays."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        is_old_pmap = module == "jax._src.api" and function == "cache_miss"
        if is_old_pmap or module in ("jax._src.pmap", "jax.experimental.multihost_utils"):
            return True
    return False


def failed_equality_check(error: BaseException) -> tuple[Any, Any, bool] | None:
    """If `multihost_utils.assert_equal` raised this: this rank's tree, what it was compared with, and whether that has
    the values of all ranks. JAX 0.7 compares with those of rank 0.
    """
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in stack if frame.f_globals.get("__name__") == "jax.experimental.multihost_utils"]
    if not isinstance(error, AssertionError) or [frame.f_code.co_name for frame in own] != ["assert_equal"]:
        return None
    names = variables(own[0])
    return names["in_tree"], names.get("out", names.get("expected")), "out" in names


def stack_reader() -> Callable[[], Hashable]:
    """It gives the code and instruction of every frame as one key, in C. None while JAX keeps no tracebacks."""
    reader: Callable[[], Hashable] = jaxlib().Traceback.get_traceback
    return reader


def is_tracing(frame: FrameType) -> bool:
    """Whether the frames below this one run because JAX traces a function."""
    is_tracer = frame.f_globals.get("__name__") == "jax._src.interpreters.partial_eval"
    return is_tracer and frame.f_code.co_name.startswith("trace_to_")
