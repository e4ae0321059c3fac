# case: {"runtime": "jax", "ranks": 2, "devices": 1}
"""Modelled on a preemptible trainer: asynchronous Orbax saves, rotation, and resume from the latest."""

import os
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("fsdp",))
options = ocp.CheckpointManagerOptions(max_to_keep=1, save_interval_steps=2)
update = jax.jit(lambda state: {"w": state["w"] * 0.5 + 1, "count": state["count"] + 1})


def train(until):
    state = {
        "w": jax.device_put(np.arange(8, dtype=np.float32), NamedSharding(mesh, P("fsdp"))),
        "count": jax.device_put(np.int32(0), NamedSharding(mesh, P())),
    }
    with ocp.CheckpointManager(Path("checkpoints").resolve(), options=options) as manager:
        start = 0
        if manager.latest_step() is not None:
            wanted = ocp.args.Composite(state=ocp.args.StandardRestore(state), data=ocp.args.JsonRestore())
            restored = manager.restore(manager.latest_step(), args=wanted)
            state, start = restored.state, restored.data["next"]
        for step in range(start, until):
            state = update(state)
            items = ocp.args.Composite(state=ocp.args.StandardSave(state), data=ocp.args.JsonSave({"next": step + 1}))
            manager.save(step, args=items)
        manager.wait_until_finished()
    return state, start


train(3)
state, resumed_at = train(4)
w = multihost_utils.process_allgather(state["w"], tiled=True)
np.testing.assert_allclose(w, (np.arange(8) - 2) / 16 + 2)
assert resumed_at == 3 and int(state["count"]) == 4
print(f"rank {rank} answer {w.sum():.4g}\n", end="")
