"""Start MPI when a script comes to it, so that `mpi4py.rc` and all that the script sets beforehand take effect."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from allranks.errors import AllranksError, Refused
from allranks.protocol.engine import BecomeRank
from allranks.rank.probes import frames
from allranks.rank.probes.shadowing import standard_library
from allranks.rank.probes.tracer import Tracer
from allranks.rank.script.mpi_libraries import MpiLibraries
from allranks.rank.supervised import bootstrap
from allranks.rank.supervised.late_start import StartBarriers

_START = "the start of MPI"


class NeedsMpi(BaseException):
    """The script cannot run on these ranks. It is no `Exception`, which a script may take for a failed import."""


class LateMpi:
    """Lets the ranks meet before MPI_Init, where a wait would leave no record and ignore Interrupt.

    `refuse` ends the script, with the reason why it cannot run on these ranks.
    """

    def __init__(self, tracer: Tracer, request: BecomeRank, refuse: Callable[[str], None]) -> None:
        self._tracer, self._refuse = tracer, refuse
        self._place = request.rank, request.size
        self._barriers = StartBarriers(tracer, request.size)
        self._libraries = MpiLibraries(tracer, self._on_start, cancellable=True)
        self._pid = os.getpid()
        self._world = self._place  # as MPI has it

    def install(self) -> None:
        self._libraries.install()
        self._tracer.patches.on_import("mpi4py.MPI", self._after_import, before=self._before_import)

    def _before_import(self) -> None:
        if os.getpid() == self._pid:
            self._barriers.meet(_START)
            with self._needed_by_the_guard():
                self._libraries.load_for_mpi4py()
            assert self._tracer.mpi
            self._tracer.mpi.trace_libraries(self._on_start)

    def _on_start(self, rank: int, size: int) -> None:
        """Called from C, whoever starts MPI: with a size of 0 before, and then with the rank and size."""
        if size:
            self._world = rank, size
            bootstrap.unlink_shared_memory()
            return
        with contextlib.suppress(Refused, KeyboardInterrupt):  # neither can pass through C
            self._barriers.meet(_START)

    def _after_import(self) -> None:
        if self._world != self._place:
            rank, size = self._place
            mpi_rank, mpi_size = self._world
            self._refuse(
                f"The {size} ranks are not one job: MPI takes rank {rank} for rank {mpi_rank} of {mpi_size}. "
                "Check that mpiexec and mpi4py belong to the same MPI."
            )
        if self._tracer.mpi and os.getpid() == self._pid:
            with self._needed_by_the_guard():
                self._tracer.mpi.hook()

    @contextlib.contextmanager
    def _needed_by_the_guard(self) -> Iterator[None]:
        """Refuse the script if this fails. Without the shim a rank casts no votes, and its peers wait for ever."""
        try:
            with standard_library():
                yield
        except AllranksError as error:
            self._refuse(str(error))


def notice_lone_mpi(tracer: Tracer, refuse: Callable[[str], None], *, may_stop: bool) -> None:
    """Tell the trace if a script imports MPI on ranks that JAX connects.

    Each of those is a world of one to MPI, where no call can hang and nothing is compared.
    `may_stop` ends such a script, unless it is only some library that brings MPI into a JAX program.
    """

    def before_import() -> None:
        if may_stop and _is_an_mpi_program():
            refuse(
                "This script uses MPI, and its ranks were started for JAX, so each would be rank 0 of 1. "
                "Pass --runtime mpi. If it does not communicate through MPI, pass --runtime jax."
            )
        tracer.recorder.problem(
            "mpi4py was imported on ranks that were started for JAX. To MPI each is rank 0 of 1, and its calls are "
            "NOT traced. If the script communicates through MPI, pass --runtime mpi."
        )

    tracer.patches.on_import("mpi4py.MPI", lambda: None, before=before_import)


def _is_an_mpi_program() -> bool:
    """Whether MPI comes before JAX or by the user's own line, as opposed to a library's import in a JAX program."""
    if "jax" not in sys.modules:
        return True
    stack = frames.current()
    return bool(stack) and "mpi4" in stack[0].code
