"""Run tests inside a rank. Set-up, call and teardown are a cell each, which calls one of the functions at the end."""

from __future__ import annotations

import contextlib
import inspect
import os
import signal
import sys
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pluggy
import pytest
from _pytest.nodes import Node

from allranks.arrays.contents import IncomparableError, content_of
from allranks.cluster.supervisor.sigint import on_sigint
from allranks.frontends.pytest_plugin import exchange, rank_session
from allranks.frontends.pytest_plugin.exchange import Address, Outcome, Phase
from allranks.frontends.pytest_plugin.folders import SharedFolders
from allranks.rank.engine.rank import keep_variables_of
from allranks.rank.probes.execution import is_refusal

_MOST_PARAMETER_BYTES = 1 << 20


class RankTests:
    """The tests that a rank has collected. As a plugin of the rank's session, it hears how they end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._items: dict[Address, pytest.Item] = {}
        self._uncollected: dict[str, Outcome] = {}  # by file
        self._endings: list[tuple[BaseException, pytest.TestReport]] = []  # of the phase and its subtests
        self._warnings: list[tuple[str, type[Warning], str, int]] = []
        self._around_test = contextlib.ExitStack()
        self._undisturbed = contextlib.ExitStack()
        self._streams = sys.stdout, sys.stderr
        self._folders = None
        invocation = exchange.read(exchange.invocation_file(folder))
        self._session = rank_session.start(invocation, self)
        if invocation.basetemp:
            factory = self._session.config._tmp_path_factory  # type: ignore[attr-defined]
            self._folders = SharedFolders(factory, invocation.basetemp, folder)
        rank_session.collect(self._session, invocation)

    # What the session tells us

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[exchange.address_of(item)] = item

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if report.failed:
            text = f"The ranks could not collect {collector.nodeid}:\n{report.longrepr}"
            self._uncollected[str(collector.path)] = Outcome("failed", text, text)
        elif report.skipped:
            self._uncollected[str(collector.path)] = _outcome_of(report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo:
            self._endings.append((call.excinfo.value, report))
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            self._ignore_interrupts()

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            # The pytest process may not have imported a library's own category.
            own = warning_message.category
            category = next(base for base in own.__mro__ if base.__module__ in ("builtins", "pytest"))
            text = f"{warning_message.message}" if category is own else f"{own.__name__}: {warning_message.message}"
            self._warnings.append((text, category, warning_message.filename, warning_message.lineno))

    # Running

    def run(self, cell: int, phase: Phase, address: Address, following: Address | None) -> None:
        """Leaves an outcome. An error is also raised again, so that the diagnosis knows why this rank has ended."""
        file = exchange.outcome_file(self._folder, cell, os.getpid())
        item = self._items.get(address)
        if item is None:
            exchange.write(file, self._why_missing(address) if phase == "setup" else Outcome("passed"))
            return
        if self._folders:
            self._folders.begin_cell(cell)
        parameters = _digests_of_parameters(item) if phase == "setup" else {}
        with self._undisturbed:
            sections, properties = len(item._report_sections), len(item.user_properties)
            # If the next test was not collected here, keep all that it might have shared.
            outcome, error = self._run_phase(
                item, phase, self._items.get(following, item.parent) if following else None
            )
            outcome.log = "\n".join(text for _, key, text in item._report_sections[sections:] if key == "log")
            outcome.properties = [(name, _plain(value)) for name, value in item.user_properties[properties:]]
            outcome.parameters = parameters
            outcome.warnings, self._warnings = self._warnings, []
            tmp_path = (getattr(item, "funcargs", None) or {}).get("tmp_path")
            outcome.tmp_path = tmp_path if isinstance(tmp_path, Path) else None
            exchange.write(file, outcome)
        if error:
            raise error

    def _why_missing(self, address: Address) -> Outcome:
        for path in (address[0], *map(str, Path(address[0]).parents)):
            if path in self._uncollected:
                return self._uncollected[path]
        text = (
            f"The ranks collected no test named {'::'.join(address[1:])}. Names and parameter ids must be the same in "
            "every process, so they cannot depend on the devices, the rank or random numbers."
        )
        return Outcome("failed", text, text)

    def _run_phase(
        self, item: pytest.Item, phase: Phase, following: Node | None
    ) -> tuple[Outcome, BaseException | None]:
        self._endings = []
        if phase == "setup":
            self._around_test.enter_context(_protocol(item))
        else:
            sys.stdout, sys.stderr = self._streams  # a fixture may have replaced them, and each cell resets them
        try:
            call = pytest.CallInfo.from_call(lambda: self._call_hook(item, phase, following), phase)
            self._ignore_interrupts()
            stop = call.excinfo.value if call.excinfo and _is_stop(call.excinfo.value) else None
            if stop:  # fixtures rely on a report, but nobody will read this one
                call = pytest.CallInfo.from_call(lambda: pytest.fail("stopped", pytrace=False), phase)
            report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        finally:
            self._streams = sys.stdout, sys.stderr
            if phase == "teardown":
                self._around_test.close()
        # unittest and subtests catch everything, even a refusal.
        if stop := stop or next((error for error, _ in self._endings if _is_stop(error)), None):
            return Outcome("stopped"), stop
        return self._conclude(report)

    def _ignore_interrupts(self) -> None:
        """After a finding all ranks are interrupted. That is meant for the user's code, not for pytest's records."""
        self._undisturbed.enter_context(on_sigint(signal.SIG_IGN))

    def _call_hook(self, item: pytest.Item, phase: Phase, following: Node | None) -> None:
        __tracebackhide__ = True
        if phase == "setup":
            self._session._setupstate.teardown_exact(item)  # what was kept for a test that never came
            item.ihook.pytest_runtest_setup(item=item)
        elif phase == "call":
            if code := getattr(inspect.unwrap(getattr(item, "obj", None)), "__code__", None):  # type: ignore[arg-type]
                keep_variables_of(code)
            item.ihook.pytest_runtest_call(item=item)
        else:
            item.ihook.pytest_runtest_teardown(item=item, nextitem=following)

    def _conclude(self, report: pytest.TestReport) -> tuple[Outcome, BaseException | None]:
        failures = [(error, each) for error, each in self._endings if each.failed]
        if failures:
            error, first = failures[0]
            if isinstance(error, pytest.exit.Exception):
                return Outcome("exit", error.msg, returncode=error.returncode), error
            outcome = _outcome_of(first)
            for _, further in failures[1:]:
                if hasattr(outcome.explanation, "addsection"):
                    outcome.explanation.addsection("a further failure", str(further.longrepr))
            return outcome, error
        outcome = _outcome_of(report)
        if report.failed and str(report.longrepr).startswith("[XPASS(strict)]"):
            outcome.kind = "xpassed"
        return outcome, self._endings[-1][0] if outcome.kind == "xfailed" and self._endings else None

    def finish(self) -> None:
        self._session._setupstate.teardown_exact(None)


@contextlib.contextmanager
def _protocol(item: pytest.Item) -> Iterator[None]:
    """Hold open, over three cells, what plugins wrap around a test, such as warning filters and explained asserts."""
    arguments = {"item": item, "nextitem": None}
    hooks = reversed(item.ihook.pytest_runtest_protocol.get_hookimpls())
    wrappers: list[Any] = [
        hook.function(*(arguments[name] for name in hook.argnames))
        for hook in hooks
        if hook.wrapper or hook.hookwrapper
    ]
    if isinstance(item, pytest.Function) and not item._request:  # the test runs a second time
        item._initrequest()
    for wrapper in wrappers:
        next(wrapper)
    yield
    for wrapper in reversed(wrappers):
        with contextlib.suppress(StopIteration):
            wrapper.send(pluggy.Result(True, None))
    if isinstance(item, pytest.Function):
        item._request, item.funcargs = False, None  # type: ignore[assignment]  # as pytest frees the fixtures' values


def _digests_of_parameters(item: pytest.Item) -> dict[str, str]:
    digests = {}
    for name, value in item.callspec.params.items() if hasattr(item, "callspec") else ():
        with contextlib.suppress(IncomparableError), warnings.catch_warnings(action="ignore"):
            digests[name] = content_of(value, most_bytes=_MOST_PARAMETER_BYTES).digest
    return digests


def _is_stop(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt) or is_refusal(error)


def _outcome_of(report: pytest.TestReport | pytest.CollectReport) -> Outcome:
    explanation = report.longrepr
    if hasattr(report, "wasxfail"):
        return Outcome("xpassed" if report.passed else "xfailed", report.wasxfail, None)
    if report.passed:
        return Outcome("passed")
    if isinstance(explanation, tuple):
        return Outcome("skipped", explanation[2].removeprefix("Skipped: "), explanation)
    if crash := getattr(explanation, "reprcrash", None):
        return Outcome("failed", crash.message, explanation)
    return Outcome("failed", str(explanation), str(explanation))


def _plain(value: object) -> object:
    return value if type(value) in (bool, int, float, type(None)) else str(value)


_tests: RankTests


def start(folder: str) -> None:
    global _tests
    _tests = RankTests(Path(folder))


def run(cell: int, phase: Phase, address: Address, following: Address | None) -> None:
    _tests.run(cell, phase, address, following)


def finish() -> None:
    _tests.finish()
