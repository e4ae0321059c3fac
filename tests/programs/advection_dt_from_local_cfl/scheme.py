import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P


class Upwind:
    def __init__(self, local_speed, dx):
        self.mesh = Mesh(np.array(jax.devices()), ("x",))
        self.dx = dx
        self.dt = 0.8 * dx / float(local_speed.max())
        self.speed = self.distribute(local_speed)
        self.advance = jax.jit(jax.shard_map(self._block, mesh=self.mesh, in_specs=P("x"), out_specs=P("x")))

    def distribute(self, local):
        return multihost_utils.host_local_array_to_global_array(local, self.mesh, P("x"))

    def _block(self, q, speed):
        flux, n = q * speed, self.mesh.size
        inflow = jax.lax.ppermute(flux[-1:], "x", [(i, (i + 1) % n) for i in range(n)])  # HERE
        return q - self.dt / self.dx * jnp.diff(flux, prepend=inflow)  # HERE
