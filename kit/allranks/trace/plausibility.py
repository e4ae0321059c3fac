"""Find damage in a trace without checksums, where a rank's files contradict themselves. That finds much, not all."""

from __future__ import annotations

import numpy as np

from allranks.trace import records
from allranks.trace.cell import Events, RankCell
from allranks.trace.entries import MPI_INIT
from allranks.trace.masks import is_ordered
from allranks.trace.records import Flag, Kind
from allranks.trace.tables import Tables

_KINDS, _STATES = list(records.KIND_NAMES), list(records.STATE_NAMES)
_CHAIN_FACTOR = np.uint64(records.extend(1, 0))


def is_plausible(seen: RankCell, tables: Tables, size: int) -> bool:
    events = seen.events
    if not (np.isin(events["kind"], _KINDS).all() and np.isin(events["state"], _STATES).all()):
        return False
    if seen.damaged and seen.overwritten:  # a hole, of whose edges nothing can be checked
        return False
    collectives = events[is_ordered(events)]
    if not (seen.stop or _are_known(collectives, tables, size)):  # a trace stops if its tables cannot be written
        return False
    # Only a recorded process has joins. In a notebook, positions go on from earlier cells.
    return not seen.joins or (_has_joined_first(seen) and (seen.overwritten or _positions_fit(collectives)))


def _are_known(collectives: Events, tables: Tables, size: int) -> bool:
    for key in set(collectives["group"].tolist()):
        if key not in tables.groups or max(tables.groups[key].members, default=0) >= size:
            return False
    return tables.operations.keys() >= set(collectives["operation"].tolist())


def _has_joined_first(seen: RankCell) -> bool:
    """A status journal that is cut short leaves a rank in MPI_Init, though it has made MPI calls."""
    join, events = seen.joins.get(MPI_INIT), seen.events
    of_mpi = np.isin(events["kind"], (Kind.COLLECTIVE, Kind.SEND, Kind.RECEIVE)) & (events["flags"] & Flag.LAUNCH == 0)
    return join is None or join.state != "entered" or not of_mpi.any()


def _positions_fit(collectives: Events) -> bool:
    """In each group positions count from 1, and a record's running hash follows from the record before it."""
    group, seq, chain = collectives["group"], collectives["seq"], collectives["chain"]
    # Each sum stands for a group, a position and a running hash. The order of the records does not matter then.
    places = (group + seq) * _CHAIN_FACTOR + chain
    successors = (group + seq + np.uint64(1)) * _CHAIN_FACTOR + chain * _CHAIN_FACTOR + collectives["signature"]
    is_first = (seq == 1) & (chain == 0)
    return bool((is_first | np.isin(places, successors)).all())
