"""A sample of the generated programs. `make accuracy` runs them all."""

import pytest

from tests.accuracy import generated, parts
from tests.ranks import sample

pytestmark = pytest.mark.slow


def on_three_ranks(runtime):
    return pytest.param(runtime, marks=pytest.mark.cluster(3, runtime))


@pytest.mark.parametrize("size", sample([2, 3, 4], 3))
@pytest.mark.parametrize("runtime", [on_three_ranks("jax"), on_three_ranks("mpi")])
def test_generated_programs_get_the_planted_verdict(pool, runtime, size):
    seeds = [seed for seed in range(9) if generated.ranks_for(seed) == size]
    assert len(seeds) == 3
    for kind in ("healthy", "faulty", "healthy-no-guard"):
        assert list(parts.random_part(pool, f"{runtime}-{kind}", seeds)) == []
    if size == 3:
        assert list(parts.silent_part(pool, f"{runtime}-silent", range(1, 18, 3))) == []
    assert list(parts.random_part(pool, f"{runtime}-faulty-no-guard", seeds[:1])) == []


@pytest.mark.cluster(3, "mpi")
def test_each_kind_of_fault_in_mpi4jax_collectives_is_found_and_its_twin_is_not(pool):
    assert list(parts.matrix_part(pool, list(generated.matrix())[::13])) == []
