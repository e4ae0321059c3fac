import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

OUTAGES = {1: (2, 5)}  # station: (batch, row)


class SensorLoader:
    def __init__(self, station):
        self.sharding = NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec("batch"))
        self.readings = np.random.default_rng(station).normal(size=(6, 8, 4)).astype(np.float32)
        if station in OUTAGES:
            self.readings[OUTAGES[station]] = np.nan

    def __iter__(self):
        for rows in self.readings:
            if not np.isfinite(rows).all():
                continue
            yield jax.make_array_from_process_local_data(self.sharding, rows)
