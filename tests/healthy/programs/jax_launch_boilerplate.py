# case: {"runtime": "jax", "ranks": 2, "devices": 1}
"""Modelled on a lab's run script: a broadcast run name, subprocesses, a heartbeat, signals, exit hooks."""

import atexit
import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils


def heartbeat(path, stop):
    while not stop.wait(0.05):
        path.touch()


def main():
    faulthandler.enable()
    preempted, stop = threading.Event(), threading.Event()
    jax.distributed.initialize(
        os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    )
    signal.signal(signal.SIGTERM, lambda *_: preempted.set())
    rank = jax.process_index()
    name = multihost_utils.broadcast_one_to_all(np.frombuffer(uuid.uuid4().bytes, np.uint8))
    run = Path("runs") / bytes(name.astype(np.uint8)).hex()
    if rank == 0:
        run.mkdir(parents=True)
        prepare = "import json; print(json.dumps([i * i for i in range(12)]))"
        (run / "data.json").write_bytes(subprocess.check_output([sys.executable, "-c", prepare]))
    multihost_utils.sync_global_devices(f"prepared {run.name}")
    threading.Thread(target=heartbeat, args=(run / f"alive.{rank}", stop), daemon=True).start()
    metrics = []
    atexit.register(multihost_utils.sync_global_devices, "exit")
    atexit.register(lambda: (run / f"metrics.{rank}.json").write_text(json.dumps(metrics)))
    try:
        for value in json.loads((run / "data.json").read_text())[rank :: jax.process_count()]:
            values, flags = multihost_utils.process_allgather((np.int32(value), np.bool_(preempted.is_set())))
            if flags.any():
                return 1
            metrics.append(int(values.sum()))
    finally:
        stop.set()
    assert sum(metrics) == 506
    print(f"rank {rank} answer {sum(metrics)}\n", end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
