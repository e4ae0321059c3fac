"""Find the damage that checksums do not show, since earlier releases wrote none: lost files, and contradictions."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from allranks.trace import records
from allranks.trace.cell import Events, RankCell
from allranks.trace.entries.cells import Begin
from allranks.trace.entries.startup import MPI_INIT
from allranks.trace.masks import has_flag, is_ordered
from allranks.trace.reading.rank_trace import RankTrace
from allranks.trace.records import CLOCK, RINGS, STATUS, TABLES, Flag, Kind, State
from allranks.trace.tables import Tables

_HOST_RING, _MPI_RING, _DEEP_RING = RINGS
_KINDS, _STATES = list(records.KIND_NAMES), list(records.STATE_NAMES)
_CHAIN_FACTOR = np.uint64(records.extend(1, 0))


def lost_files(
    seen: RankCell,
    trace: RankTrace,
    tables: Tables,
    *,
    sizes: Mapping[str, int],
    on_any_rank: Collection[str],
    called_mpi: bool,
) -> list[str]:
    """Name the files that a rank has lost.

    `sizes` has the files that it still has, `on_any_rank` those of all ranks, and `called_mpi` is what its own tables
    say. A ring is written only once it has records, so its absence counts only if something else speaks of them.
    """
    lacks_tables = _lacks_tables(seen, tables, sizes)
    lost = []
    if not trace.clock:
        lost.append(CLOCK)
    if not trace.all(Begin) and (len(seen.events) or not sizes.get(STATUS)):
        lost.append(STATUS)
    if _HOST_RING not in sizes:
        lost.append(_HOST_RING)
    if _MPI_RING not in sizes:
        tables_cannot_tell = lacks_tables or TABLES in trace.damaged or sizes.get(TABLES) == 0
        if called_mpi or (tables_cannot_tell and _MPI_RING in on_any_rank):
            lost.append(_MPI_RING)
    if _DEEP_RING not in sizes and _DEEP_RING in on_any_rank and _has_completed_a_launch(seen):
        lost.append(_DEEP_RING)
    if lacks_tables:
        lost.append(TABLES)
    return lost


def _lacks_tables(seen: RankCell, tables: Tables, sizes: Mapping[str, int]) -> bool:
    if not len(seen.events):
        return False
    if not sizes.get(TABLES):
        return True
    last_operations = set(seen.events["operation"][-8:].tolist())
    return not tables.operations.keys() >= last_operations


def _has_completed_a_launch(seen: RankCell) -> bool:
    events = seen.events
    launches = (events["kind"] == Kind.COLLECTIVE) & has_flag(events, Flag.LAUNCH)
    return bool((events["state"][launches] == State.DONE).any())


def is_plausible(seen: RankCell, tables: Tables, size: int) -> bool:
    """Whether a rank's files agree with themselves, in a job of `size` ranks. That finds much damage, not all."""
    events = seen.events
    if not np.isin(events["kind"], _KINDS).all():
        return False
    if not np.isin(events["state"], _STATES).all():
        return False
    if seen.damaged and seen.overwritten:  # a hole, of whose edges nothing can be checked
        return False
    collectives = events[is_ordered(events)]
    if not seen.stop and not _are_known(collectives, tables, size):  # a trace stops if its tables cannot be written
        return False
    if not seen.joins:  # only a recorded process has joins; in a notebook, positions go on from earlier cells
        return True
    if not _has_joined_first(seen):
        return False
    return seen.overwritten or _positions_fit(collectives)


def _are_known(collectives: Events, tables: Tables, size: int) -> bool:
    for key in set(collectives["group"].tolist()):
        if key not in tables.groups:
            return False
        if max(tables.groups[key].members, default=0) >= size:
            return False
    return tables.operations.keys() >= set(collectives["operation"].tolist())


def _has_joined_first(seen: RankCell) -> bool:
    """Whether it left MPI_Init before any MPI call. A status journal that is cut short says that it did not."""
    join, events = seen.joins.get(MPI_INIT), seen.events
    if join is None or join.state != "entered":
        return True
    of_mpi = np.isin(events["kind"], (Kind.COLLECTIVE, Kind.SEND, Kind.RECEIVE)) & ~has_flag(events, Flag.LAUNCH)
    return not of_mpi.any()


def _positions_fit(collectives: Events) -> bool:
    """Whether in each group positions count from 1, and each running hash follows from the record before it."""
    group, seq, chain = collectives["group"], collectives["seq"], collectives["chain"]
    # Each sum stands for a group, a position and a running hash. The order of the records does not matter then.
    places = (group + seq) * _CHAIN_FACTOR + chain
    successors = (group + seq + np.uint64(1)) * _CHAIN_FACTOR + chain * _CHAIN_FACTOR + collectives["signature"]
    is_first = (seq == 1) & (chain == 0)
    return bool((is_first | np.isin(places, successors)).all())
