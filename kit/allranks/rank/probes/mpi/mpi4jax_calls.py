"""Give each call of mpi4jax the user's line, which its compiled program then passes to the shim."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable

from allranks.arrays.spelling import shape_of
from allranks.rank.probes.callsite.sites import Places, Sites, TracedCall
from allranks.rank.probes.mpi import mpi_private
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.process import Plan

# Takes a call's name, its user's frames as (file, line, function), and whether it has ended or is about to begin.
Observer = Callable[[str, Places, bool], None]
_C_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_int)


class _Lowering(threading.local):
    def __init__(self) -> None:
        self.sites: list[int] = []


class Mpi4jaxCalls:
    """Makes a site for each call as it is lowered, and notes each program's plan: its calls in order."""

    def __init__(self, shim: ctypes.CDLL, recorder: Recorder, sites: Sites) -> None:
        self._shim, self._recorder, self._sites = shim, recorder, sites
        self._lowering = _Lowering()
        self._plans: set[Plan] = set()
        self._observed: dict[int, tuple[Places, str]] | None = None  # by site: the frames, and the name of the call

    def install(self, patches: Patches) -> None:
        mpi_private.hook_mpi4jax(patches, self._shim.allranks_wrap, self._sites.traced, self._site_of)

    def observe(self, observer: Observer, patches: Patches) -> None:
        """Have the shim call `observer` around each call of the programs that are lowered from now on."""
        observed: dict[int, tuple[Places, str]] = {}

        def call(site: int, has_ended: int) -> None:
            places, name = observed.get(site, ([], ""))
            observer(name, places, bool(has_ended))

        self._observed, self._callback = observed, _C_OBSERVER(call)  # it must outlive the calls
        self._shim.allranks_observe(self._callback)
        patches.on_undo(lambda: self._shim.allranks_observe(None))

    def note_plan(self) -> None:
        """Note the plan of the program that this thread has just lowered."""
        plan = Plan(tuple(self._lowering.sites))
        self._lowering.sites.clear()
        if len(plan.sites) > 1 and plan not in self._plans:
            self._plans.add(plan)
            self._recorder.note(plan)

    def _site_of(self, traced: TracedCall | None, call: str, operand: object) -> int:
        places, name, whole = traced or TracedCall([])
        operands: tuple[str, ...] = ()
        if name:
            operands = (name,)
        shape = ""
        if hasattr(operand, "dtype"):
            shape = shape_of(operand)
        site = self._recorder.site_of(places, operands=operands, call=call, shape=shape, whole=whole)
        self._lowering.sites.append(site)
        if self._observed is not None:
            self._observed[site] = places, call
        return site
