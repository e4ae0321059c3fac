"""The conftest of the suites in this folder, which the tests beside it copy and run."""

import os
from pathlib import Path

import pytest

# What projects do to test on several devices in one process. On the ranks the mark decides.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"


def pytest_addoption(parser):
    parser.addoption("--size", type=int, default=1)


@pytest.fixture(scope="session")
def note(pytestconfig):
    """Appends a line to notes.txt, with the process that wrote it."""

    def write(text):
        with open(Path(pytestconfig.rootpath, "notes.txt"), "a") as file:
            print(text, os.getpid(), file=file)

    write("session-up")
    yield write
    write("session-down")


@pytest.fixture
def rank():
    import jax

    return jax.process_index()


@pytest.fixture(scope="module")
def total(note):
    """Sums a number over all devices."""
    import jax
    import numpy as np

    mesh = jax.sharding.Mesh(jax.devices(), "x")
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    add = jax.jit(lambda x: x.sum())

    def total(value):
        local = np.full(jax.local_device_count(), value, np.float32)
        return float(add(jax.make_array_from_process_local_data(sharding, local)))

    note("module-up")
    yield total
    note("module-down")
