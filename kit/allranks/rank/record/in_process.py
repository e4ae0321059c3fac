"""`allranks.record()`: begin to record a process that is already running."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable
from types import FrameType

from allranks.agent.keeper import let_agent_end_process_1
from allranks.errors import AllranksError
from allranks.protocol.checks import Checks, is_duration
from allranks.rank.descriptors import high_descriptors
from allranks.rank.probes import frames
from allranks.rank.probes.shadowing import standard_library
from allranks.rank.rank import Rank
from allranks.rank.record.options import RecordOptions, checked_options
from allranks.rank.record.rank import RecordedRank, going_on_untraced
from allranks.rank.script.program import claim_package

_HIGHEST_DESCRIPTOR = 256  # the program's other threads must still be able to open files meanwhile
_lock = threading.RLock()


def record(
    out: str | os.PathLike[str],
    *,
    timeout: float = 300,
    abort: bool = False,
    abort_on: str | Iterable[str] = (),
    values: bool = True,
    numbers: bool = False,
) -> None:
    """Record this process from here on, as `allranks record` would. The calling thread counts as its main one.

    Call it on every rank: before JAX's first collective or MPI's start, or else at the same point of the program. Where
    the process is recorded already, only the main thread changes. Under `allranks run` or in a cell it does nothing.

    Args:
        out: The folder or URL for the trace.
        timeout: How many seconds a rank may wait for its peers before the verdict goes to the log.
        abort: End the job after the verdict on a hang.
        abort_on: The causes of further findings that end the job, such as "values".
        values: Compare the data that ranks must agree on.
        numbers: Store sketches of all inputs and results, so that `allranks diff` can compare two traces.
    """
    if isinstance(timeout, bool) or not is_duration(timeout):
        raise AllranksError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    for name, switch in (("abort", abort), ("values", values), ("numbers", numbers)):
        if switch not in (True, False):
            raise AllranksError(f"{name} must be True or False, not {switch!r}.")
    checks = Checks(guard=False, timeout=float(timeout), values=bool(values), numbers=bool(numbers))
    options = checked_options(out, checks, abort=bool(abort), abort_on=abort_on)

    caller = sys._getframe(1)
    with _lock:
        rank = Rank.of_this_process
        if rank is None:
            _start(options, caller)
        elif not isinstance(rank, RecordedRank):  # `run` or a notebook watches it
            return
        elif rank.is_fork:
            rank.remove_probes()
            _start(options, caller)
        else:
            _go_on(rank, options)


def _start(options: RecordOptions, caller: FrameType) -> None:
    if not frames.is_users(frames.file_of(caller)) and caller.f_globals.get("__spec__"):  # an installed program
        claim_package(caller.f_globals["__spec__"].name)
    rank = None
    with going_on_untraced(), high_descriptors(_HIGHEST_DESCRIPTOR), standard_library():
        rank = RecordedRank(options)
    if rank is None:
        return
    if os.getpid() == 1 and (options.abort or options.abort_on):
        let_agent_end_process_1()
    rank.begin_in_running_program()


def _go_on(rank: RecordedRank, options: RecordOptions) -> None:
    rank.follow_this_thread()
    if options != rank.options:
        print("allranks: this process is being recorded already, and keeps its first options.", file=sys.stderr)
