"""Write a made-up cell as a trace folder."""

import numpy as np

from allranks.trace import layout, records
from allranks.trace.entries.cells import Begin, End
from allranks.trace.records import Flag, Kind
from allranks.trace.storage import locate
from allranks.trace.writing.live import encode
from allranks.trace.writing.save import save_rank


def ring_bytes(events, capacity):
    header = records.HEADER.pack(records.MAGIC, records.FORMAT, records.RECORD.size, capacity, len(events))
    kept = events[-capacity:].copy()
    kept["serial"] = np.arange(len(events) - len(kept), len(events)) + 1
    slots = np.roll(kept, len(events) % capacity if len(events) > capacity else 0)
    return header.ljust(records.HEADER_SIZE, b"\0") + slots.tobytes()


def table_lines(tables):
    entries = tables.operations | tables.sites | tables.groups
    return b"".join(encode(entry, id=key) for key, entry in entries.items())


def write_cell(path, cell, capacity=records.CAPACITY):
    layout.ensure_manifest(locate(path), cell.size)
    tables = table_lines(cell.tables)
    for rank, seen in cell.ranks.items():
        events = seen.events
        of_mpi = np.isin(events["kind"], (Kind.COLLECTIVE, Kind.SEND, Kind.RECEIVE))
        of_mpi &= events["flags"] & Flag.LAUNCH == 0
        begin = Begin(1, seen.origin, cell.name, timeout=cell.timeout, recorded=cell.recorded)
        status = [begin, seen.returned, seen.death]
        status.append(End(1, seen.now) if seen.ended else None)
        files = {
            records.TABLES: tables,
            "host.ring": ring_bytes(events[~of_mpi], capacity),
            records.STATUS: b"".join(encode(entry) for entry in status if entry),
            records.CLOCK: b"%d\n" % seen.now,
        }
        if of_mpi.any():
            files["mpi.ring"] = ring_bytes(events[of_mpi], capacity)
        else:  # as on a rank that has made no MPI call
            files[records.TABLES] = b"".join(line for line in tables.splitlines(True) if b'"dtype"' not in line)
        save_rank(locate(path), rank, files)
    return path
