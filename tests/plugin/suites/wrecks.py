"""Tests after which the ranks must be replaced."""

import os
import signal

import pytest

pytestmark = pytest.mark.allranks(timeout=2)


def test_one_freezes(total, rank):
    total(1)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    total(1)


@pytest.fixture
def uneven(total, rank):
    assert rank == 0
    yield total(1)
    total(1)


def test_fixture_fails_on_one(uneven, note):
    note("body")


@pytest.mark.timeout(1, func_only=True)
@pytest.mark.allranks(timeout=None)
def test_pytest_timeout(total):
    while True:
        total(1)


def test_interrupted(total, rank, note):
    assert total(1) == 2
    note("waiting")
    while True:
        total(1)


def test_never():
    pass
