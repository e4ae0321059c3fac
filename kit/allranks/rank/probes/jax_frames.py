"""All that we read from the frames of JAX's own functions, by their names and those of their variables.

JAX may rename any of them without an error here, so tests/probes/frame_checks.py tries each on the installed JAX.
Wrapping the functions would be no sounder: it misses a `from ... import` that came first, cannot see their
variables, and shows in tracebacks. This module does not import JAX.
"""

from __future__ import annotations

import inspect
import itertools
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from allranks.rank.probes import frames
from allranks.rank.probes.frames import variables

PMAP_WRAPPER = "_fun"  # pmap jits a function of this name around the user's
SHARD_MAP_WRAPPERS = ("_unnamed_function", "_unnamed_wrapped_function")  # as shard_map does outside jit, by version

_PMAP = "jax._src.pmap"
_MULTIHOST = "jax.experimental.multihost_utils"
_JIT_WRAPPERS = ("flax.nnx.transforms.compilation", "equinox._jit")
_KERAS_TRAINER = "keras.src.backend.jax.trainer"
_JAX = re.compile(r"/jax/(_src|experimental)/")
_DISPATCH = re.compile(r"/_src/(pjit|stages|interpreters/\w+)\.py$")
_PASSING_ON = re.compile(r"/(traceback_util|tree_util|tree|util|profiler)\.py$")
# An operator, such as `/`, is no more than its one launch.
_NUMERICAL = re.compile(r"/jax/_src/(scipy|numpy(?!/array_methods|/ufunc_api)|nn|ops|image|random|third_party)\b")


def is_in_jax(file: str) -> bool:
    """Whether this file is one of JAX's, which must have been imported."""
    return file.startswith(sys.modules["jax"].__path__[0] + os.sep)


def is_function_of_jax(code: CodeType) -> bool:
    """Whether this code is JAX's, and does more than pass a call on to another function."""
    return bool(_JAX.search(code.co_filename)) and not _PASSING_ON.search(code.co_filename)


def is_transformation(code: CodeType) -> bool:
    """Whether this code of JAX's runs a function that it has transformed, so that its own name says nothing."""
    return "<" in code.co_qualname or code.co_name == "__call__" or bool(_DISPATCH.search(code.co_filename))


def _module_of(frame: FrameType) -> object:
    return frame.f_globals.get("__name__")


# Jitted calls


class JitCall(NamedTuple):
    """A call of a jitted function, as the user has made it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static_positions: tuple[int, ...]
    static_names: tuple[str, ...]


def jit_call_in_progress() -> JitCall | None:
    """The call for which this thread is tracing, compiling or launching from Python."""
    if frame := _frame_of_jit():
        return _jit_call(frame)
    return None


def _frame_of_jit() -> FrameType | None:
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), 44):
        if frame.f_code.co_name in ("cache_miss", "jit_trace") and frame.f_code.co_filename.endswith("pjit.py"):
            return frame
    return None


def _jit_call(frame: FrameType) -> JitCall:
    names = variables(frame)
    if jitted := names.get("jit_func"):
        function, info = jitted._fun, jitted._jit_info
    else:
        function, info = names["fun"], names["jit_info"]
    if getattr(function, "__name__", "") == PMAP_WRAPPER and (call := _pmap_call(frame)):
        return call
    return JitCall(function, names["args"], names["kwargs"], info.static_argnums, info.static_argnames)


def _pmap_call(inner: FrameType) -> JitCall | None:
    for frame, _ in itertools.islice(traceback.walk_stack(inner), 10):
        if (_module_of(frame), frame.f_code.co_name) != (_PMAP, "wrapped"):
            continue
        names = variables(frame)
        if "infer_params" in names:
            given = inspect.getclosurevars(names["infer_params"]).nonlocals
            function, static = given["wrapped_fun"].f, given["static_broadcasted_tuple"]
            return JitCall(function, names["args"], names["kwargs"], static, ())
    return None


def wrapping_call() -> JitCall | None:
    """The call of `nnx.jit` or `equinox.filter_jit` that has made the jitted call in progress, if one has."""
    for frame in _callers_of_jit():
        if _module_of(frame) not in _JIT_WRAPPERS or frame.f_code.co_name not in ("__call__", "lower", "trace"):
            continue
        names = variables(frame)
        wrapper = names.get("self")
        if type(wrapper).__name__ in ("JitWrapped", "_JitWrapper"):
            return JitCall(wrapper.__wrapped__, names["args"], names["kwargs"], (), ())  # type: ignore[union-attr]
    return None


def keras_model() -> Any:
    """The model whose `fit`, `evaluate` or `predict` has made the jitted call in progress, or None."""
    for frame in _callers_of_jit():
        if _module_of(frame) == _KERAS_TRAINER:
            owner = variables(frame).get("self")
            if hasattr(type(owner), "trainable_variables"):
                return owner
    return None


def _callers_of_jit() -> Iterator[FrameType]:
    """The few frames that have led to the jitted call in progress, innermost first."""
    if frame := _frame_of_jit():
        for caller, _ in itertools.islice(traceback.walk_stack(frame), 10):
            if is_tracing(caller):
                return
            yield caller


def jit_is_called_by_user() -> bool:
    """Whether the user's code has made the jitted call in progress, as in `jax.jit(model.apply)(x)`.

    What a library compiles for its own use is beyond the user's reach.
    """
    is_past_jit = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file.endswith("pjit.py"):
            is_past_jit = True
        if is_past_jit and not is_in_jax(file) and not file.startswith(frames.PACKAGE):
            return frames.is_users(file)
    return False


def is_tracing(frame: FrameType) -> bool:
    """Whether the frames below this one run because JAX traces a function."""
    return _module_of(frame) == "jax._src.interpreters.partial_eval" and frame.f_code.co_name.startswith("trace_to_")


def leaf_being_mapped(stack: Sequence[FrameType]) -> object:
    """The leaf that the innermost tree_map on the stack has reached, or None."""
    for inner, outer in itertools.pairwise(stack):
        if outer.f_code.co_name == "tree_map" and inner.f_code.co_name == "<genexpr>":
            return next(iter(variables(inner).get("xs", ())), None)
    return None


# pmap and multihost_utils


class EqualityCheck(NamedTuple):
    """What `multihost_utils.assert_equal` has compared."""

    own: Any  # this rank's tree
    other: Any
    has_all: bool  # whether `other` has the values of all ranks; in JAX 0.7 it has those of rank 0


def launches_local_data() -> bool:
    """Whether this thread is in pmap or multihost_utils, which pass each host's own data off as global arrays."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = _module_of(frame)
        is_old_pmap = (module, frame.f_code.co_name) == ("jax._src.api", "cache_miss")
        if is_old_pmap or module in (_PMAP, _MULTIHOST):
            return True
    return False


