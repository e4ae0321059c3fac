"""Start a pytest session inside a rank, like that of the pytest process but without its reports.

pytest has no public way to run a session step by step, so this file and `rank` use a few of its private names.
"""

from __future__ import annotations

import io
import os
import sys
from typing import Any

import pytest
from _pytest.config import _prepareconfig

from allranks.frontends.pytest_plugin import hooks
from allranks.frontends.pytest_plugin.exchange import Invocation
from allranks.rank.probes import frames

# The pytest process chooses the tests, and owns the terminal, the cache and the files of reports.
_OPTIONS = {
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


def start(invocation: Invocation, listener: object) -> pytest.Session:
    """`listener` is a plugin. The session is never finished, since that is when plugins write their reports."""
    os.chdir(invocation.folder)
    sys.path[:] = invocation.search_path
    for name, value in invocation.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    for file in invocation.files:
        frames.claim(file)  # tests may be installed with their package
    config = _prepareconfig(invocation.arguments, [*invocation.plugins, listener])
    plugins = config.pluginmanager
    vars(config.option).update(_OPTIONS)
    if invocation.worker:
        vars(config)["workerinput"] = invocation.worker
    _remove(config, "faulthandler")  # the rank's agent reads its crashes
    session = pytest.Session.from_config(config)
    config._do_configure()
    _remove(config, "timeout", "pytest_timeout", plugins.get_name(hooks))  # only now, so that their marks are known
    if terminal := plugins.get_plugin("terminalreporter"):
        terminal._tw._file = _Nowhere()
    _hide_lost_interrupts()
    config.hook.pytest_sessionstart(session=session)
    return session


def collect(session: pytest.Session, invocation: Invocation) -> None:
    config = session.config
    config.args, config.option.pyargs = invocation.files, False
    config.hook.pytest_collection(session=session)
    if invocation.runtime == "jax":
        import jax

        jax.devices()  # the ranks must start their backends together, and a test may use JAX on one rank only


def _hide_lost_interrupts() -> None:
    """One of ours may strike in a callback of the garbage collector, and pytest would blame a test for it."""
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            report(unraisable)

    sys.unraisablehook = report_others


def _remove(config: pytest.Config, *names: str | None) -> None:
    for name in names:
        if name and config.pluginmanager.has_plugin(name):
            config.pluginmanager.unregister(name=name)


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)
