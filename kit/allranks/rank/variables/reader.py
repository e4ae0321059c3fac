"""Find the variables of the user's functions on a live rank: on the stack, in a traceback, or as at their return."""

from __future__ import annotations

import _thread
import contextlib
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from allranks.rank.probes import frames
from allranks.rank.probes.frames import variables
from allranks.rank.probes.patching import Patches
from allranks.rank.variables.allowance import TimeAllowance
from allranks.rank.variables.answers import MODULE, Function, Scope, answer, possible_questions
from allranks.rank.variables.standins import stand_in
from allranks.trace.entries.variables import Question, Reading
from allranks.verbose import tolerate

_MOST_CHAINED_ERRORS = 8
_MONITORING_TOOL = 4  # 0, 1, 2 and 5 are those of debuggers, coverage, profilers and optimisers
_OWN_SHARE = 0.0005  # each function has this besides, so that a busy one cannot use up the time of one that is not
_PAUSE_SECONDS = 0.1  # for which a function that has no time left is not watched

Scopes = dict[int, Scope]  # by the id of the function's code, whose hash is slow


class VariableReader:
    """Answers questions about the variables of this process. It runs none of the user's code."""

    def __init__(self) -> None:
        self._failed: Scopes = {}
        self._returned: Scopes = {}
        self._common_allowance = TimeAllowance()
        self._allowances: dict[int, TimeAllowance] = defaultdict(lambda: TimeAllowance(_OWN_SHARE))
        self._paused: list[CodeType] = []
        self._pause_is_timed = _thread.allocate_lock()
        self._monitoring: Any = None

    def install(self, patches: Patches) -> None:
        """Prepare to `watch` functions, which needs Python 3.12."""
        monitoring = getattr(sys, "monitoring", None)
        if monitoring is None or monitoring.get_tool(_MONITORING_TOOL) is not None:
            return
        self._monitoring = monitoring
        monitoring.use_tool_id(_MONITORING_TOOL, "allranks")
        monitoring.register_callback(_MONITORING_TOOL, monitoring.events.PY_RETURN, self._on_return)
        patches.on_undo(self.stop)

    def stop(self) -> None:
        """Watch no more functions, and let go of all that was kept."""
        monitoring, self._monitoring = self._monitoring, None
        if monitoring:
            monitoring.register_callback(_MONITORING_TOOL, monitoring.events.PY_RETURN, None)
            monitoring.free_tool_id(_MONITORING_TOOL)
        self.forget()

    def watch(self, code: CodeType) -> None:
        """Copy a function's variables when it returns. A rank that leaves its loop early has soon left `main` too."""
        monitoring = self._monitoring
        if monitoring and not code.co_name.startswith("<"):
            monitoring.set_local_events(_MONITORING_TOOL, code, monitoring.events.PY_RETURN)

    def _on_return(self, code: CodeType, offset: int, result: object) -> None:
        began = time.monotonic()
        self._returned.pop(id(code), None)
        allowance = self._allowances[id(code)]
        if began < allowance.due:
            allowance = self._common_allowance
        if began < allowance.due:
            self._pause(code)
            return
        with tolerate(f"copy the variables of {code.co_name}", Exception):
            frame = sys._getframe(1)
            function = Function.of(code, frames.file_of(frame))
            self._returned[id(code)] = Scope(function, 0, _copies(variables(frame)), frame.f_globals)
        allowance.spend(began)

    def _pause(self, code: CodeType) -> None:
        """Let a function return unseen for a while. Even a callback that copies nothing would slow a small one down."""
        if self._monitoring is None:
            return
        self._monitoring.set_local_events(_MONITORING_TOOL, code, 0)
        self._paused.append(code)
        if not self._pause_is_timed.acquire(blocking=False):
            return
        try:
            _thread.start_new_thread(self._end_pause, (_PAUSE_SECONDS,))  # the program does not see such a thread
        except RuntimeError:  # no further thread is allowed
            self._end_pause(0)

    def _end_pause(self, seconds: float) -> None:
        time.sleep(seconds)
        self._pause_is_timed.release()
        self._resume()

    def _resume(self) -> None:
        paused, self._paused = self._paused, []
        with contextlib.suppress(ValueError):  # another thread has just stopped all watching
            for code in paused:
                self.watch(code)

    def keep_failure(self, error: BaseException | None) -> None:
        """Keep the variables of the functions that an error has passed through.

        A `with` or `finally` may have raised again, so that only an earlier traceback holds the call.
        """
        self._failed = {}
        for _ in range(_MOST_CHAINED_ERRORS):
            if error is None:
                break
            self._failed = _scopes(traceback.walk_tb(error.__traceback__)) | self._failed
            error = error.__context__

    def release_objects(self) -> None:
        """Keep only copies of a failure's local variables, so that their destructors run when they would without us."""
        for key, scope in self._failed.items():
            if scope.function.name != MODULE:
                self._failed[key] = scope._replace(local=_copies(scope.local))

    def forget(self) -> None:
        """Let go of the variables of functions that have ended."""
        self._failed, self._returned = {}, {}
        self._common_allowance = TimeAllowance()
        self._allowances.clear()
        self._resume()

    def read(self, questions: Sequence[Question] | None, thread: int, namespace: Mapping[str, object]) -> list[Reading]:
        """Return the answers that this rank can give.

        Args:
            questions: What the diagnosis asks, or None for all that it could ask.
            thread: The one that runs the user's code. It may be stuck there.
            namespace: The global variables of the cell or script.
        """
        stack: list[tuple[FrameType, int]] = []
        if innermost := sys._current_frames().get(thread):
            stack = list(traceback.walk_stack(innermost))
        by_code = self._returned | self._failed | _scopes(reversed(stack))
        scopes = list(by_code.values())

        # A top level that has ended is on no stack, but its variables are still there.
        if questions is None:
            files = [getattr(sys.modules["__main__"], "__file__", "")]
        else:
            files = list({question.file for question in questions})
        for file in files:
            scopes.append(Scope(Function(file, MODULE), 0, namespace, namespace))
        if questions is None:
            questions = list(dict.fromkeys(possible_questions(scopes)))
        return answer(questions, scopes)


def _copies(local: Mapping[str, object]) -> dict[str, object]:
    return {name: stand_in(value) for name, value in local.items()}


def _scopes(stack: Iterable[tuple[FrameType, int]]) -> Scopes:
    """Return the user's scopes on a stack that begins with its outermost frame. A function's innermost call counts."""
    scopes = {}
    for frame, line in stack:
        code, file = frame.f_code, frames.file_of(frame)
        if frames.is_users(file):
            scopes[id(code)] = Scope(Function.of(code, file), line or 0, variables(frame), frame.f_globals)
    return scopes
