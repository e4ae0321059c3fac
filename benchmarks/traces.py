"""Large made-up traces for the diagnosis. In those on disk, one rank passes another shape near the end."""

import dataclasses
import pickle

import numpy as np

from allranks.trace import layout, records
from allranks.trace.entries.cells import Begin
from allranks.trace.entries.process import Identity
from allranks.trace.records import State
from allranks.trace.storage import locate
from allranks.trace.writing.live import encode
from allranks.trace.writing.save import save_rank
from tests.made_up import EPOCH, Job

CULPRIT = 3


def write_ours(path, size, length):
    job = Job(2)
    for step in range(length - 1):
        job.launch([0, 1], shape=f"f32[{step % 4 + 1}]", members=range(size))
    job.launch([0], state=State.ENTERED, members=range(size))
    job.launch([1], shape="f32[9]", state=State.ENTERED, members=range(size))
    cell, tables = job.cell(), job.tables
    lines = b"".join(
        encode(entry, id=key)
        for table in (tables.operations, tables.sites, tables.groups)
        for key, entry in table.items()
    )
    header = records.HEADER.pack(records.MAGIC, records.FORMAT, records.RECORD.size, records.CAPACITY, length)
    rings = [header.ljust(records.HEADER_SIZE, b"\0") + np.ndarray.tobytes(seen.events) for seen in cell.ranks.values()]
    layout.ensure_manifest(locate(path), size)
    for rank in range(size):
        status = encode(Identity(rank, size, EPOCH, f"host{rank // 4}", rank)) + encode(
            Begin(1, EPOCH + rank, "train.py")
        )
        files = {records.TABLES: lines, "host.ring": rings[rank == CULPRIT], records.STATUS: status}
        files[records.CLOCK] = b"%d\n" % cell.ranks[0].now
        save_rank(locate(path), rank, files)
    return path


def chain_of_receives(size):
    """A cell in which each rank waits for a message from the next, and the last is in host code."""
    cell = Job(2, timeout=1).receive(0, 1, members=range(size), state=State.ENTERED).cell(after=60)
    waiting, last = cell.ranks.values()
    ranks = {rank: dataclasses.replace(waiting, rank=rank, events=waiting.events.copy()) for rank in range(size - 1)}
    for rank, seen in ranks.items():
        seen.events["peer"] = rank + 1
    ranks[size - 1] = dataclasses.replace(last, rank=size - 1)
    return dataclasses.replace(cell, size=size, ranks=ranks)


def write_flight_recorder(path, size, length):
    """The same fault as PyTorch's Flight Recorder would dump it."""

    def entry(step, width):
        return {
            "record_id": step, "collective_seq_id": step + 1, "p2p_seq_id": 0, "op_id": step + 1, "pg_id": 0,
            "process_group": ("0", "default_pg"), "profiling_name": "nccl:all_reduce", "time_created_ns": step,
            "input_sizes": [[width]], "output_sizes": [[width]], "input_dtypes": ["Float"], "output_dtypes": ["Float"],
            "state": "completed" if step < length - 1 else "scheduled", "frames": [], "is_p2p": False,
        }  # fmt: skip

    path.mkdir()
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(size)))}}
    shared = [entry(step, step % 4 + 1) for step in range(length - 1)]
    for rank in range(size):
        entries = [*shared, entry(length - 1, 9 if rank == CULPRIT else 4)]
        (path / f"trace_{rank}").write_bytes(pickle.dumps({"version": "2.4", "pg_config": config, "entries": entries}))
    return path
