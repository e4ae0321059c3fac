"""Put the delays on top of a rank's probes."""

from __future__ import annotations

from allranks.rank.probes.delays import files, jax_calls
from allranks.rank.probes.delays.moments import Delayer
from allranks.rank.probes.delays.schedule import Moment, late_rank
from allranks.rank.probes.tracer import Tracer


def install(tracer: Tracer, seed: int, runtime: str) -> Delayer | None:
    """Make this rank late if `seed` chooses it. On all others, change nothing and return None.

    Call it just before the script. `runtime` is "jax" or "mpi".
    """
    recorder, patches = tracer.recorder, tracer.patches
    assert recorder.identity
    if recorder.identity.rank != late_rank(seed, recorder.identity.size):
        return None
    delays = Delayer(recorder, seed, recorder.identity.size)

    def hook_jax() -> None:
        if tracer.launches:  # or else the verdict says that JAX could not be hooked
            jax_calls.hook_sends(delays, patches)
            if runtime == "jax":
                jax_calls.hook_start(delays, patches)

    def hook_mpi() -> None:
        if tracer.mpi:
            from allranks.rank.probes.delays.mpi_calls import MpiDelays

            MpiDelays(delays, recorder).install(tracer.mpi)
            delays.communicated()
            start_late(delays)

    tracer.jax_observers.append(jax_calls.JaxDelays(delays))
    patches.on_import("jax", hook_jax)
    patches.on_import("mpi4py.MPI", hook_mpi)
    files.install(delays, patches)
    return delays


def start_late(delays: Delayer) -> None:
    """Be late at the start. Under MPI that is after MPI_Init, at which all ranks meet."""
    delays.at(Moment.START, ())
