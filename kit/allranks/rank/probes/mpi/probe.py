"""Connect the shim to the trace, and use it to free the ranks after a stopped cell."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from allranks.errors import AllranksError, Refused
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.execution import REFUSAL_TEXT
from allranks.rank.probes.jax.private import dispatching
from allranks.rank.probes.mpi import mpi_library
from allranks.rank.probes.mpi.known_sites import KnownSites
from allranks.rank.probes.mpi.mpi4jax_calls import Mpi4jaxCalls, Observer
from allranks.rank.probes.mpi.mpi4py_calls import Mpi4pyCalls
from allranks.rank.probes.mpi.observers import MpiObservers
from allranks.rank.probes.mpi.python_stacks import PythonStacks
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Permit, Recorder
from allranks.runtimes import calls
from allranks.runtimes.calls import Form, Layout, MpiCall, Purpose

if TYPE_CHECKING:
    from allranks.rank.probes.mpi.nans.watch import MessageWatch
    from allranks.rank.probes.mpi.numbers.watch import ReductionWatch

_MOST_COMMUNICATORS = 8192
_CHECKED_BYTES = 256 << 20  # of send buffers in one cell; later ones are sampled
_PERMIT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.c_int, ctypes.c_uint64)
_START_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int)
_END_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_int)
# A builtin runs no bytecode, so it cannot swallow an Interrupt that is on its way.
_HANDLED_EXCEPTION = ctypes.CFUNCTYPE(ctypes.py_object)(sys.exception)


class MpiProbe:
    """Traces MPI through the C shim. Create it before mpi4py.MPI is imported, and call `hook` after.

    `cancellable` is for a notebook's rank, whose calls the guard can hold and whose waits can be given up.
    `after_lowering` lists what to call whenever JAX has lowered a program.
    With `library`, it is for an MPI that a C library has loaded ahead of mpi4py: call `trace_libraries`.
    """

    def __init__(
        self,
        recorder: Recorder,
        sites: Sites,
        patches: Patches,
        after_lowering: list[Callable[[], None]],
        *,
        cancellable: bool,
        library: Path | None = None,
    ) -> None:
        self._recorder, self._sites, self._patches = recorder, sites, patches
        self._cancellable = cancellable
        self.library = library or mpi_library.load_library()
        self._shim = mpi_library.load_shim(self.library, for_mpi4py=library is None)
        self._shim.allranks_configure(cancellable)
        self.rebind()
        self.is_tracing = False
        self.observers = MpiObservers()
        self._mpi4py: Mpi4pyCalls | None = None
        self._nans: MessageWatch | None = None
        self._numbers: ReductionWatch | None = None
        self._builtins = mpi_library.builtins_of(self._shim)
        self._stacks = PythonStacks(self._shim, self._builtins, sites, patches)
        self._mpi4jax = Mpi4jaxCalls(self._shim, recorder, sites)
        after_lowering.append(self._mpi4jax.note_plan)

    def hook(self) -> None:
        """Wrap mpi4py, and mpi4jax once that is imported, and begin to trace."""
        self._mpi = importlib.import_module("mpi4py.MPI")
        if self._is_past_the_shim() and not self._mpi.Is_finalized():
            self._mpi.COMM_WORLD.Iprobe()  # any call lets the shim catch up, if it may
        if self._is_past_the_shim():
            raise AllranksError(
                "MPI was initialised past the shim: something loaded or started it before mpi4py was imported. "
                "Import mpi4py.MPI first, and take MPI and its profilers out of LD_PRELOAD."
            )
        atexit.register(self.stop_tracing)  # C libraries close their files after Python has unmapped the ring
        known_sites = KnownSites(self._sites, self._stacks.key, self._mpi.IN_PLACE)
        self._mpi4py = Mpi4pyCalls(self._mpi, self._shim, self._builtins, self._recorder, self._sites, known_sites)
        self._mpi4py.install(self._patches)
        self.observers.install(self._patches)
        self._patches.on_import("mpi4jax", self._hook_mpi4jax)
        self._start_tracing()

    def _is_past_the_shim(self) -> bool:
        return bool(self._mpi.Is_initialized() and not self._shim.allranks_refusal())

    def trace_libraries(self, on_start: Callable[[int, int], None]) -> None:
        """Trace the calls of C libraries. `on_start` gets a size of 0 before MPI starts, and then the rank and size."""
        self._start_observer = _START_OBSERVER(on_start)  # it must outlive the calls
        self._shim.allranks_observe_start(self._start_observer)
        if not self.is_tracing:
            self._start_tracing()

    def observe_end(self, on_end: Callable[[int], None]) -> None:
        """Have `on_end` called with 1 before MPI ends, and then with 0. Call `stop_tracing` before Python ends."""
        self._end_observer = _END_OBSERVER(on_end)
        self._shim.allranks_observe_end(self._end_observer)

    def rebind(self) -> bool:
        """Take in the libraries that the loader has bound to MPI itself. Returns whether all of them are traced."""
        return mpi_library.rebind(self._shim, self.library)

    def _start_tracing(self) -> None:
        ring = ctypes.addressof(ctypes.c_char.from_buffer(self._recorder.rings["mpi.ring"].memory))
        self._shim.allranks_trace_into(ring, self._recorder.tables.fd)
        self._patches.on_undo(self.stop_tracing)
        self.is_tracing = True
        self.begin_cell()  # a script comes to MPI after it has begun

    def begin_cell(self) -> None:
        self._stacks.begin_cell()
        if self._numbers:  # its hooks lie on top of those of --nans
            self._numbers.end_cell()
        if self._cancellable:
            self.as_refusal(None)  # forget one of the last cell
            self._shim.allranks_watch_refusals(_HANDLED_EXCEPTION)
        self._shim.allranks_check_buffers(self._recorder.checks.values, _CHECKED_BYTES)
        if self._mpi4py:
            self._mpi4py.begin_cell()
            if self._recorder.checks.nans and not self._nans:
                from allranks.rank.probes.mpi.nans.watch import MessageWatch

                self._nans = MessageWatch(self._recorder, self._patches, self.observers)
        if self._nans:
            self._nans.begin_cell()
        if self._mpi4py and self._recorder.checks.numbers:
            self._begin_numbers()

    def _begin_numbers(self) -> None:
        from allranks.rank.probes.mpi.numbers.watch import ReductionWatch

        if not self._numbers:
            sites = KnownSites(self._sites, self._stacks.key, self._mpi.IN_PLACE)
            self._numbers = ReductionWatch(self._recorder, self._patches, self.observers, sites)
        self._numbers.begin_cell()

    def as_refusal(self, error: BaseException | None) -> BaseException | None:
        """What ended a cell, with whatever a library has made of a refused call turned back into the refusal."""
        if not self._shim.allranks_has_refused():
            return error
        handled = self._shim.allranks_take_refusal()
        if error is None:
            return None
        refusal = Refused(REFUSAL_TEXT)
        refusal.__context__ = handled
        return refusal

    def end_cell(self) -> None:
        if self._numbers:
            self._numbers.end_cell()
        self._shim.allranks_finish_votes()

    def world(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return self._mpi.COMM_WORLD.rank, self._mpi.COMM_WORLD.size

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """Neither record nor guard the calls inside this block, which are our own."""
        self._shim.allranks_unseen(True)
        try:
            yield
        finally:
            self._shim.allranks_unseen(False)

    @contextlib.contextmanager
    def looking(self, permit: Permit) -> Iterator[None]:
        """Ask `permit` before each collective inside this block."""

        def ask(members: Any, size: int, signature: int) -> bool:
            with contextlib.suppress(KeyboardInterrupt):  # after an exception, ctypes returns an arbitrary value
                return permit(frozenset(members[:size]), signature)
            return False

        callback = _PERMIT(ask)  # it must outlive the calls
        self._shim.allranks_look(callback)
        try:
            yield
        finally:
            self._shim.allranks_look(None)

    def around_calls_in_programs(self, observer: Observer) -> None:
        if hasattr(self._shim, "allranks_observe"):  # it needs XLA's headers, as mpi4jax's calls do
            self._mpi4jax.observe(observer, self._patches)

    def _hook_mpi4jax(self) -> None:
        self._recorder.attempt("mpi4jax", lambda: self._mpi4jax.install(self._patches))

    def stop_tracing(self) -> None:
        atexit.unregister(self.stop_tracing)
        self._shim.allranks_trace_into(None, -1)
        self.is_tracing = False

    # After a stopped cell

    def communicators(self) -> list[int]:
        """The ids of this rank's communicators, in an order that their members agree on."""
        ids = (ctypes.c_uint64 * _MOST_COMMUNICATORS)()
        count = self._shim.allranks_communicators(ids, len(ids))
        return list(ids[:count])

    def renew(self, traffic: Sequence[int], votes: Sequence[int]) -> None:
        """Move the traffic of some communicators, and answer the open votes of others. All members must call it."""
        moved, chosen = set(traffic), {*traffic, *votes}
        for group in self.communicators():
            if group in chosen and self._shim.allranks_renew(group, group in moved):
                raise AllranksError(
                    "MPI has no communicator left to take over from those that failed cells left unusable. "
                    "Run `%ranks restart`; until then `%ranks pull` can read the variables."
                )
        if "jax" in sys.modules:
            dispatching.forget_effects()

    def replay(self, group: int, name: str, count: int, root: int, dtype: str, reduction: str) -> None:
        """Make, on zeros, the collective that other ranks hang in. `root` is a rank of the world."""
        import numpy as np  # not sooner: a script may configure it after it has imported mpi4py

        call = calls.find(name)
        if call is None or call.name != name or not _can_be_replayed(call):
            return
        mpi = self._mpi
        comm = mpi.Intracomm.fromhandle(self._shim.allranks_handle(group))
        lengths = {Layout.WHOLE: count, Layout.EQUAL: count * comm.size}
        buffers = []
        for layout in (call.sends, call.receives):
            if layout is not Layout.ABSENT:
                buffers.append(np.zeros(lengths[layout], _numpy_type(dtype)))
        options = {}
        if root >= 0:
            options["root"] = mpi.COMM_WORLD.group.Translate_ranks([root], comm.group)[0]
        if reduction:
            options["op"] = getattr(mpi, reduction, mpi.SUM)
        with self.unseen():
            getattr(comm, name)(*buffers, **options)


def _can_be_replayed(call: MpiCall) -> bool:
    """Whether a record's one count gives the sizes of all its buffers."""
    if call.purpose is not Purpose.COLLECTIVE or call.form is not Form.BLOCKING or call.is_among_neighbours:
        return False
    return {call.sends, call.receives} <= {Layout.ABSENT, Layout.WHOLE, Layout.EQUAL}


def _numpy_type(dtype: str) -> str:
    """NumPy's name for one of the shim's, such as i4 for s32. Anything else was counted in bytes."""
    family, bits = dtype[:1], dtype[1:]
    if not bits.isdigit():
        return "u1"
    return f"{family.replace('s', 'i')}{int(bits) // 8}"
