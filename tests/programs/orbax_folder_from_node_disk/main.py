# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": ["orbax.checkpoint"], "plain": "error", "cause": "mismatch", "culprits": [1], "says": ["attempt_0", "attempt_2"], "fix": ["workdir.py", "attempt = len(list(self.scratch.glob(\"*.log\")))", "attempt = int(multihost_utils.broadcast_one_to_all(len(list(self.scratch.glob(\"*.log\")))))"]}
"""The checkpoint folder is numbered by counting old logs on the node's own disk. Rank 1 runs on a fresh
replacement node, picks another folder, and so enters the barrier before the save under another name."""

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workdir import WorkDir

EARLIER_ATTEMPTS = (2, 0, 2)


def main():
    work = WorkDir(node=jax.process_index())
    for old in range(EARLIER_ATTEMPTS[jax.process_index()]):
        (work.scratch / f"{old}.log").touch()

    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("fsdp",)), PartitionSpec("fsdp"))
    state = {"embedding": jax.jit(lambda: jax.random.normal(jax.random.key(0), (12, 4)), out_shardings=sharding)()}
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        folder = work.checkpoint_folder()  # HERE
        checkpointer.save(folder, state)


if __name__ == "__main__":
    main()
