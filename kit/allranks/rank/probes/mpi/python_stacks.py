"""Let the shim read the Python stack of its caller. native/mpi_python.h is the other half."""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType

from allranks.rank.probes import frames, interpreter
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.patching import Patches
from allranks.verbose import tolerate

_DESCRIBE = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_size_t)
_RUNNING_STATE = "PyThreadState_GetUnchecked" if sys.version_info >= (3, 13) else "_PyThreadState_UncheckedGet"


class PythonStacks:
    """Gives the calls of C libraries their sites, and those of mpi4py a cheap `key` for theirs.

    On an interpreter of unknown layout the former have no line, and the key takes a walk of the stack.
    """

    def __init__(self, shim: ctypes.CDLL, builtins: ModuleType, sites: Sites, patches: Patches) -> None:
        self._shim, self._sites = shim, sites
        self._offsets = interpreter.frame_offsets()
        self._describe = _DESCRIBE(self._site_without_collecting)  # it must outlive the calls
        self._codes: dict[int, CodeType] = {}  # on the stacks that the shim knows by their addresses
        self._users_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.key: Callable[[], int] = builtins.stack_key if self._offsets else _key_from_frames

        def start(thread: threading.Thread) -> None:
            if _is_users_call(sys._getframe(1)):
                self._users_threads.add(thread)
                shim.allranks_note_users_threads(True)
            plain_start(thread)

        plain_start = patches.wrap(threading.Thread, "start", start)

    def begin_cell(self) -> None:
        if self._offsets is None:
            return
        functions = [ctypes.pythonapi[_RUNNING_STATE], self._describe]
        fields = [*self._offsets, *(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)]
        self._shim.allranks_use_python((ctypes.c_uint64 * len(fields))(*fields))
        self._shim.allranks_note_users_threads(any(thread in self._users_threads for thread in threading.enumerate()))
        self._codes.clear()

    def _site_without_collecting(self, thread: int) -> int:
        """A collection would run finalizers, which may enter the library in the middle of its call."""
        was_enabled = gc.isenabled()
        gc.disable()
        site = self._site_of_thread(thread)
        if was_enabled:
            gc.enable()
        return site

    def _site_of_thread(self, thread: int) -> int:
        with tolerate("describe the caller of a C library", Exception):  # none may pass through C
            if innermost := sys._current_frames().get(thread):
                for frame, _ in traceback.walk_stack(innermost):
                    self._codes[id(frame.f_code)] = frame.f_code
                return self._sites.at(innermost)
        return 0


def _key_from_frames() -> int:
    stack = traceback.walk_stack(sys._getframe(1))
    return hash(tuple((id(frame.f_code), frame.f_lasti) for frame, _ in stack))


def _is_users_call(innermost: FrameType) -> bool:
    """Whether the user's code has made a call, itself or through the standard library."""
    for frame, _ in traceback.walk_stack(innermost):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in sys.stdlib_module_names:
            return frames.is_users_function(frames.file_of(frame), frame.f_code.co_name)
    return False
