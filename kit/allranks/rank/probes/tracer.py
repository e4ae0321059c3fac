"""Install all probes in this process, and mark the beginning and end of each cell."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from time import time_ns
from typing import TYPE_CHECKING

from allranks.protocol.checks import Checks
from allranks.rank.probes import frames
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.execution import outcome
from allranks.rank.probes.jax import settings
from allranks.rank.probes.jax.observers import JaxObserver
from allranks.rank.probes.jax.private import dispatching, locations
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Permit, Recorder, refuse_all
from allranks.trace.entries.cells import Begin, End, Return
from allranks.trace.entries.process import Settings

if TYPE_CHECKING:
    from allranks.rank.probes.jax.compiles import Compiles
    from allranks.rank.probes.jax.deep import Markers
    from allranks.rank.probes.jax.device_memory import DeviceMemoryWatch
    from allranks.rank.probes.jax.launches import Launches
    from allranks.rank.probes.jax.nans.watch import NanWatch
    from allranks.rank.probes.jax.numbers.watch import NumberWatch
    from allranks.rank.probes.jax.rendezvous import Rendezvous
    from allranks.rank.probes.jax.values.checks import ValueChecks
    from allranks.rank.probes.jax.values.results import ResultWatch
    from allranks.rank.probes.mpi.probe import MpiProbe


class Tracer:
    """Owns a rank's recorder and probes. A notebook's engine and `allranks record` each have one.

    Creating it imports neither JAX nor NumPy: a script must be free to configure them first.
    """

    def __init__(self) -> None:
        self.recorder = Recorder()
        self.sites = Sites(self.recorder)
        self.patches = Patches()
        self.jax_observers: list[JaxObserver] = []
        # These are set once JAX has been imported and hooked.
        self.launches: Launches | None = None
        self.values: ValueChecks | None = None
        self.results: ResultWatch | None = None
        self.compiles: Compiles | None = None
        self.rendezvous: Rendezvous | None = None
        self.device_memory: DeviceMemoryWatch | None = None
        self.mpi: MpiProbe | None = None
        self.on_mpi_end: Callable[[int], None] = lambda is_inside: None  # around a C library's MPI_Finalize
        self.nans: NanWatch | None = None
        self._numbers: NumberWatch | None = None
        self._markers: Markers | None = None
        self._deep = False
        self._after_lowering: list[Callable[[], None]] = [self._note_settings]
        self._settings: dict[str, str] = {}

    def install(self) -> None:
        """Hook JAX as soon as it is imported, which may be now."""
        self.recorder.vitals.install(self.patches)
        self.patches.on_import("jax", lambda: self.recorder.attempt("JAX", self._hook_jax))

    def remove(self) -> None:
        """Take out all hooks, so that an attached engine runs on as it did before."""
        self.set_deep(False)
        self.patches.undo()
        self.recorder.guarded = False
        if self.launches:
            self.launches.completions.close()
            dispatching.forget_dispatch()

    def load_mpi(self, *, cancellable: bool, library: Path | None = None) -> MpiProbe:
        """Load the shim, before mpi4py.MPI is imported. Call the probe's `hook` after that import."""
        from allranks.rank.probes.mpi.probe import MpiProbe

        self.mpi = MpiProbe(
            self.recorder, self.sites, self.patches, self._after_lowering, cancellable=cancellable, library=library
        )
        return self.mpi

    def _hook_jax(self) -> None:
        from allranks.rank.probes.jax import processes, reads
        from allranks.rank.probes.jax.compiles import Compiles
        from allranks.rank.probes.jax.coordination import Coordination
        from allranks.rank.probes.jax.device_memory import DeviceMemoryWatch
        from allranks.rank.probes.jax.fast_path import FastPath
        from allranks.rank.probes.jax.launches import Launches
        from allranks.rank.probes.jax.private import lowered
        from allranks.rank.probes.jax.rendezvous import Rendezvous
        from allranks.rank.probes.jax.values.checks import ValueChecks
        from allranks.rank.probes.jax.values.results import ResultWatch

        locations.hide_from_source_locations(frames.PACKAGE)
        compiles = Compiles(self.recorder, self.sites, self._after_lowering)
        rendezvous = Rendezvous(self.recorder, compiles.open_record)
        launches = Launches(self.recorder, self.sites, rendezvous, self.jax_observers)
        values = ValueChecks(self.recorder, launches.completions)
        results = ResultWatch(self.recorder, launches.completions, values.host_data)
        FastPath(launches).install(self.patches)
        processes.install(self.patches, self.recorder)
        launches.install(self.patches)
        reads.install(self.patches, launches.completions)
        values.install(self.patches)
        self.jax_observers += [values, results]
        lowered.install(self.patches)
        compiles.install(self.patches)
        rendezvous.install(self.patches)
        Coordination(self.recorder, self.sites, self.jax_observers).install(self.patches)
        self.device_memory = DeviceMemoryWatch(self.recorder)
        self.device_memory.install(self.patches)
        self.launches, self.values, self.results = launches, values, results
        self.compiles, self.rendezvous = compiles, rendezvous
        self._begin_jax()  # a script imports JAX after it has begun

    def _begin_jax(self) -> None:
        assert self.launches and self.values and self.results and self.device_memory
        self.launches.begin_cell()
        self.device_memory.begin_cell()
        self.values.begin_cell()
        self.results.begin_cell()
        if self.recorder.checks.nans and not self.nans:
            from allranks.rank.probes.jax.nans.watch import NanWatch

            self.nans = NanWatch(self.recorder, self.jax_observers, self.values.host_data)
            self.nans.install(self.patches)
        if self.nans:
            self.nans.begin_cell()
        if self.recorder.checks.numbers and not self._numbers:
            from allranks.rank.probes.jax.numbers.watch import NumberWatch

            self._numbers = NumberWatch(self.recorder, self.sites, self.jax_observers, self.patches)
        if self._numbers:
            self._numbers.begin_cell()

    def own_values(self, variables: Mapping[str, object]) -> set[str]:
        """Of the variables that JAX calls replicated, those that may be meant to differ between ranks."""
        if self.values is None:
            return set()
        return self.values.own_values.among(variables)

    def set_deep(self, deep: bool) -> None:
        """Switch --deep on or off, after which all programs are compiled anew."""
        if deep != self._deep:
            from allranks.rank.probes.jax.deep import Markers

            if self._markers is None:
                self._markers = Markers(self.recorder)
            self._markers.switch(deep)
            self._deep = deep
            self.clear_caches()

    def clear_caches(self) -> None:
        if self.compiles:
            sys.modules["jax"].clear_caches()
            self.compiles.forget()

    @contextlib.contextmanager
    def looking(self, permit: Permit = refuse_all) -> Iterator[None]:
        """While the user inspects this rank, its thread communicates only as permitted, and leaves no records."""
        recorder = self.recorder
        with contextlib.ExitStack() as stack:
            if self.mpi:
                stack.enter_context(self.mpi.looking(permit))
            if self.launches:
                stack.enter_context(locations.separate_caches())
            recorder.looking, recorder.permit = True, permit
            try:
                yield
            finally:
                recorder.looking, recorder.permit = False, refuse_all

    def begin(self, entry: Begin, checks: Checks) -> None:
        """Begin a cell, which the calling thread is to run."""
        self.recorder.begin(entry, checks)
        if self.launches:
            self._begin_jax()
        if self.mpi:
            self.mpi.begin_cell()

    def returned(self, error: BaseException | None) -> Return:
        """Write that the cell's code has returned, or has raised `error`."""
        if self.launches:
            self.launches.abandon()
        if self.values:
            self.values.returned(error)
        if self.device_memory:
            self.device_memory.returned()
        if self.mpi:
            error = self.mpi.as_refusal(error)
        entry = outcome(self.recorder.cell, error)
        self.recorder.note(entry)
        return entry

    def interrupted(self) -> None:
        """Write, in place of `returned`, that the cell was stopped.

        An Interrupt that came during a native call may strike only after that has failed.
        """
        if self.launches:
            self.launches.abandon()
        self.recorder.note(Return(self.recorder.cell, time_ns(), stopped=True))

    def end(self) -> None:
        """Wait for the cell's asynchronous work, and write that the cell is over. Interrupt ends the wait."""
        self.recorder.vitals.end_cell()
        if self.launches:
            self.launches.completions.drain()
        if self._numbers:
            self._numbers.end_cell()
        if self.values:
            self.values.end_cell()
        if self.results:
            self.results.end_cell()
        if self.mpi:
            self.mpi.end_cell()
        self.recorder.note(End(self.recorder.cell, time_ns()))

    def _note_settings(self) -> None:
        """Write the options that have changed. They matter when a program is compiled."""
        now = settings.current()
        changed = {name: value for name, value in now.items() if self._settings.get(name) != value}
        if changed:
            self.recorder.note(Settings(changed))
        self._settings = now
