"""pdb on a rank. Its commands come from the notebook's prompt, and its replies go there."""

from __future__ import annotations

import bdb
import contextlib
import ctypes
import inspect
import io
import os
import pdb
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any

from allranks.errors import Refused
from allranks.protocol.agent import ClosePrompt, DebugCommand, DebuggerOrder, Decision
from allranks.protocol.prompt import DebuggerEvent, Paused, Proposal, Resumed
from allranks.rank.probes import frames
from allranks.rank.probes.execution import is_refusal
from allranks.rank.probes.tracer import Tracer

_STOPPED = "the cell was stopped at the prompt"
_IPYTHONS = "IPython.core.debugger"


class Console(io.StringIO):
    """The debugger's stdin and stdout, for one cell. The thread that reads the agent's orders calls `receive`."""

    def __init__(self, send: Callable[[DebuggerEvent], None]) -> None:
        super().__init__()
        self._send = send
        self._orders: queue.SimpleQueue[DebuggerOrder] = queue.SimpleQueue()
        self.closing: ClosePrompt | None = None

    def receive(self, order: DebuggerOrder) -> None:
        if isinstance(order, ClosePrompt):
            self.closing = order
        self._orders.put(order)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        order = self._exchange(Paused(self._take_reply()))
        if isinstance(order, DebugCommand):
            return f"{order.line}\n"
        if isinstance(order, ClosePrompt) and not order.stops_cell:
            return "continue\n"
        raise Refused(_STOPPED)

    def propose(self, members: frozenset[int], signature: int) -> bool:
        """Ask the prompt whether a command may make this collective."""
        order = self._exchange(Proposal(members, signature))
        return isinstance(order, Decision) and order.go

    def resume(self, *, is_stepping: bool) -> None:
        """Tell the prompt that the rank runs again."""
        if not self.closing:
            self._send(Resumed(self._take_reply(), is_stepping))

    def _exchange(self, event: DebuggerEvent) -> DebuggerOrder:
        if self.closing:
            return self.closing
        self._send(event)
        return self._orders.get()

    def _take_reply(self) -> str:
        reply = self.getvalue()
        self.seek(0)
        self.truncate()
        return reply


class _ConsolePdb(pdb.Pdb):
    """A pdb that talks to the notebook's prompt, and leaves SIGINT to the rank."""

    def __init__(self, console: Console) -> None:
        super().__init__(stdin=console, stdout=console, nosigint=True, readrc=False)
        self.prompt = ""  # the notebook writes it, once for all ranks
        self._console = console

    def do_debug(self, code: str) -> None:
        """debug code

        Step through this code in a debugger of its own, and then come back here.
        """
        assert self.curframe
        inner = _ConsolePdb(self._console)  # pdb's own choice would take SIGINT over for good, at `continue`
        self.message("ENTERING RECURSIVE DEBUGGER")
        sys.settrace(None)
        try:
            sys.call_tracing(inner.run, (code, self.curframe.f_globals, self.curframe_locals))
        except Exception as error:
            self.error(traceback.format_exception_only(error)[-1].strip())
        self.message("LEAVING RECURSIVE DEBUGGER")
        sys.settrace(self.trace_dispatch)


