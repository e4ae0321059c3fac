"""What pytest loads. Every suite beside allranks pays for this file, so it imports the rest only for a marked test."""

from __future__ import annotations

import contextlib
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
        _runner(item).take_over(item, nextitem)
    yield


def _goes_to_the_ranks(item: pytest.Item) -> bool:
    if not item.get_closest_marker("allranks") or item.config.getoption("setupplan", False):
        return False
    from allranks.protocol.testing import INSIDE_A_RANK

    return not item.config.getoption(INSIDE_A_RANK, False)


def _runner(item: pytest.Item) -> Any:
    """Return the run's `Runner`, which is made and registered for the first marked test."""
    config = item.config
    if runner := config.pluginmanager.get_plugin(_RUNNER):
        return runner
    if not hasattr(pytest, "Directory"):
        pytest.exit(f"The allranks mark needs pytest 8 or later, not {pytest.__version__}. Upgrade pytest.", 4)
    with warnings.catch_warnings(action="ignore"):  # the suite's filters are not meant for our libraries
        _start_hub_for(item)
        from allranks.frontends.pytest_plugin.runner import Runner

    runner = Runner()
    config.pluginmanager.register(runner, _RUNNER)
    return runner


def _start_hub_for(item: pytest.Item) -> None:
    """Let it get ready while this process imports the runner. The test's set-up reports whatever is wrong."""
    from allranks.cluster.start.hub_handle import hub_started_ahead
    from allranks.errors import AllranksError
    from allranks.frontends.pytest_plugin.mark import options_of

    if options := options_of(item):
        cleanup = contextlib.ExitStack()
        item.config.add_cleanup(cleanup.close)
        with contextlib.suppress(AllranksError):
            cleanup.enter_context(hub_started_ahead(options))
