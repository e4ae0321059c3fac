"""What pytest loads. Every suite beside allranks pays for this file, so it imports the rest only for a marked test."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import pytest

_HELP = (
    "allranks(n=2, runtime='jax', devices=1, timeout=60, expect=None): "
    "run the test and its fixtures on n ranks, and fail it if they diverge."
)
_RUNNER = "allranks-runner"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _HELP)


@pytest.hookimpl(hookwrapper=True)  # the older kind of wrapper, so that any pytest can load this file
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> Iterator[None]:
    if _goes_to_the_ranks(item):
        _runner(item.config).take_over(item, nextitem)
    yield


def _goes_to_the_ranks(item: pytest.Item) -> bool:
    if not item.get_closest_marker("allranks") or item.config.getoption("setupplan", False):
        return False
    from allranks.protocol.testing import INSIDE_A_RANK

    return not item.config.getoption(INSIDE_A_RANK, False)


def _runner(config: pytest.Config) -> Any:
    """Return the run's `Runner`, which is made and registered for the first marked test."""
    if runner := config.pluginmanager.get_plugin(_RUNNER):
        return runner
    if not hasattr(pytest, "Directory"):
        pytest.exit(f"The allranks mark needs pytest 8 or later, not {pytest.__version__}. Upgrade pytest.", 4)
    with warnings.catch_warnings(action="ignore"):  # the suite's filters are not meant for our libraries
        from allranks.frontends.pytest_plugin.runner import Runner

    runner = Runner()
    config.pluginmanager.register(runner, _RUNNER)
    return runner