class Debugger(_ConsolePdb):
    """Shows and steps through the user's code only: below a JAX call lie our own hooks, where no rank may pause."""

    def __init__(self, console: Console, tracer: Tracer) -> None:
        super().__init__(console)
        self._tracer = tracer
        self._files: set[str] = set()  # those with a breakpoint() count as the user's, wherever they are installed
        self._is_stepping = False

    def pause_in(self, frame: FrameType) -> None:
        self._files.add(frame.f_code.co_filename)
        self.set_trace(frame)

    def post_mortem(self, trace: TracebackType) -> None:
        self.reset()
        self.interaction(None, trace)

    def close(self) -> None:
        if sys.gettrace() == self.trace_dispatch:
            sys.settrace(None)
        bdb.Breakpoint.clearBreakpoints()  # they are shared by all debuggers, so the next cell would inherit them

    def _is_shown(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return frames.is_users(file) or file in self._files

    def stop_here(self, frame: FrameType) -> bool:
        return self._is_shown(frame) and super().stop_here(frame)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        files = [frame.f_code.co_filename for frame, _ in stack]
        first = 0
        if frames.BOUNDARY in files:
            first = files.index(frames.BOUNDARY)
        shown: list[tuple[FrameType, int]] = []
        current = 0
        for place in range(first, len(stack)):
            if self._is_shown(stack[place][0]):
                if place <= index:
                    current = len(shown)
                shown.append(stack[place])
        if not shown:
            return [stack[index]], 0
        return shown, current

    def canonic(self, filename: str) -> str:
        """Leave a cell's name as it is, since it is no path."""
        if not os.path.exists(filename):
            return filename
        return super().canonic(filename)

    def user_exception(self, frame: FrameType, exc_info: Any) -> None:
        """Pause at an exception, unless it stops the rank. That one and its frames would be lost."""
        if is_refusal(exc_info[1]) or isinstance(exc_info[1], KeyboardInterrupt):
            self.set_continue()
            self._console.resume(is_stepping=False)
        else:
            super().user_exception(frame, exc_info)

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        try:
            super().interaction(frame, traceback)
        finally:
            if frame:  # at a cell's top level, these notes of pdb's would stay among the user's variables
                frame.f_globals.pop("__return__", None)
                frame.f_globals.pop("__exception__", None)

    def cmdloop(self, intro: Any = None) -> None:
        self._is_stepping = True
        with self._tracer.looking(self._console.propose):
            super().cmdloop(intro)
        self._console.resume(is_stepping=self._is_stepping)

    def onecmd(self, line: str) -> bool:
        """Run a command, and report its error. Some, such as `restart`, would raise into the user's program."""
        try:
            with self._keeping_assignments():
                return super().onecmd(line)
        except Exception as error:
            self.error(f"{line.split()[0]} cannot work on a rank ({type(error).__name__})")
            return False

    @contextlib.contextmanager
    def _keeping_assignments(self) -> Iterator[None]:
        """Give a command its own copy of a function's locals, and store what it changes in the frame at once.

        Before Python 3.13, pdb assigns to a snapshot of them, which any reader of the frame resets.
        """
        frame = self.curframe
        if sys.version_info >= (3, 13) or frame is None or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            yield
            return
        before = dict(frame.f_locals)
        after = self.curframe_locals = dict(before)
        try:
            yield
        finally:
            snapshot = frame.f_locals
            for name in before.keys() - after.keys():
                snapshot.pop(name, None)
            for name, value in after.items():
                if name not in before or before[name] is not value:
                    snapshot[name] = value
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(1))

    def set_continue(self) -> None:
        self._is_stepping = False
        super().set_continue()

    def set_quit(self) -> None:
        raise Refused(_STOPPED)

    def do_ranks(self, argument: str) -> None:
        """ranks [0,2-3 | all]

        Choose the paused ranks to which commands go. Alone, it lists them.
        """
        self.error("Give ranks such as 0,2-3, or all. `p ranks` prints a variable of that name.")


class Breakpoints:
    """Stands in for `breakpoint()` and `set_trace()`, and gives each cell a debugger when it needs one."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._debugger: Debugger | None = None
        self._cell_thread: tuple[int, int] | None = None  # the process and thread, while a cell runs

    def install(self, send: Callable[[DebuggerEvent], None]) -> None:
        """Replace the ways into a debugger. `send` takes its events to the prompt."""
        self._send, self._console = send, Console(send)
        patches = self._tracer.patches
        patches.set(sys, "breakpointhook", self._breakpoint)
        patches.set(pdb, "set_trace", self._breakpoint)
        patches.on_import(_IPYTHONS, lambda: patches.set(sys.modules[_IPYTHONS], "set_trace", self._breakpoint))
        patches.on_undo(lambda: self.receive(ClosePrompt(stops_cell=False)))

    def receive(self, order: DebuggerOrder) -> None:
        self._console.receive(order)

    @contextlib.contextmanager
    def enabled(self) -> Iterator[None]:
        """Let the calling thread pause at breakpoints meanwhile."""
        self._console = Console(self._send)
        self._cell_thread = os.getpid(), threading.get_ident()
        try:
            yield
        finally:
            if self._debugger:
                self._debugger.close()
            self._debugger = self._cell_thread = None

    def post_mortem(self, trace: TracebackType) -> None:
        with self.enabled(), contextlib.suppress(Refused):
            self._debugger = Debugger(self._console, self._tracer)
            self._debugger.post_mortem(trace)

    def _breakpoint(self, *args: object, header: str | None = None, **options: object) -> None:
        closing = self._console.closing
        if os.environ.get("PYTHONBREAKPOINT") == "0" or self._tracer.recorder.looking:
            return
        if self._cell_thread != (os.getpid(), threading.get_ident()):
            print("breakpoint() is skipped, since only the main thread can pause.", file=sys.stderr)
            return
        if closing and not closing.stops_cell:
            return
        if header:
            print(header, file=self._console)
        if self._debugger is None:
            self._debugger = Debugger(self._console, self._tracer)
        self._debugger.pause_in(sys._getframe(1))
