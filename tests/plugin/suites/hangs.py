"""Each test that goes wrong is followed by one that needs healthy ranks."""

import os
import time

import pytest

pytestmark = pytest.mark.allranks(devices=2, timeout=1)


@pytest.fixture
def tidy(note):
    yield
    note("tidied")


def test_one_sleeps(total, rank):
    total(1)
    if rank == 1:
        time.sleep(600)  # sleeps
    total(1)


def test_all_spin():
    while True:
        time.sleep(0.01)  # spins


def test_long_but_busy(total):
    for _ in range(10):
        time.sleep(0.25)
        total(1)


def after_a_long_trace(wait):
    import jax

    def slow(x):
        end = time.monotonic() + 3
        while time.monotonic() < end:
            wait()
        return x

    return int(jax.jit(slow)(1))


@pytest.mark.parametrize("who", [(1,), (0, 1)], ids=["one", "all"])
def test_long_compilation(total, rank, who):
    assert total(after_a_long_trace(lambda: None) if rank in who else 1) == 4


def test_idle_compilation(total, rank):
    total(after_a_long_trace(lambda: time.sleep(600)) if rank else 1)


def test_one_dies(total, rank, tidy):
    if rank == 1:
        os._exit(3)
    total(1)


@pytest.mark.allranks(timeout=60)
def test_after(total):
    assert total(1) == 4
