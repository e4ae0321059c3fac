"""Say what a thread is in, from its Python stack, its native stack if there is one, and the source of its line."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence

from allranks.agent.stacks import communication_layer
from allranks.readers.stacks.sightings import Doing, Place
from allranks.runtimes import calls
from allranks.runtimes.calls import Form, Purpose
from allranks.source.structure import LOOPS, position
from allranks.trace.entries import Frame

# Queues, sockets, strings, arrays and files have methods of these names too.
_COMMON_WORDS = (
    "send", "recv", "wait", "test", "split", "clone", "dup", "init", "finalize", "scan", "reduce",
    "create", "open", "close", "Create", "Open", "Close",
)  # fmt: skip
_MPI_FUNCTION = re.compile(r"P?MPI_([A-Z][a-z_]+?)(_c)?")
_XLA_COLLECTIVE = re.compile(r"(AllReduce|AllGather|AllToAll|ReduceScatter|CollectivePermute)")

# JAX's own frames, as `file:function`.
_STARTING = re.compile(r"/jax/_src/distributed\.py:initialize$")
_EXITING = re.compile(r"/jax/_src/distributed\.py:shutdown$")
# Here the ranks exchange their devices.
_BACKEND = re.compile(r"/(jax/_src/xla_bridge|jaxlib/xla_client)\.py:make_\w+_client$")
_TRACING = re.compile(r"/jax/_src/interpreters/partial_eval\.py:trace_to_")
_COMPILING = re.compile(r"/jax/_src/(compiler\.py:|interpreters/mlir\.py:lower_jaxpr_to_module)")
_AWAITING = re.compile(
    r"/jax/_src/(interpreters/pxla\.py:__call__|array\.py:(_value|block_until_ready)|dispatch\.py:(block_until_ready"
    r"|apply_primitive)|api\.py:(block_until_ready|try_to_block)|stages\.py:__call__|pjit\.py:_pjit_call_impl\w*)$"
)
_IN_A_PROGRAM = re.compile(r"BlockUntilReady|LoadedExecutable::Execute|PjitFunction::Call|jax::PyArray::|Await")
_COORDINATING = re.compile(r"Coordination\w+::\w*(Barrier|KeyValue|GetAliveTasks)")
_CLIENT_METHODS = {"wait_at_barrier", "get_live_nodes", "blocking_key_value_get", "blocking_key_value_get_bytes"}

IN_MPI_FINALIZE = Place(Doing.EXITING, "has ended, and is in MPI_Finalize")


def place_of(frames: tuple[Frame, ...], native: Sequence[str], sources: Mapping[str, str], *, has_mpi: bool) -> Place:
    """`native` holds the functions inside the innermost Python frame. It is empty where they were not read."""
    names = [f"{frame.file}:{frame.function}" for frame in frames]
    tracing = any(map(_TRACING.search, names))
    methods = _methods(frames[0], sources) if frames and not native else []
    found = _in_runtime(names, native, methods) or (has_mpi and _in_mpi(frames, native, methods))
    if not found and (tracing or any(map(_COMPILING.search, names))):
        found = Doing.COMPILING, "tracing" if tracing else "compiling"
    found = found or _in_program(names, native)
    guessed = not found and not native and bool(frames) and frames[0].user
    doing, what = found or (Doing.HOST, "in host code")
    return Place(doing, what, frames, communication_layer(native), tracing, guessed)


def _in_runtime(names: Sequence[str], native: Sequence[str], methods: Sequence[str]) -> tuple[Doing, str] | None:
    innermost = names[0] if names else ""
    if _STARTING.search(innermost):
        return Doing.STARTING, "in jax.distributed.initialize"
    if _EXITING.search(innermost):
        return Doing.EXITING, "has ended, and is in JAX's shutdown barrier"
    if _BACKEND.search(innermost):
        return Doing.COLLECTIVE, "in the start of JAX's backend"
    if any("gloo::" in function or "Gloo" in function for function in native):
        kind = next(filter(None, map(_XLA_COLLECTIVE.search, reversed(native))), None)
        return Doing.COLLECTIVE, "in " + (re.sub(r"\B([A-Z])", r"-\1", kind[0]).lower() if kind else "a collective")
    if any(map(_COORDINATING.search, native)) or _CLIENT_METHODS.intersection(methods):
        return Doing.COLLECTIVE, "in a barrier or key of JAX's coordinator"
    return None


def _in_mpi(frames: Sequence[Frame], native: Sequence[str], methods: Sequence[str]) -> tuple[Doing, str] | None:
    functions = [match[1] for match in map(_MPI_FUNCTION.fullmatch, native) if match]
    if functions:
        name = functions[-1]
        return _mpi_kind(name) or Doing.COLLECTIVE, f"in MPI_{name}"
    if any(function.startswith("libmpi") for function in native):  # a library without names
        return Doing.COLLECTIVE, "in MPI"
    for method in methods:
        kind = _mpi_kind(method)
        if kind and method not in _COMMON_WORDS:
            return kind, f"in {method}"
    return None


def _mpi_kind(name: str) -> Doing | None:
    """What a thread does that is in this function of MPI's. None for a function that returns at once."""
    call = calls.find(name)
    if call is None:
        return None
    if call.purpose is Purpose.INIT:
        return Doing.STARTING
    if call.purpose is Purpose.FINALIZE:
        return Doing.EXITING
    if call.purpose is Purpose.TEST:
        return Doing.POLLING
    if call.purpose is Purpose.PROBE:
        return Doing.MESSAGE if call.form is Form.BLOCKING else Doing.POLLING
    if not call.awaits_completion:
        return None
    if call.purpose in (Purpose.COLLECTIVE, Purpose.SHARED):
        return Doing.COLLECTIVE
    return Doing.MESSAGE


