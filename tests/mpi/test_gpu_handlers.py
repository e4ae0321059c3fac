"""mpi4jax has handlers and lowering rules of its own for each kind of GPU. Here the CPU takes the place of one."""

import pytest

from tests.mpi.test_calls import JAX, calls

pytestmark = pytest.mark.slow

# Only what is registered for the GPU reaches JAX, and it is registered for the CPU.
STAND_IN = """
import sys, types, jax
from jax.interpreters import mlir
from mpi4py import MPI
comm, folder = MPI.COMM_WORLD, "mpi4jax._src.xla_bridge.mpi_xla_bridge_"
bridge = sys.modules[folder + {platform!r}] = types.ModuleType("bridge")
bridge.set_copy_to_host = lambda on: None
bridge.__getattr__ = lambda name: getattr(sys.modules.get(folder + "cpu"), name)

def for_cpu(register, gpu):
    return lambda *args, platform=None, **kwargs: register(*args, platform="cpu", **kwargs) if platform == gpu else None

plain = jax.ffi.register_ffi_target, mlir.register_lowering
jax.ffi.register_ffi_target, mlir.register_lowering = for_cpu(plain[0], {xla!r}), for_cpu(plain[1], {platform!r})
import mpi4jax
jax.ffi.register_ffi_target, mlir.register_lowering = plain
"""


@pytest.mark.parametrize(
    ("platform", "xla"), [("cuda", "CUDA"), pytest.param("xpu", "SYCL", marks=pytest.mark.exhaustive)]
)
def test_calls_on_a_gpu_have_their_line_and_a_refusal_leaves_the_ranks_alive(pool, platform, xla):
    env = {f"MPI4JAX_USE_{xla}_MPI": "0"}
    ranks = pool.get(2, "mpi", env=env, setup=STAND_IN.format(platform=platform, xla=xla))
    seen = calls(ranks.healthy(JAX + "jax.jit(total)(jnp.ones(2))"))
    assert [(call.describe(), call.frame.line) for call in seen] == [("Allreduce f32[2] SUM", 2)]
    report = ranks.run("jax.jit(total)(jnp.ones(3 + comm.rank)).block_until_ready()")
    assert (report.cause, report.site.line) == ("mismatch", 2), str(report)
    ranks.healthy("assert total(1.0) == 2")
