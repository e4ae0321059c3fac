"""Start a pytest session inside a rank, like that of the pytest process but without its reports.

pytest has no public way to run a session step by step, so this file and `steps` use a few of its private names.
"""

from __future__ import annotations

import io
import os
import sys
from typing import Any

import pytest
from _pytest.config import _prepareconfig

from allranks.protocol.testing import INSIDE_A_RANK, CollectTests
from allranks.rank.probes import frames

# The pytest process chooses the tests, and owns the terminal, the cache and the files of reports.
_OPTIONS = {
    INSIDE_A_RANK: True,
    "cacheclear": False,
    "dist": "no",
    "lf": False,
    "log_file": os.devnull,
    "maxfail": 0,
    "numprocesses": None,
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "trace": False,
    "usepdb": False,
    "xmlpath": None,
}


def start(step: CollectTests, listener: object) -> pytest.Session:
    """Start a session with `listener` as a plugin. It is never finished, since plugins then write their reports."""
    os.chdir(step.folder)
    sys.path[:] = step.search_path
    for file in step.files:
        frames.claim(file)  # tests may be installed with their package
    config = _prepareconfig(step.arguments, [*step.plugins, listener])
    plugins = config.pluginmanager
    vars(config.option).update(_OPTIONS)
    if step.worker:
        vars(config)["workerinput"] = step.worker
    _remove(config, "faulthandler")  # the rank's agent reads its crashes
    session = pytest.Session.from_config(config)
    config._do_configure()
    _remove(config, "timeout", "pytest_timeout")  # only now, so that its mark is known
    if terminal := plugins.get_plugin("terminalreporter"):
        terminal._tw._file = _Nowhere()
    _hide_lost_interrupts()
    config.hook.pytest_sessionstart(session=session)
    return session


def collect(session: pytest.Session, step: CollectTests) -> None:
    """Collect the step's files, and then start JAX's backend."""
    config = session.config
    config.args, config.option.pyargs = step.files, False
    config.hook.pytest_collection(session=session)
    if step.runtime == "jax":
        import jax

        jax.devices()  # the ranks must start their backends together, and a test may use JAX on one rank only


def _hide_lost_interrupts() -> None:
    """Keep pytest from blaming a test for an interrupt of ours that strikes in a callback of the garbage collector."""
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            report(unraisable)

    sys.unraisablehook = report_others


def _remove(config: pytest.Config, *names: str) -> None:
    for name in names:
        if config.pluginmanager.has_plugin(name):
            config.pluginmanager.unregister(name=name)


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)
