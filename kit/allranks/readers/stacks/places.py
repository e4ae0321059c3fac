"""Say what a thread is in, from its Python stack, its native stack if there is one, and the source of its line."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from allranks.agent.stacks import communication_layer
from allranks.runtimes import calls
from allranks.runtimes.calls import Form, Purpose
from allranks.source.structure import position
from allranks.trace.entries.base import Frame
from allranks.trace.sightings import DETECTING_THE_CLUSTER, IN_A_PROGRAM, ThreadPlace, ThreadState

# Queues, sockets, strings, arrays and files have methods of these names too.
_COMMON_WORDS = (
    "send", "recv", "wait", "test", "split", "clone", "dup", "init", "finalize", "scan", "reduce",
    "create", "open", "close", "Create", "Open", "Close",
)  # fmt: skip
_MPI_FUNCTION = re.compile(r"P?MPI_([A-Z][a-z_]+?)(_c)?")
_OF_MPI4PY = re.compile(r"mpi4py\.MPI\.\w+\.([A-Za-z]\w*)")  # a traceback has the frames of its methods
_GLOO = re.compile(r"gloo::|Gloo")
_XLA_COLLECTIVE = re.compile(r"(AllReduce|AllGather|AllToAll|ReduceScatter|CollectivePermute)")

# JAX's own frames, as `file:function`.
_STARTING = re.compile(r"/jax/_src/distributed\.py:initialize$")
_DETECTING = re.compile(r"/jax/_src/clusters/cluster\.py:auto_detect_")
_EXITING = re.compile(r"/jax/_src/distributed\.py:shutdown$")
# Here the ranks exchange their devices.
_BACKEND = re.compile(r"/(jax/_src/xla_bridge|jaxlib/xla_client)\.py:make_\w+_client$")
_TRACING = re.compile(r"/jax/_src/interpreters/partial_eval\.py:trace_to_")
_COMPILING = re.compile(r"/jax/_src/(compiler\.py:|interpreters/mlir\.py:lower_jaxpr_to_module)")
_AWAITING = re.compile(
    r"/jax/_src/(interpreters/pxla\.py:__call__|array\.py:(_value|block_until_ready)|dispatch\.py:(block_until_ready"
    r"|apply_primitive)|api\.py:(block_until_ready|try_to_block)|stages\.py:__call__|pjit\.py:_pjit_call_impl\w*)$"
    r"|/jax/(_src/)?(interpreters/\w+|dispatch)\.py:_?execute_\w+$"  # in older versions, which logs may show
)
_MULTIHOST = re.compile(r"/jax/experimental/multihost_utils\.py:([a-z]\w*)$")
_AWAITS_A_THREAD = re.compile(r"/threading\.py:(join|_shutdown)$|/concurrent/futures/")
_METHOD = re.compile(r"\.(\w+)\(")
_EXECUTING = re.compile(r"BlockUntilReady|LoadedExecutable::Execute|PjitFunction::Call|jax::PyArray::|Await")
_COORDINATING = re.compile(r"Coordination\w+::\w*(Barrier|KeyValue|GetAliveTasks)")
_CLIENT_METHODS = {"wait_at_barrier", "get_live_nodes", "blocking_key_value_get", "blocking_key_value_get_bytes"}

IN_MPI_FINALIZE = ThreadPlace(ThreadState.EXITING, "has ended, and is in MPI_Finalize")


class _Spot(NamedTuple):
    state: ThreadState
    what: str


def place_of(
    frames: tuple[Frame, ...], native: Sequence[str], sources: Mapping[str, str], *, has_mpi: bool
) -> ThreadPlace:
    """Say what a thread is in. `native` holds the functions inside its innermost Python frame, if they were read."""
    names = [f"{frame.file}:{frame.function}" for frame in frames]
    innermost = names[0] if names else ""
    tracing = any(map(_TRACING.search, names))
    is_by_source = bool(frames) and not native
    methods = _methods(frames[0], sources) if is_by_source else []

    if any(map(_DETECTING.search, names)):
        return ThreadPlace(ThreadState.STARTING, DETECTING_THE_CLUSTER, frames)
    spot = _in_runtime(innermost, native, methods)
    if spot is None and has_mpi:
        spot = _in_mpi(frames, native, methods)
    if spot is None:
        spot = _in_jax(names, native, methods, tracing=tracing)
    guessed = False
    if spot is None:
        spot = _Spot(ThreadState.HOST, "in host code")
        guessed = is_by_source and frames[0].user
    return ThreadPlace(spot.state, spot.what, frames, communication_layer(native), tracing=tracing, guessed=guessed)


def awaits_a_thread(stack: Sequence[tuple[str, int, str]]) -> bool:
    """Whether a stack of files, lines and functions only waits for another thread of its process."""
    return any(_AWAITS_A_THREAD.search(f"{file}:{function}") for file, _, function in stack[:3])


def _in_runtime(innermost: str, native: Sequence[str], methods: Sequence[str]) -> _Spot | None:
    if _STARTING.search(innermost):
        return _Spot(ThreadState.STARTING, "in jax.distributed.initialize")
    if _EXITING.search(innermost):
        return _Spot(ThreadState.EXITING, "has ended, and is in JAX's shutdown barrier")
    if _BACKEND.search(innermost):
        return _Spot(ThreadState.COLLECTIVE, "in the start of JAX's backend")
    if any(map(_GLOO.search, native)):
        return _Spot(ThreadState.COLLECTIVE, f"in {_collective_in(native)}")
    if any(map(_COORDINATING.search, native)) or _CLIENT_METHODS.intersection(methods):
        return _Spot(ThreadState.COLLECTIVE, "in a barrier or key of JAX's coordinator")
    return None


def _collective_in(native: Sequence[str]) -> str:
    """Name the outermost of XLA's collectives on a stack, such as `all-reduce`."""
    for function in reversed(native):
        if kind := _XLA_COLLECTIVE.search(function):
            return re.sub(r"\B([A-Z])", r"-\1", kind[0]).lower()
    return "a collective"


