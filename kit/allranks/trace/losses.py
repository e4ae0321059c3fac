"""Tell which of a rank's files are lost.

A ring is written only once it has records, so its absence counts only if something else speaks of them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from allranks.trace.cell import RankCell
from allranks.trace.entries import Begin
from allranks.trace.rank_files import RankFiles
from allranks.trace.records import CLOCK, RINGS, STATUS, TABLES, Flag, Kind, State
from allranks.trace.tables import Tables

_HOST_RING, _MPI_RING, _DEEP_RING = RINGS


def lost_files(
    seen: RankCell,
    files: RankFiles,
    tables: Tables,
    *,
    sizes: Mapping[str, int],
    on_any_rank: Collection[str],
    called_mpi: bool,
) -> list[str]:
    """`sizes` has the files that this rank has, and `called_mpi` is what its own tables say."""
    has_records = len(seen.events) > 0
    last_operations = set(seen.events["operation"][-8:].tolist())
    lacks_tables = has_records and not (sizes.get(TABLES) and tables.operations.keys() >= last_operations)
    tables_cannot_tell = lacks_tables or TABLES in files.damaged or sizes.get(TABLES) == 0
    is_lost = {
        CLOCK: not files.clock,
        STATUS: not files.all(Begin) and (has_records or not sizes.get(STATUS)),
        _HOST_RING: _HOST_RING not in sizes,
        _MPI_RING: _MPI_RING not in sizes and (called_mpi or (tables_cannot_tell and _MPI_RING in on_any_rank)),
        _DEEP_RING: _DEEP_RING not in sizes and _DEEP_RING in on_any_rank and _has_completed_a_launch(seen),
        TABLES: lacks_tables,
    }
    return [name for name in is_lost if is_lost[name]]


def _has_completed_a_launch(seen: RankCell) -> bool:
    events = seen.events
    launches = (events["kind"] == Kind.COLLECTIVE) & (events["flags"] & Flag.LAUNCH > 0)
    return bool((events["state"][launches] == State.DONE).any())
