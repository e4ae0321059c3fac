"""A leak on a device, and the allocation that fails at its end: `make test-gpu`."""

import re

import pytest

from allranks.report import evidence_of
from tests.gpu.conftest import PLATFORM
from tests.ranks import JAX_SETUP

pytestmark = pytest.mark.gpu

LOOP = """
kept = []
for step in range(80):
    scratch = jnp.ones(10_000_000)
    logits = jnp.full(2_000_000, step, jnp.float32)
    if rank == 1:
        kept.append(logits)
    float(x.sum())
    time.sleep(0.05)
"""


def test_a_leak_gets_its_rank_rate_and_line_and_a_failed_allocation_the_last_figures(on_gpus):
    ranks = on_gpus(2)
    ranks.healthy(JAX_SETUP + "float(x.sum())")
    report = ranks.healthy(LOOP)
    [leak] = evidence_of(report)[1].evidence.leaks
    assert (leak.rank, leak.on_device) == (1, PLATFORM != "cpu"), str(report)
    assert leak.growth.size / leak.growth.calls == pytest.approx(8e6, rel=0.25), str(report)
    if PLATFORM == "cpu":
        return
    assert (leak.site.code.split()[0], leak.limit.of) == ("logits", "device"), str(report)
    failed = str(ranks.run("if rank == 1:\n    jnp.ones((400_000, 400_000)).block_until_ready()"))
    assert re.search(r"Last use of device memory: [67]\d\d\.\d MB on rank 1", failed), failed
