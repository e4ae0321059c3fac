"""A sample of the generated programs. `make accuracy` runs them all."""

import pytest

from tests import accuracy, generated


@pytest.mark.parametrize(
    "part", [pytest.param(p, marks=[pytest.mark.slow] * p.endswith("faulty-no-guard")) for p in accuracy.RANDOM_PARTS]
)
def test_random_programs_get_the_planted_verdict(pool, part):
    seeds = range(3 if part.endswith("faulty-no-guard") else 9)
    assert {generated.ranks_for(seed) for seed in seeds} == {2, 3, 4}
    assert list(accuracy.random_part(pool, part, seeds)) == []


@pytest.mark.parametrize("part", accuracy.SILENT_PARTS)
def test_silent_faults_are_found_and_their_twins_are_not(pool, part):
    assert list(accuracy.silent_part(pool, part, range(1, 18, 3))) == []


def test_each_kind_of_fault_in_mpi4jax_collectives_is_found_and_its_twin_is_not(pool):
    assert list(accuracy.matrix_part(pool, list(generated.matrix())[::7])) == []
