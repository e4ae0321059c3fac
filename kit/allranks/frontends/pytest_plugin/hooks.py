"""What pytest loads. Every suite beside allranks pays for this file, so it imports the rest only for a marked test."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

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
    if item.get_closest_marker("allranks") and not item.config.getoption("setupplan", False):
        if not hasattr(pytest, "Directory"):
            pytest.exit(f"The allranks mark needs pytest 8 or later, not {pytest.__version__}. Upgrade pytest.", 4)
        plugins = item.config.pluginmanager
        runner = plugins.get_plugin(_RUNNER)
        if runner is None:
            with warnings.catch_warnings(action="ignore"):  # the suite's filters are not meant for our libraries
                from allranks.frontends.pytest_plugin.runner import Runner

            runner = Runner()
            plugins.register(runner, _RUNNER)
        runner.take_over(item, nextitem)
    yield