def _in_program(names: Sequence[str], native: Sequence[str]) -> tuple[Doing, str] | None:
    if any(map(_AWAITING.search, names[:1])) or any(map(_IN_A_PROGRAM.search, native)):
        return Doing.DEVICE, "in a compiled program"
    return None


def _methods(frame: Frame, sources: Mapping[str, str]) -> list[str]:
    """The methods that a frame's statement calls."""
    nodes = position(sources.get(frame.file, ""), frame.line).expressions()
    return [node.func.attr for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)]


def may_loop_unseen(frames: Sequence[Frame], sources: Mapping[str, str], has_busy_threads: bool) -> bool:
    """Whether no pass of the innermost loop around a place would show.

    That is so for a `while` that assigns nothing else. And py-spy reads no global variables, so a loop outside any
    function shows only in the interpreter's own data, which other threads change too.
    """
    for frame, loop, statement in _loops(frames, sources):
        keeps_no_count = isinstance(loop, ast.While) and _stores(loop) == _stores(statement)
        return keeps_no_count or (has_busy_threads and frame.function == "<module>")
    return False


def is_in_for_loop(frames: Sequence[Frame], sources: Mapping[str, str]) -> bool:
    """Whether the innermost loop around a place is likely to run out, unlike a `while` that polls."""
    for _, loop, _ in _loops(frames, sources):
        return isinstance(loop, ast.For)
    return False


def _loops(frames: Sequence[Frame], sources: Mapping[str, str]) -> Iterator[tuple[Frame, ast.stmt, ast.stmt]]:
    """The user's loops around a place, innermost first, each with its frame and that frame's statement."""
    for frame in frames:
        statements = position(sources.get(frame.file, ""), frame.line).statements if frame.user else []
        for loop in reversed(statements):
            if isinstance(loop, LOOPS):
                yield frame, loop, statements[-1]


def _stores(statement: ast.stmt) -> int:
    return sum(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) for node in ast.walk(statement))
