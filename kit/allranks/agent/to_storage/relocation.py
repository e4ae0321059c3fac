"""Move a rank's trace to the right folder as the rank joins its job. `placement` names and claims the folders."""

from __future__ import annotations

import msgspec

from allranks import ranges
from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.placement import Placement, RankPlace, vacate
from allranks.agent.watch import RankWatch
from allranks.errors import AllranksError
from allranks.protocol.rank import StartRecording
from allranks.trace import layout
from allranks.trace.entries.process import Identity
from allranks.trace.entries.startup import JAX_INIT, MPI_INIT
from allranks.trace.storage.interface import Location
from allranks.verbose import tolerate


class Relocation:
    """Decides when the trace moves under `out`. Only the thread that writes the trace may call its methods."""

    def __init__(self, options: StartRecording, out: Location, watch: RankWatch, milestones: Milestones) -> None:
        self._launcher, self._is_pool_worker = options.launcher, options.is_pool_worker
        self._placement = Placement(options, out)
        self._watch, self._milestones = watch, milestones
        self.place: RankPlace | None = None
        self.is_in_startup_folder = False
        self._has_final_place = False

    def update(self, *, last: bool) -> bool:
        """Claim a new place if it is time to, and clear the old one. Returns whether the trace must be written anew.

        `last` says that there may be no other chance to write it.
        """
        if self._has_final_place:
            return False
        before, milestones = self.place, self._milestones
        if milestones.identity:
            self.place = self._place_in_job(milestones.identity)
            self.is_in_startup_folder, self._has_final_place = False, True
        elif expected := self._expected_rank_and_size():
            self._await_peers(*expected, last=last)
        elif self._is_pool_worker:  # its run would be newer than the job's, and so hide that from a report
            return False
        elif before is None and (last or self._has_something_to_show()):
            self.place = self._placement.alone()

        if self.place is None or before is None:
            return self.place is not None
        if self.place.rank_folder == before.rank_folder:
            return False
        vacate(before)
        return True

    def _has_something_to_show(self) -> bool:
        milestones = self._milestones
        return bool(milestones.joins) or milestones.is_exiting or self._watch.tail.progress() > 0

    def _place_in_job(self, identity: Identity) -> RankPlace:
        if identity.run:
            return self._placement.in_named_run(identity)
        entered = self._milestones.joins.get(MPI_INIT, identity).time
        return self._placement.in_mpi_world(identity, entered)

    def _await_peers(self, rank: int, size: int, *, last: bool) -> None:
        if self.is_in_startup_folder and self.place:
            self.place = self.place._replace(size=max(self.place.size, size))
        elif last or self._milestones.is_lone_world or self._placement.is_slow_to_join(size):
            self.place = self._placement.starting(rank, size)
            self.is_in_startup_folder = True

    def _expected_rank_and_size(self) -> tuple[int, int] | None:
        """Return what the launcher or the arguments of `initialize` say, if the process has peers to meet."""
        join = self._milestones.joins.get(JAX_INIT)
        declared_size = 0
        if join and join.size:
            declared_size = min(join.size, ranges.MAX_RANKS)
        launcher = join.launcher if join else self._launcher  # the call may show that it has counted pods
        if launcher:
            started = launcher.size if launcher.is_exact else 0  # WORLD_SIZE may count GPUs, or be left over
            return launcher.rank, max(started, launcher.rank + 1, declared_size)
        if join is None or join.rank is None or declared_size <= 1:
            return None
        if 0 <= join.rank < ranges.MAX_RANKS:
            return join.rank, declared_size
        return None

    def note_job_formed_without_us(self) -> bool:
        """If the rank is still outside a JAX job that the others have formed, say so in its trace, and return True."""
        join, place = self._milestones.joins.get(JAX_INIT), self.place
        if not self.is_in_startup_folder or join is None or place is None or join.formed_size:
            return False
        size = None
        with tolerate("look for the job of the others", OSError, AllranksError):
            if size := self._placement.formed_size(join, place):
                self._watch.status.add(msgspec.structs.replace(join, formed_size=size))
                layout.write_manifest(place.folder, place.size)  # as the newest run, which a report opens
        return size is not None
