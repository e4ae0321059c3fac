"""Make a cell of one watch of a job. It has no records, only stacks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from allranks.errors import AllranksError
from allranks.readers.stacks.numbering import number
from allranks.trace.cell import NO_EVENTS, STACKS, Cell, RankCell
from allranks.trace.entries.process import Stack
from allranks.trace.sightings import Sighting, Sightings
from allranks.trace.tables import Tables


class JobEndedError(AllranksError):
    """No process of the job runs."""


def as_cell(name: str, sightings: Sequence[Sighting], *, gaps: Sequence[str] = (), all_hosts: bool = False) -> Cell:
    """Make the cell. `all_hosts` says that the job was sought on all of its hosts, and `gaps` where that failed."""
    job = dataclasses.replace(number(sightings), gaps=tuple(gaps), covers_all_hosts=all_hosts and not gaps)
    if not any(seen.place or seen.stopped for seen in job.ranks.values()):
        raise _unreadable(next(iter(job.ranks.values())))
    return cell_of(name, job)


def cell_of(name: str, job: Sightings) -> Cell:
    """Make the cell of processes that have their ranks."""
    ranks, tables = {}, Tables()
    for rank, seen in job.ranks.items():
        now = int(seen.seconds * 1e9)
        native = seen.place.native if seen.place else ()
        ranks[rank] = RankCell(rank, NO_EVENTS, now, host=seen.process.host, stack=Stack(now, seen.threads, native))
        ranks[rank].nccl_process, ranks[rank].nccl = seen.nccl_process, seen.nccl
        tables.sources.update(seen.sources)
    return Cell(1, name, job.size, ranks, tables, source=STACKS, sightings=job)


def _unreadable(seen: Sighting) -> AllranksError:
    if seen.ended:
        return JobEndedError("The job has just ended. Try `allranks report` on its log.")
    return AllranksError(
        f"py-spy cannot read process {seen.process.pid}: {seen.failure}. "
        "If this Python is newer than py-spy, run `pip install --upgrade py-spy`."
    )
