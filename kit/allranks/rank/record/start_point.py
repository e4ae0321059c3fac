"""Name the point of its program at which a process begins to record.

Calls are paired by their position, which counts from there. So all ranks must have made the same calls before it:
none, or those that lead to one place.
"""

from __future__ import annotations

import ast
import gc
import linecache
import sys
import threading
import traceback
from types import FrameType

from allranks.rank.probes import frames
from allranks.rank.probes.hlo.collectives import has_collectives
from allranks.rank.probes.jax.private import backends, distributed
from allranks.source.structure import LOOPS, position
from allranks.trace.entries.startup import UNKNOWN_POINT
from allranks.trace.records import digest
from allranks.verbose import tolerate


def may_have_communicated() -> bool:
    """Whether this process may have made calls already. MPI keeps no count of them, but JAX keeps its programs."""
    if _has_mpi_started():
        return True
    if not _has_jax_started():
        return False
    texts = None
    with tolerate("read the programs that JAX has compiled", Exception):
        texts = backends.compiled_texts()
    return texts is None or any(map(has_collectives, texts))


def start_point() -> int:
    """Return a number that ranks share if they stand on the same lines in the same pass, as `Join` describes."""
    if _has_open_requests():
        return UNKNOWN_POINT
    places = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frames.is_users_function(frames.file_of(frame), frame.f_code.co_name):
            continue
        counters = _counters(frame, line)
        if counters is None:
            return UNKNOWN_POINT
        places.append((frame.f_code.co_name, line, counters))
    return digest(places)


def _has_jax_started() -> bool:
    if "jax" not in sys.modules:
        return False
    return distributed.process() is not None and backends.backend_is_up()


def _has_mpi_started() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized()


def _has_open_requests() -> bool:
    """Whether a message may yet be sent or received by a call that the trace will lack."""
    if not _has_mpi_started():
        return False
    if threading.active_count() > 1:  # holding all objects could break a tuple that another thread is building
        return False
    request = sys.modules["mpi4py.MPI"].Request
    return any(issubclass(type(each), request) and bool(each) for each in gc.get_objects())


def _counters(frame: FrameType, line: int) -> list[int] | None:
    """Return the integers that the loops and conditions around a line name. None in a loop whose passes look alike."""
    source = "".join(linecache.getlines(frames.file_of(frame)))
    statements = [statement for statement, _ in position(source, line).enclosing()]
    variables = {**frame.f_globals, **frames.variables(frame)}
    counters = []
    for statement in statements:
        for name in _deciding_names(statement):
            if type(variables.get(name)) is int:
                counters.append(variables[name])
    if not counters and any(isinstance(statement, LOOPS) for statement in statements):
        return None
    return counters


def _deciding_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.For | ast.AsyncFor):
        expression = statement.target
    elif isinstance(statement, ast.While | ast.If):
        expression = statement.test
    else:
        return []
    return [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]
