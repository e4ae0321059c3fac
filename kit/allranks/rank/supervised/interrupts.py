"""When a rank takes SIGINT, by which the supervisor stops the user's code."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from allranks.rank.probes import frames

_CLEANUP_SECONDS = 0.2

_insisting = threading.Event()


@contextlib.contextmanager
def interruptible(*, only_by_insisting: bool = False) -> Iterator[None]:
    """Take SIGINT meanwhile, and ignore it afterwards. One that struck while a reply is sent would lose that."""
    again = threading.Timer(_CLEANUP_SECONDS, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))

    def interrupt(number: int, frame: FrameType | None) -> None:
        if _insisting.is_set():
            _raise_again_where_caught(frame)
        elif only_by_insisting:
            return None
        elif sys.exception() and not again.ident:
            # It came during a native call that has now failed, and would cut short the `with` around that.
            with contextlib.suppress(RuntimeError):  # Python starts no thread during its exit
                return again.start()
        raise KeyboardInterrupt

    _insisting.clear()
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        again.cancel()
        if _insisting.is_set():
            sys.settrace(None)


def insist(thread: int) -> None:
    """Interrupt code that catches KeyboardInterrupt and goes on, as a loop with a bare `except` does."""
    _insisting.set()
    signal.pthread_kill(thread, signal.SIGINT)


def _raise_again_where_caught(innermost: FrameType | None) -> None:
    """Raise KeyboardInterrupt again at the user's next line. That is the `except`, which is outside its `try`."""

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            raise KeyboardInterrupt
        return trace

    if innermost is None:  # an exit hook that is written in C
        return
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code.co_filename == frames.BOUNDARY:
            break
        if frames.is_users(frame.f_code.co_filename):
            frame.f_trace = trace
    sys.settrace(lambda *_: None)  # the frames' own functions are called only while there is one
