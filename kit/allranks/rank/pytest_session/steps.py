"""Take the steps that the pytest process sends: collect the tests, run a phase of one, and finish."""

from __future__ import annotations

import contextlib
import inspect
import os
import signal
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import pluggy
import pytest
from _pytest.nodes import Node
from msgspec.structs import replace

from allranks.arrays.contents import IncomparableError, content_of
from allranks.protocol.testing import (
    CollectTests,
    FinishTests,
    ItemAddress,
    Phase,
    PhaseOutcome,
    PytestStep,
    RecordedWarning,
    RunPhase,
)
from allranks.rank.probes.execution import is_refusal
from allranks.rank.pytest_session import outcomes, session
from allranks.rank.pytest_session.folders import SharedFolders

_MOST_PARAMETER_BYTES = 1 << 20


class RankTests:
    """The tests that a rank has collected. As a plugin of the rank's session, it hears how they end.

    Args:
        send: takes an outcome to the pytest process.
        keep_variables_of: lets a verdict quote a function's variables, even after it has returned.
    """

    _session: pytest.Session

    def __init__(self, send: Callable[[PhaseOutcome], None], keep_variables_of: Callable[[CodeType], None]) -> None:
        self._send = send
        self._keep_variables_of = keep_variables_of
        self._pid = os.getpid()
        self._items: dict[ItemAddress, pytest.Item] = {}
        self._uncollected: dict[str, PhaseOutcome] = {}  # by file
        self._raised: list[tuple[BaseException, pytest.TestReport]] = []  # in the phase and its subtests
        self._warnings: list[RecordedWarning] = []
        self._around_test = contextlib.ExitStack()
        self._undisturbed = contextlib.ExitStack()
        self._streams = sys.stdout, sys.stderr
        self._folders: SharedFolders | None = None

    def take(self, step: PytestStep, cell: int) -> None:
        """Take one step, as the code of the cell with this number."""
        match step:
            case CollectTests():
                self._collect(step)
            case RunPhase():
                self._run(step, cell)
            case FinishTests():
                self._session._setupstate.teardown_exact(None)

    def _collect(self, step: CollectTests) -> None:
        self._session = session.start(step, self)
        if step.basetemp:
            factory = self._session.config._tmp_path_factory  # type: ignore[attr-defined]
            self._folders = SharedFolders(factory, Path(step.basetemp), Path(step.scratch))
        session.collect(self._session, step)

    # What the session tells us

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[outcomes.address_of(item)] = item

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if report.failed:
            text = f"The ranks could not collect {collector.nodeid}:\n{report.longrepr}"
            self._uncollected[str(collector.path)] = outcomes.failure(text)
        elif report.skipped:
            self._uncollected[str(collector.path)] = outcomes.outcome_of(report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo:
            self._raised.append((call.excinfo.value, report))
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
            self._warnings.append(outcomes.recorded(warning_message))

    # Running a phase

    def _run(self, step: RunPhase, cell: int) -> None:
        """Run a phase, and send its outcome. An error is raised again, so that the diagnosis knows of it."""
        item = self._items.get(step.address)
        if item is None:
            with self._undisturbed:
                self._ignore_interrupts()
                self._tell(self._outcome_of_missing(step), cell)
            return
        if self._folders:
            self._folders.begin_cell(cell)
        parameters = {}
        if step.phase == "setup":
            parameters = _digests_of_parameters(item)
        following = None
        if step.following:  # if that test was not collected here, keep all that it might have shared
            following = self._items.get(step.following, item.parent)

        with self._undisturbed:
            sections, properties = len(item._report_sections), len(item.user_properties)
            outcome, error = self._run_phase(item, step.phase, following)
            outcome = replace(
                outcome,
                log=_log(item._report_sections[sections:]),
                properties=[(str(name), _plain(value)) for name, value in item.user_properties[properties:]],
                warnings=self._warnings,
                tmp_path=_tmp_path(item),
                parameters=parameters,
            )
            self._warnings = []
            self._tell(outcome, cell)
        if error:
            raise error

    def _tell(self, outcome: PhaseOutcome, cell: int) -> None:
        if os.getpid() == self._pid:  # a child that the test has forked is no rank
            self._send(replace(outcome, cell=cell))

    def _outcome_of_missing(self, step: RunPhase) -> PhaseOutcome:
        """Say why this rank has not collected a test. Only its set-up fails."""
        if step.phase != "setup":
            return PhaseOutcome("passed")
        file, *names = step.address
        for path in (file, *Path(file).parents):
            if outcome := self._uncollected.get(str(path)):
                return outcome
        return outcomes.failure(
            f"The ranks collected no test named {'::'.join(names)}. Names and parameter ids must be the same in "
            "every process, so they cannot depend on the devices, the rank or random numbers."
        )

    def _run_phase(
        self, item: pytest.Item, phase: Phase, following: Node | None
    ) -> tuple[PhaseOutcome, BaseException | None]:
        """Run a phase as pytest's runner would. Returns its outcome, and the error with which the cell is to end."""
        self._raised = []
        if phase == "setup":
            self._around_test.enter_context(_protocol(item))
        else:
            sys.stdout, sys.stderr = self._streams  # a fixture may have replaced them, and each cell resets them
        stop = None
        try:
            call = pytest.CallInfo.from_call(lambda: self._call_hook(item, phase, following), phase)
            self._ignore_interrupts()
            if call.excinfo and _is_stop(call.excinfo.value):
                stop = call.excinfo.value
                # Fixtures rely on a report, but nobody will read this one.
                call = pytest.CallInfo.from_call(lambda: pytest.fail("stopped", pytrace=False), phase)
            report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        finally:
            self._streams = sys.stdout, sys.stderr
            if phase == "teardown":
                self._around_test.close()
        if stop:
            return PhaseOutcome("stopped"), stop
        for error, _ in self._raised:
            if _is_stop(error):  # unittest and subtests catch everything, even a refusal
                return PhaseOutcome("stopped"), error
        return self._conclude(report)

    def _ignore_interrupts(self) -> None:
        """Ignore SIGINT until the outcome is sent. After a finding all ranks get one, to stop the user's code."""
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._undisturbed.callback(signal.signal, signal.SIGINT, previous)

    def _call_hook(self, item: pytest.Item, phase: Phase, following: Node | None) -> None:
        __tracebackhide__ = True
        if phase == "setup":
            self._session._setupstate.teardown_exact(item)  # what was kept for a test that never came
            item.ihook.pytest_runtest_setup(item=item)
        elif phase == "call":
            function = inspect.unwrap(getattr(item, "obj", None))  # type: ignore[arg-type]
            if hasattr(function, "__code__"):
                self._keep_variables_of(function.__code__)
            item.ihook.pytest_runtest_call(item=item)
        else:
            item.ihook.pytest_runtest_teardown(item=item, nextitem=following)

    def _conclude(self, report: pytest.TestReport) -> tuple[PhaseOutcome, BaseException | None]:
        """Make one outcome of a phase's report and those of its subtests. The first failure counts."""
        failures = [(error, each) for error, each in self._raised if each.failed]
        if failures:
            error, first = failures[0]
            if isinstance(error, pytest.exit.Exception):
                return PhaseOutcome("exit", str(error.msg), returncode=error.returncode), error
            if add_section := getattr(first.longrepr, "addsection", None):
                for _, further in failures[1:]:
                    add_section("a further failure", str(further.longrepr))
            return outcomes.outcome_of(first), error
        outcome = outcomes.outcome_of(report)
        if report.failed and str(report.longrepr).startswith("[XPASS(strict)]"):
            return replace(outcome, kind="xpassed"), None
        if outcome.kind == "xfailed" and self._raised:
            error, _ = self._raised[-1]
            return outcome, error
        return outcome, None


@contextlib.contextmanager
def _protocol(item: pytest.Item) -> Iterator[None]:
    """Hold open, over three cells, what plugins wrap around a test, such as warning filters and explained asserts."""
    arguments = {"item": item, "nextitem": None}
    wrappers: list[Any] = []
    for hook in reversed(item.ihook.pytest_runtest_protocol.get_hookimpls()):
        if hook.wrapper or hook.hookwrapper:
            wrappers.append(hook.function(*(arguments[name] for name in hook.argnames)))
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
    """Hash each parameter of a test that can be compared between ranks."""
    if not hasattr(item, "callspec"):
        return {}
    digests = {}
    for name, value in item.callspec.params.items():
        with contextlib.suppress(IncomparableError), warnings.catch_warnings(action="ignore"):
            digests[name] = content_of(value, most_bytes=_MOST_PARAMETER_BYTES).digest
    return digests


def _log(sections: list[tuple[str, str, str]]) -> str:
    return "\n".join(text for _, key, text in sections if key == "log")


def _tmp_path(item: pytest.Item) -> str:
    """Return the test's `tmp_path`, or nothing if it has none."""
    fixtures = getattr(item, "funcargs", None) or {}
    if isinstance(fixtures.get("tmp_path"), Path):
        return str(fixtures["tmp_path"])
    return ""


def _is_stop(error: BaseException) -> bool:
    """Whether allranks raised this to end the cell."""
    return isinstance(error, KeyboardInterrupt) or is_refusal(error)


def _plain(value: object) -> object:
    """Return a property's value in a form that JSON can carry."""
    if type(value) in (bool, int, float, type(None)):
        return value
    return str(value)
