"""NCCL's own RAS service, which the tests in tests/nccl can only imitate: `make test-gpu`."""

import pytest

from tests.gpu.conftest import PLATFORM
from tests.ranks import JAX_SETUP, free_address

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(PLATFORM == "cpu", reason="there is no NCCL on CPUs")]

# The array is too large for XLA's own all-reduce, which NCCL would not count.
HELD_IN_A_CALLBACK = f"""{JAX_SETUP}
passes = []
def hold(x):
    passes.append(1)
    if rank == 1 and len(passes) > 3:
        threading.Event().wait()
    return x

@jax.jit
@jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P(), check_vma=False)
def step(x):
    return jax.lax.psum(jax.pure_callback(hold, jax.ShapeDtypeStruct(x.shape, x.dtype), x), "data")

large = spread(np.ones(1 << 22))
for _ in range(4):
    step(large).block_until_ready()
"""


def test_the_rank_that_never_launches_a_collective_is_named_by_nccls_counts(on_gpus):
    ranks = on_gpus(2, NCCL_RAS_ADDR=free_address())
    report = ranks.run(HELD_IN_A_CALLBACK, timeout=30)
    assert (report.cause, report.culprits) == ("runtime", [1]), str(report)
    assert "never launched NCCL's" in report.summary
