"""Record the child processes that may join a job under their parent's id, as the workers of a data loader do."""

from __future__ import annotations

import linecache
import multiprocessing
import multiprocessing.process
import os
import sys
from time import time_ns
from typing import Any

from allranks.rank.probes import frames
from allranks.rank.probes.jax.private import distributed
from allranks.rank.probes.tracer import Tracer
from allranks.source.joining import always_runs, calls_initialize
from allranks.trace.entries.base import Frame
from allranks.trace.entries.startup import Child
from allranks.verbose import tolerate


class Children:
    """A spawned child is another interpreter, which we do not see. So it is told by what it will import."""

    def __init__(self, tracer: Tracer) -> None:
        self._patches, self._recorder = tracer.patches, tracer.recorder
        self._pid = os.getpid()
        self._initialized_at: tuple[Frame, ...] = ()
        self._has_noted_spawn = False

    def install(self) -> None:
        self._patches.on_import("jax", lambda: self._recorder.attempt("JAX", self._hook_jax))

    def _hook_jax(self) -> None:
        def initialize(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if not self._initialized_at:
                self._initialized_at = frames.current()
                self._hook_multiprocessing()

        original = self._patches.wrap(sys.modules["jax"].distributed, "initialize", initialize)
        distributed.before_connecting(self._patches, self._connecting)

    def _connecting(self, coordinator: str, rank: int, size: int) -> None:
        if os.getpid() != self._pid:
            child = Child(time_ns(), initialize=_innermost(frames.current()), process_id=rank, coordinator=coordinator)
            self._recorder.status.add_anyway(child)

    def _hook_multiprocessing(self) -> None:
        def start(process: Any) -> None:
            original(process)
            if not self._has_noted_spawn and _imports_the_script(process):
                self._has_noted_spawn = True
                with tolerate("describe a child process", Exception):
                    self._recorder.note(Child(time_ns(), _innermost(frames.current()), self._call_on_import()))

        original = self._patches.wrap(multiprocessing.process.BaseProcess, "start", start)

    def _call_on_import(self) -> Frame | None:
        """The call of `initialize`, if a mere import of the script is sure to make it."""
        stack = self._initialized_at
        if not stack or stack[-1].function != "<module>" or stack[-1].file.endswith("__main__.py"):
            return None
        if not calls_initialize(_source(stack[0]), stack[0].line):  # a library in between may look out for workers
            return None
        if all(always_runs(_source(frame), frame.line) for frame in stack):
            return stack[0]
        return None


def _imports_the_script(process: Any) -> bool:
    method = process._start_method or multiprocessing.get_start_method(allow_none=True)
    return method in ("spawn", "forkserver")


def _innermost(stack: tuple[Frame, ...]) -> Frame | None:
    return next(iter(stack), None)


def _source(frame: Frame) -> str:
    return "".join(linecache.getlines(frame.file))
