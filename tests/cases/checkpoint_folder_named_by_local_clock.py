# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": ["orbax-checkpoint"], "plain": "hang", "cause": "blocked", "culprits": [2], "timeout": 5, "spoils": true, "advice": "build it on rank 0 and broadcast it", "fixes": [["{now}", "{int(multihost_utils.broadcast_one_to_all(now))}"]]}
"""Rank 2 reads its clock a second later, and waits for a folder that rank 0 has created under another name."""
import os

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
state = {"w": jax.make_array_from_process_local_data(rows, np.ones(4, np.float32))}
now = 1_800_000_000 + (jax.process_index() == 2)
checkpointer = ocp.StandardCheckpointer()
checkpointer.save(os.path.abspath(f"run_{now}/final"), state)
checkpointer.wait_until_finished()  # HERE
result, expected = os.path.isdir("run_1800000000/final"), True
