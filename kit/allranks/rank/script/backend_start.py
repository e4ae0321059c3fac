"""Record where a script starts JAX's backend, what it gets, and whether it has left its launcher's job out."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from time import time_ns
from typing import Any

from msgspec.structs import replace

from allranks.rank.probes import frames, jax_frames
from allranks.rank.probes.jax.private import backends
from allranks.rank.probes.tracer import Tracer
from allranks.runtimes.launchers import differs_anyway
from allranks.source.joining import SourceLine, UsersModules
from allranks.trace import privacy
from allranks.trace.entries.base import Frame
from allranks.trace.entries.startup import Alone, Backend, Launcher
from allranks.verbose import tolerate

_MOST_MODULES = 300
_LONGEST_REASON = 400


class BackendStart:
    """Writes a `Backend` entry for each step of the start. `launcher` is the user's own, if there is one."""

    def __init__(self, tracer: Tracer, launcher: Launcher | None = None) -> None:
        self._patches, self._recorder = tracer.patches, tracer.recorder
        self._launcher = launcher
        self._entry = Backend(0)

    def install(self) -> None:
        self._patches.on_import("jax", lambda: self._recorder.attempt("JAX", self._hook_jax))

    def _hook_jax(self) -> None:
        backends.around_backend_start(self._patches, self._starting)
        backends.before_each_backend(self._patches, lambda platform: self._update(platform=platform))

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        self._entry = Backend(time_ns(), _callers())
        try:
            yield
        except BaseException:
            self._update(state="failed")
            raise
        if self._recorder.status.muted:  # a forked child is not traced
            return
        with tolerate("describe JAX's backend", Exception):
            self._note_result()

    def _update(self, **fields: Any) -> None:
        self._entry = replace(self._entry, **fields)
        self._recorder.note(self._entry)

    def _note_result(self) -> None:
        backend = backends.default_backend()
        has_peers = backend.device_count() > backend.local_device_count()
        result: dict[str, Any] = {"platform": backend.platform, "state": "done", "has_peers": has_peers}
        if backends.is_cpu_wanted():
            result["is_cpu_wanted"] = True
        elif backend.platform == "cpu":
            accelerator, reason = backends.unused_accelerator()
            result |= {"unused": accelerator, "reason": reason[:_LONGEST_REASON]}
        if self._launcher and not has_peers and self._recorder.identity is None:
            result["alone"] = _describe_lone_program(self._launcher)
        self._update(**result)


def _callers() -> tuple[Frame, ...]:
    """The frame that has called JAX, which may be a library's, and then the user's."""
    stack = frames.describe(frames.places_of(traceback.walk_stack(sys._getframe())))
    outside = [frame for frame in stack if not jax_frames.is_in_jax(frame.file) and frame.file != contextlib.__file__]
    return (*outside[:1], *(frame for frame in outside[1:] if frame.user))


def _describe_lone_program(launcher: Launcher) -> Alone:
    program = UsersModules(_users_sources())
    precondition = program.precondition()
    return Alone(
        launcher=launcher,
        arguments=privacy.conceal("\0".join(sys.argv)),
        environment=privacy.conceal("\0".join([*sys.argv, os.getcwd(), *_settings()])),
        initialize=_frame(program.initialize()),
        condition=_frame(precondition.condition),
        looks_for_cluster=precondition.is_automatic,
        about_processes=_frame(program.about_processes()),
        about_all_devices=_frame(program.about_all_devices()),
        own_task=_frame(program.own_task()),
    )


def _settings() -> list[str]:
    """The environment variables in which a wrapper may have given this process other work than its peers."""
    return sorted(f"{name}={value}" for name, value in os.environ.items() if not differs_anyway(name))


def _users_sources() -> dict[str, str]:
    """The text of the user's modules that have been imported, the script first."""
    sources: dict[str, str] = {}
    for module in [sys.modules["__main__"], *sys.modules.values()]:
        file = inspect.getattr_static(module, "__file__", None)  # a lazy module would load
        if isinstance(file, str) and file.endswith(".py") and frames.is_users(file):
            sources[file] = "".join(linecache.getlines(file))
        if len(sources) == _MOST_MODULES:
            break
    return sources


def _frame(place: SourceLine | None) -> Frame | None:
    if place is None:
        return None
    return frames.describe([(place.file, place.line, "")])[0]
