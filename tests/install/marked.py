"""Run by tests/install/run under a fresh pytest, which must find the plugin by itself. The first test must fail."""

import jax
import pytest
from jax.experimental import multihost_utils


@pytest.mark.allranks
def test_alone():
    if jax.process_index() == 1:
        multihost_utils.sync_global_devices("alone")


@pytest.mark.allranks(expect="absent")
def test_expected():
    test_alone()


@pytest.mark.allranks(n=2)
def test_gather():
    assert multihost_utils.process_allgather(jax.process_index()).tolist() == [0, 1]
