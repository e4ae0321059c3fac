"""What pytest loads. Every suite beside allranks pays for this file, so it imports the rest only for a marked test."""

from __future__ import annotations

from collections.abc import Generator

import pytest

_HELP = (
    "allranks(n=2, runtime='jax', devices=1, timeout=60, expect=None): "
    "run the test and its fixtures on n ranks, and fail it if they diverge."
)
_RUNNER = "allranks-runner"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _HELP)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, object, object]:
    if item.get_closest_marker("allranks") and not item.config.getoption("setupplan", False):
        plugins = item.config.pluginmanager
        runner = plugins.get_plugin(_RUNNER)
        if runner is None:
            from allranks.plugin.runner import Runner

            runner = Runner()
            plugins.register(runner, _RUNNER)
        runner.take_over(item, nextitem)
    return (yield)
