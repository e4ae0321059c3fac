"""Send the phases of marked tests to the ranks, and keep healthy ranks at hand. Runs in the pytest process."""

from __future__ import annotations

import contextlib
import functools
import shutil
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from allranks.cluster.start.options import Options
from allranks.errors import AllranksError, without_magics
from allranks.frontends.pytest_plugin import endings, mark, wording
from allranks.frontends.pytest_plugin.endings import PhaseEnding
from allranks.frontends.pytest_plugin.remote import RanksWithTests, StepResult
from allranks.protocol.checks import Checks
from allranks.protocol.testing import Phase, RecordedWarning
from allranks.rank.pytest_session.outcomes import category_of

_HASTY = Checks(timeout=10)  # for the last fixtures, after an interrupt or a failure that has been reported


class Runner:
    """pytest's own protocol still runs each test, so marks, capture and other plugins work. Only the work moves."""

    def __init__(self) -> None:
        self._ranks: RanksWithTests | None = None
        self._cannot_start: list[tuple[Options, str]] = []  # so that many tests do not each wait for the same error
        self._ending: PhaseEnding | None = None  # of the phase that has just run
        self._mark = mark.Mark()
        self._began = False  # the ranks have begun to set up a test, and not yet torn it down
        self._spoilt = False  # the ranks' fixtures may no longer be alike
        self._tmp_path = ""  # to remove, unless the test fails
        self._delay_notes: list[str] = []  # of all tests, since pytest shows nothing of one that passes
        self._interrupted = ""  # the verdict at Ctrl-C

    def take_over(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """Send a test's phases to the ranks. Its `setup` is what requests fixtures, so none runs in this process."""
        vars(item).update(
            setup=functools.partial(self._set_up, item),
            runtest=functools.partial(self._call, item),
            teardown=functools.partial(self._tear_down, item, nextitem),
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        ending, self._ending = self._ending, None
        if ending:
            ending.correct(report, call)
        if report.when == "call" and not report.passed:
            self._tmp_path = ""
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._stop_ranks(session)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._delay_notes:
            terminalreporter.section("slow ranks")
            terminalreporter.line("\n".join(self._delay_notes))
        if self._interrupted:
            terminalreporter.section("the ranks at the interrupt")
            terminalreporter.line(self._interrupted)

    # The phases

    def _set_up(self, item: pytest.Item) -> None:
        try:
            self._mark = mark.read(item)
            self._provide_ranks(item)
        except AllranksError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        self._began = True
        result = self._run(item, "setup")
        self._spoilt = _is_uneven(result)
        self._tmp_path = ""
        for outcome in result.outcomes.values():
            if outcome.tmp_path:  # which is the same on all ranks
                self._tmp_path = outcome.tmp_path
        self._end(result)

    def _call(self, item: pytest.Item) -> None:
        result = self._run(item, "call")
        for note in wording.delay_notes(result.report):
            self._delay_notes.append(f"{item.nodeid}: {note}")
        self._end(result, self._mark.expect)

    def _tear_down(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        began, self._began = self._began, False
        if not (began and self._ranks):
            return
        if self._spoilt or not self._ranks.are_healthy():
            # The test has been reported already, and whatever goes wrong now follows from that.
            with contextlib.suppress(AllranksError):
                self._ranks.run("teardown", item, None, self._mark.checks)
            self._kill_ranks()
            return
        result = self._run(item, "teardown", self._following(item, nextitem))
        if _is_uneven(result):
            self._stop_ranks(item.session, quietly=True)
        if self._tmp_path and item.config.getini("tmp_path_retention_policy") == "failed":
            shutil.rmtree(self._tmp_path, ignore_errors=True)
        self._end(result)

    def _following(self, item: pytest.Item, nextitem: pytest.Item | None) -> pytest.Item | None:
        """Find the next test that these ranks will run, as far as this process knows."""
        session = item.session
        if nextitem not in session.items or session.shouldfail or session.shouldstop:
            return None
        for other in session.items[session.items.index(nextitem) :]:
            if options := mark.options_of(other):
                if options == self._mark.options:
                    return other
                break
        return None

    def _run(self, item: pytest.Item, phase: Phase, following: pytest.Item | None = None) -> StepResult:
        assert self._ranks
        try:
            result = self._ranks.run(phase, item, following, self._mark.checks)
        except AllranksError as error:
            self._kill_ranks()
            message = without_magics(f"The ranks could not run this test. {error}")
            raise pytest.fail.Exception(message, pytrace=False) from None
        except KeyboardInterrupt as interrupt:
            self._interrupted = f"{item.nodeid}: {interrupt}"
            self._stop_ranks(item.session, quietly=True)
            raise KeyboardInterrupt from None
        except BaseException:  # pytest-timeout
            self._stop_ranks(item.session, quietly=True)
            raise
        _pass_on(result, item, phase)
        return result

    def _end(self, result: StepResult, expect: str | None = None) -> None:
        self._ending = endings.decide(result, expect)
        if self._ending.error:
            raise self._ending.error

    # The ranks

    def _provide_ranks(self, item: pytest.Item) -> None:
        """Keep the ranks if they are healthy and suit the mark, and otherwise start new ones."""
        options = self._mark.options
        if self._ranks and self._ranks.options == options and self._ranks.are_healthy():
            return
        for failed, message in self._cannot_start:
            if failed == options:
                raise AllranksError(message)
        self._stop_ranks(item.session)
        try:
            self._ranks = RanksWithTests(options)
            self._ranks.collect(item.session, self._mark.checks)
        except BaseException as error:
            self._kill_ranks()
            if not isinstance(error, AllranksError):
                raise
            message = without_magics(f"The ranks could not start. {error}")
            self._cannot_start.append((options, message))
            raise AllranksError(message) from None

    def _stop_ranks(self, session: pytest.Session, *, quietly: bool = False) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks is None:
            return
        if quietly:
            ranks.stop(_HASTY)
        elif verdict := ranks.stop(self._mark.checks):
            text = f"The ranks failed to tear down their last fixtures: {verdict}"
            _warn(session, RecordedWarning(text, "PytestWarning", str(session.path), 0))

    def _kill_ranks(self) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks:
            ranks.kill()


def _is_uneven(result: StepResult) -> bool:
    """Whether some ranks may have got further with their fixtures than others."""
    endings = {(outcome.kind, outcome.summary) for outcome in result.outcomes.values()}
    if len(endings) > 1 or result.expired_after is not None:
        return True
    return result.report.cause not in ("none", "error")


def _pass_on(result: StepResult, item: pytest.Item, phase: Phase) -> None:
    """Give pytest what the ranks have logged, recorded and warned of. What several have in common comes once."""
    item.add_report_section(phase, "log", wording.log(result.outcomes))
    properties, recorded = [], []
    for outcome in result.outcomes.values():
        properties += outcome.properties
        recorded += outcome.warnings
    item.user_properties += dict.fromkeys(properties)
    for warning in dict.fromkeys(recorded):
        _warn(item, warning)
    if text := wording.unequal_parameters(result.outcomes):
        _warn(item, RecordedWarning(text, "PytestWarning", str(item.path), endings.first_line(item.location)))


def _warn(node: pytest.Item | pytest.Session, warning: RecordedWarning) -> None:
    """Put a warning straight into pytest's summary. The filters have been applied on the ranks."""
    message = warnings.WarningMessage(warning.text, category_of(warning), warning.file, warning.line)
    details = {"warning_message": message, "when": "runtest", "nodeid": node.nodeid, "location": None}
    node.ihook.pytest_warning_recorded.call_historic(kwargs=details)
