"""`--deep`: mark each collective inside a compiled program, so that the trace shows where each device is."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import os
import re
import sys

from allranks.errors import AllranksError
from allranks.rank.probes import frames
from allranks.rank.probes.hlo import markers
from allranks.rank.probes.hlo.collectives import KINDS, Instruction
from allranks.rank.probes.hlo.markers import MarkerLabel
from allranks.rank.probes.jax.private import backends, executables
from allranks.rank.probes.native import build
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.tables import Collective, Operation

OLDEST_JAX = (0, 10, 2)  # the first that lets us rewrite a partitioned program

_PASS = "allranks"


class Markers:
    """While it is on, a compiler pass puts each collective between two calls that write to the deep ring."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._patches: Patches | None = None  # set while it is on
        self._hooked = False

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        return _load()

    def switch(self, on: bool) -> None:
        """Mark the programs that are compiled from now on, or stop. Neither imports JAX nor starts its backend."""
        if on and not self._patches:
            _check_that_it_can_work()
            memory = self._recorder.rings["deep.ring"].memory
            self._library.allranks_mark_into(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
            self._patches, self._hooked = Patches(), False
            self._patches.on_import("jax", self._await_a_compilation)
        elif not on and self._patches:
            self._patches.undo()
            self._patches = None
            self._library.allranks_mark_into(None)

    def _await_a_compilation(self) -> None:
        """Register the pass only at the first compilation.

        That starts the backend, after which a script could no longer set up its devices.
        """
        monitoring = sys.modules["jax"].monitoring

        def started(event: str, value: float, **details: object) -> None:
            if event.endswith("backend_compile_duration") and self._patches and not self._hooked:
                self._hooked = True
                self._hook(self._patches)

        if self._patches:
            monitoring.register_scalar_listener(started)
            self._patches.on_undo(lambda: monitoring.unregister_scalar_listener(started))

    def _hook(self, patches: Patches) -> None:
        import jax
        from jax.experimental.compilation_cache import compilation_cache
        from jax.extend import xla

        def use_persistent_cache(enabled: bool) -> None:
            jax.config.update("jax_enable_compilation_cache", enabled)
            compilation_cache.reset_cache()

        if jax.default_backend() != "cpu":
            self._recorder.problem(_only_on_cpu(jax.default_backend()))
            return
        for target in (markers.ENTER, markers.LEAVE):
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(self._library, target)), platform="cpu")
        xla.register_hlo_module_transformation(self._rewrite, name=_PASS, platforms="cpu")
        patches.on_undo(lambda: xla.clear_hlo_module_transformation(_PASS, platforms="cpu"))
        # Its key ignores our pass: a hit would lack the markers, and an entry with them would break later runs.
        if jax.config.jax_enable_compilation_cache:
            use_persistent_cache(False)
            patches.on_undo(lambda: use_persistent_cache(True))

    def _rewrite(self, serialized: bytes) -> bytes | None:
        """The compiler pass: a module with markers, or None to leave it as it is."""
        if not any(kind.encode() in serialized for kind in KINDS):
            return None
        name = "a program"
        try:
            text = executables.parse_hlo(serialized)
            name = text[:200].partition(",")[0].removeprefix("HloModule ").removeprefix("jit_")
            marked = markers.with_markers(text, self._label)
            if marked is None:
                return None
            result = executables.serialize_hlo(marked)
            if markers.constants(executables.parse_hlo(result)) != markers.constants(text):
                raise ValueError("one of its constants would change")
            return result
        except Exception as error:  # the user's program must compile whatever we fail at
            self._recorder.problem(f"--deep left {name} without markers: {str(error)[:300]}")
            return None

    def _label(self, instruction: Instruction) -> MarkerLabel:
        # Without a frame, so that its id is the same on ranks that reach it from different lines.
        collective = Collective(
            instruction.kind, instruction.shape[:200], instruction.reduction, "", instruction.context
        )
        operation = self._recorder.operation(Operation(instruction.name, (collective,)))
        site = self._recorder.site_of(instruction.frames)
        self._library.allranks_forget(operation, site)
        return MarkerLabel(operation, site, innermost_of_user(frames.describe(instruction.frames)))


def _check_that_it_can_work() -> None:
    platform = _expected_platform()
    if platform != "cpu":
        raise AllranksError(_only_on_cpu(platform))
    installed = importlib.metadata.version("jaxlib")
    if tuple(map(int, re.findall(r"[0-9]+", installed)[:3])) < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        raise AllranksError(f"--deep needs jax {oldest} or later, and this is {installed}. Upgrade, or leave it out.")


def _expected_platform() -> str:
    """The platform that JAX uses or is told to, found without importing it or starting its backend."""
    jax = sys.modules.get("jax")
    if jax is None:
        platforms = os.environ.get("JAX_PLATFORMS")
    elif backends.backend_is_up():
        platforms = jax.default_backend()
    else:
        platforms = jax.config.jax_platforms
    if not platforms:
        return "cpu"
    return platforms.partition(",")[0]


def _only_on_cpu(platform: str) -> str:
    return (
        "--deep works on CPU devices only: its markers run on the host, which only queues an accelerator's work. "
        f"JAX uses {platform} here. Set JAX_PLATFORMS=cpu, or leave it out."
    )


def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build.build("markers.c", build.c_compiler("--deep"), ["-pthread"])))
    library.allranks_mark_into.argtypes = [ctypes.c_void_p]
    library.allranks_forget.argtypes = [ctypes.c_uint64, ctypes.c_uint64]
    return library
