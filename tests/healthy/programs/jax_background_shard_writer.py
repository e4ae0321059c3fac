# case: {"runtime": "jax", "ranks": 2, "devices": 2}
"""Modelled on a home-made checkpointer: a writer thread, marker files, and a commit by rank 0."""

import atexit
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank, world = jax.process_index(), jax.process_count()
sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x"))
writer = ThreadPoolExecutor(1)
atexit.register(writer.shutdown)


def write(step, array):
    folder = Path(f"step_{step}")
    folder.mkdir(exist_ok=True)
    for shard in array.addressable_shards:
        np.save(folder / f"from_{shard.index[0].start:03d}.npy", np.asarray(shard.data))
    (folder / f"done.{rank}").touch()
    if rank == 0:
        while len(list(folder.glob("done.*"))) < world:
            time.sleep(0.02)
        Path("latest.tmp").write_text(json.dumps({"folder": folder.name, "time": time.time()}))
        os.replace("latest.tmp", "latest.json")


update = jax.jit(lambda w: w + w.mean() / 10, out_shardings=sharding)
w = jax.device_put(np.arange(16, dtype=np.float32), sharding)
pending = None
for step in range(1, 10):
    w = update(w)
    if step % 3 == 0:
        if pending:
            pending.result()
        pending = writer.submit(write, step, w)
pending.result()
multihost_utils.sync_global_devices("committed")
latest = Path(json.loads(Path("latest.json").read_text())["folder"])
restored = np.concatenate([np.load(path) for path in sorted(latest.glob("*.npy"))])
np.testing.assert_array_equal(restored, multihost_utils.process_allgather(w, tiled=True))
print(f"rank {rank} answer {latest} {restored.mean():.4g}\n", end="")
