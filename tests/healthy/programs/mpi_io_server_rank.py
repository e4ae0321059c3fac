# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a weather model with a dedicated output rank: buffered sends, Waitsome, a cancelled receive."""

import gzip
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
server, STEPS, FIELD, STEER = world.size - 1, 4, 10, 11
group = world.Get_group().Excl([server])
compute = world.Create(group)


def store(step, fields):
    Path(f"out{step}.gz").write_bytes(gzip.compress(fields.tobytes()))


if world.rank == server:
    with ThreadPoolExecutor(2) as pool:
        for step in range(STEPS):
            fields = np.empty((server, 16))
            requests = [world.Irecv(fields[r], source=r, tag=FIELD) for r in range(server)]
            while MPI.Request.Waitsome(requests) is not None:
                pass
            pool.submit(store, step, fields)
    subprocess.run(
        [sys.executable, "-m", "tarfile", "-c", "run.tar", *sorted(map(str, Path().glob("*.gz")))], check=True
    )
else:
    MPI.Attach_buffer(bytearray(STEPS * (128 + MPI.BSEND_OVERHEAD)))
    command = np.zeros(1, "i")
    steering = world.Irecv(command, source=server, tag=STEER)
    field = np.full(16, float(compute.rank))
    for _ in range(STEPS):
        if steering.Test():
            break
        field += compute.allreduce(field.mean())
        world.Bsend(field, dest=server, tag=FIELD)
    status = MPI.Status()
    steering.Cancel()
    steering.Wait(status)
    assert status.Is_cancelled()
    MPI.Detach_buffer()
    compute.Free()
group.Free()
world.Barrier()
last = np.frombuffer(gzip.decompress(Path(f"out{STEPS - 1}.gz").read_bytes()))
assert last.mean() == 40.5 and Path("run.tar").exists()
print(f"rank {world.rank} answer {last.mean():.4g}\n", end="")