def is_in_pmap() -> bool:
    """Whether the jitted call in progress is the one that pmap makes, as it does from jax 0.8 on."""
    return any(_module_of(frame) == _PMAP for frame in _callers_of_jit())


def is_in_eager_shard_map() -> bool:
    """Whether this thread is in a shard_map outside `jit`, which launches each operation by itself."""
    return any(frame.f_code.co_name == "_shard_map_impl" for frame, _ in traceback.walk_stack(sys._getframe()))


def is_named_barrier(code: CodeType) -> bool:
    return code.co_name == "sync_global_devices" and code.co_filename.endswith("multihost_utils.py")


def barrier_name(frame: FrameType) -> str:
    """The argument of a call of `sync_global_devices`."""
    return str(variables(frame).get(frame.f_code.co_varnames[0]))[:200]


def failed_equality_check(error: BaseException) -> EqualityCheck | None:
    """None unless `multihost_utils.assert_equal` has raised this error."""
    if not isinstance(error, AssertionError):
        return None
    own = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if _module_of(frame) == _MULTIHOST]
    if len(own) != 1 or own[0].f_code.co_name != "assert_equal":
        return None
    names = variables(own[0])
    if "out" in names:
        return EqualityCheck(names["in_tree"], names["out"], has_all=True)
    return EqualityCheck(names["in_tree"], names["expected"], has_all=False)


# Arrays


def processes_holding_unread_array(error: BaseException) -> set[int]:
    """If this error is that of reading an array of which this process has no part: the indices of those that have."""
    walked = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not walked or (_module_of(walked[-1]), walked[-1].f_code.co_name) != ("jax._src.array", "_value"):
        return set()
    sharding = variables(walked[-1])["self"].sharding
    if sharding.addressable_devices:
        return set()
    return {device.process_index for device in sharding.device_set}


# NaNs


def is_nan_replay(code: CodeType) -> bool:
    """Whether this is the function in which jax_debug_nans runs a call again."""
    return code.co_name == "maybe_recursive_nan_check"


def replayed_error(frame: FrameType) -> str:
    """Say, for the user, why jax_debug_nans is running a call again in this frame."""
    arguments = variables(frame)
    kind = getattr(arguments.get("e"), "ty", "nan")
    name = getattr(arguments.get("fun"), "__name__", "a function")
    return f"invalid value ({kind}) in the result of {name}"


def is_nan_signal(error: BaseException) -> bool:
    """Whether it is the error that JAX handles during that replay, and that the user never sees."""
    return type(error).__name__ == "InternalFloatingPointError"


def numerical_function() -> FrameType | None:
    """The outermost of JAX's numerical functions that this thread is in, below the code that called JAX."""
    found = None
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        file = frame.f_code.co_filename
        if frames.is_users(file):
            break
        if _NUMERICAL.search(file):
            found = frame
    return found