def _in_mpi(frames: Sequence[Frame], native: Sequence[str], methods: Sequence[str]) -> _Spot | None:
    functions = [match[1] for match in map(_MPI_FUNCTION.fullmatch, native) if match]
    for frame in frames:
        if method := _OF_MPI4PY.fullmatch(frame.function):
            functions.append(method[1].capitalize())
    if functions:
        name = functions[-1]
        return _Spot(_mpi_kind(name) or ThreadState.COLLECTIVE, f"in MPI_{name}")
    if any(function.startswith("libmpi") for function in native):  # a library without names
        return _Spot(ThreadState.COLLECTIVE, "in MPI")
    for name in methods:
        kind = _mpi_kind(name)
        if kind and name not in _COMMON_WORDS:
            return _Spot(kind, f"in {name}")
    return None


def _mpi_kind(name: str) -> ThreadState | None:
    """Say what a thread does that is in this function of MPI's. None for a function that returns at once."""
    call = calls.find(name)
    if call is None:
        return None
    if call.purpose is Purpose.INIT:
        return ThreadState.STARTING
    if call.purpose is Purpose.FINALIZE:
        return ThreadState.EXITING
    if call.purpose is Purpose.TEST:
        return ThreadState.POLLING
    if call.purpose is Purpose.PROBE:
        return ThreadState.MESSAGE if call.form is Form.BLOCKING else ThreadState.POLLING
    if not call.awaits_completion:
        return None
    if call.purpose in (Purpose.COLLECTIVE, Purpose.SHARED):
        return ThreadState.COLLECTIVE
    return ThreadState.MESSAGE


def _in_jax(names: Sequence[str], native: Sequence[str], methods: Sequence[str], *, tracing: bool) -> _Spot | None:
    if tracing:
        return _Spot(ThreadState.COMPILING, "tracing")
    if any(map(_COMPILING.search, names)):
        return _Spot(ThreadState.COMPILING, "compiling")
    utilities = [match[1] for match in map(_MULTIHOST.search, names) if match]
    if utilities and not native:
        return _Spot(ThreadState.DEVICE, f"in {utilities[-1]}")
    awaits_result = "block_until_ready" in methods or any(map(_AWAITING.search, names[:1]))
    if awaits_result or any(map(_EXECUTING.search, native)):
        return _Spot(ThreadState.DEVICE, IN_A_PROGRAM)
    return None


def _methods(frame: Frame, sources: Mapping[str, str]) -> list[str]:
    """Return the methods that a frame's statement calls. A log has only its first line."""
    if frame.file not in sources:
        return _METHOD.findall(frame.code.partition("#")[0])
    nodes = position(sources[frame.file], frame.line).expressions()
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    return [function.attr for function in called if isinstance(function, ast.Attribute)]
