import numpy as np
import pytest

import allranks
from tests.ranks import JAX_SETUP


def test_pull_gives_a_program_the_values_on_the_ranks():
    with allranks.Cluster(2) as cluster:
        cluster.run(JAX_SETUP)
        np.testing.assert_array_equal(cluster.pull("x"), [1, 1, 2, 2])
        assert cluster.pull("size") == 2
        assert cluster.pull("rank") == {0: 0, 1: 1}
        with pytest.raises(allranks.AllranksError, match="'nothing' is not defined"):
            cluster.pull("nothing")
        with pytest.raises(allranks.AllranksError, match="an expression as text"):
            cluster.pull("")
    with pytest.raises(allranks.AllranksError, match="has been stopped"):
        cluster.pull("x")
