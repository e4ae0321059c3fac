"""Call the user's code, and describe how it ended. Stacks are cut off at this file."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from time import time_ns
from types import TracebackType

from allranks import ranges
from allranks.errors import Refused
from allranks.rank.probes import frames, jax_frames
from allranks.runtimes.known_errors.arrays import HELD_ELSEWHERE
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.cells import Error, Return
from allranks.verbose import tolerate

REFUSAL_TEXT = "allranks stopped this call"  # also in native/mpi_start.h
_LONGEST_TEXT = 6000


def execute(code: Callable[[], object]) -> BaseException | None:
    """Call `code`, and return what it raised, if anything."""
    try:
        code()
    except BaseException as error:
        return error
    return None


def outcome(cell: int, error: BaseException | None) -> Return:
    """The trace's entry for a cell that has ended with this error, or with none."""
    if error is None:
        return Return(cell, time_ns())
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return Return(cell, time_ns(), exit_at=innermost_of_user(_describe(error).frames))
    if not is_refusal(error):
        return Return(cell, time_ns(), _describe(error))
    # The refused call may be the cleanup after an exception, which must not get lost.
    earlier = error.__context__
    while earlier:
        if not is_refusal(earlier) and not jax_frames.is_nan_signal(earlier):
            return Return(cell, time_ns(), _describe(earlier), stopped=True)
        earlier = earlier.__context__
    return Return(cell, time_ns(), stopped=True)


def is_refusal(error: BaseException) -> bool:
    """Whether allranks has stopped a call. That may come out as an error of MPI's or, in a program, of XLA's."""
    if isinstance(error, Refused):
        return True
    return isinstance(error, RuntimeError | ValueError) and REFUSAL_TEXT in str(error)


def users_part(trace: TracebackType | None) -> TracebackType | None:
    """A traceback from the user's first frame on."""
    first = trace
    while first and not frames.is_users_function(frames.file_of(first.tb_frame), first.tb_frame.f_code.co_name):
        first = first.tb_next
    return first


def _describe(error: BaseException) -> Error:
    trace = users_part(error.__traceback__)
    places = frames.places_of(traceback.walk_tb(trace))
    if isinstance(error, SyntaxError) and error.filename and not places:
        places.append((error.filename, error.lineno or 0, "<module>"))
    summary = traceback.TracebackException(type(error), error, trace)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(frames.PACKAGE)]
    text = "".join(summary.format())
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}\n[...]\n{text[-_LONGEST_TEXT // 2 :]}"
    return Error(type(error).__name__, str(summary)[:2000], frames.describe(places[:-50:-1]), text, _remark(error))


def _remark(error: BaseException) -> str:
    with tolerate("look at the array of an error", Exception):
        if holders := jax_frames.processes_holding_unread_array(error):
            return f"The array is on devices of process {ranges.spell(holders)}, {HELD_ELSEWHERE}."
    return ""
