"""Make one ending of a phase out of the verdict and the outcomes on all ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import pytest

from allranks.diagnosis.state.activity import lost_its_peer
from allranks.english import joined, label
from allranks.errors import Divergence
from allranks.frontends.pytest_plugin import wording
from allranks.frontends.pytest_plugin.remote import StepResult
from allranks.protocol.testing import OutcomeKind, PhaseOutcome
from allranks.report import evidence_of


@dataclass
class PhaseEnding:
    """What the phase raises in the pytest process, and how the report that pytest makes of that is corrected."""

    error: BaseException | None = None
    outcome: Literal["passed", "failed", "skipped"] | None = None  # set where the ranks have applied the xfail marks
    explanation: Any = None
    xfail_reason: str | None = None

    def correct(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        """Change the report that pytest has made of `call`, so that it shows what happened on the ranks."""
        raised = None
        if call.excinfo:
            raised = call.excinfo.value
        if raised is not self.error:
            return  # something else has failed in the pytest process
        if self.outcome:
            report.outcome = self.outcome
            if self.explanation:
                report.longrepr = self.explanation
            vars(report).pop("wasxfail", None)
            if self.xfail_reason is not None:
                report.wasxfail = self.xfail_reason
        elif call.excinfo and isinstance(self.error, Divergence):
            report.longrepr = _without_traceback(call.excinfo, self.error, report)


def _without_traceback(raised: pytest.ExceptionInfo[Any], error: Divergence, report: pytest.TestReport) -> Any:
    """Explain a divergence by its verdict alone, and place it at the verdict's line, or else at the test."""
    explanation = raised.getrepr(style="value", chain=False)
    if crash := explanation.reprcrash:
        crash.message = str(error).partition("\n")[0]
        if error.report and error.report.site:
            crash.path, crash.lineno = error.report.site
        else:
            crash.path, crash.lineno = report.location[0], first_line(report.location)
    return explanation


def first_line(location: tuple[str, int | None, str]) -> int:
    """Return the line at which a test begins. pytest's locations count from 0, and may have none."""
    return (location[1] or 0) + 1


def decide(result: StepResult, expect: str | None) -> PhaseEnding:
    """Choose how a phase ends. The first of these steps that applies counts. `expect` is the mark's cause."""
    report = result.report
    if exits := _of_kind(result, "exit"):
        first = _of_lowest_rank(exits)
        return PhaseEnding(pytest.exit.Exception(first.summary, first.returncode))
    if report.cause == expect:
        return PhaseEnding()
    preface = ""
    if expect:
        preface = f"expected {expect}, but found {report.cause}"

    failures = _of_kind(result, "failed")
    if report.cause in ("error", "none"):  # so pytest's own account is the better one
        if failures:
            remark = joined("\n\n", [preface, wording.around_an_error(report)])
            error = pytest.fail.Exception(_of_lowest_rank(failures).summary, pytrace=False)
            return PhaseEnding(error, "failed", wording.explanation(failures, remark))
        if xfailed := _of_kind(result, "xfailed"):
            reason = _of_lowest_rank(xfailed).summary
            return PhaseEnding(pytest.xfail.Exception(reason, pytrace=False), "skipped", xfail_reason=reason)

    skipped = _of_kind(result, "skipped")
    expected_in_vain = expect and not skipped
    if result.has_failed or expected_in_vain:
        text = joined(": ", [preface, result.verdict])
        return PhaseEnding(Divergence(f"{text}\n\n{wording.by_rank(failures | skipped)}".strip(), report))
    if skipped:
        return _skip(skipped, on_all=len(skipped) == len(result.outcomes))

    if xpassed := _of_kind(result, "xpassed"):  # the mark may have been added on the ranks, by a fixture
        first = _of_lowest_rank(xpassed)
        if first.explanation:  # the mark is strict
            return PhaseEnding(None, "failed", first.explanation)
        return PhaseEnding(None, "passed", xfail_reason=first.summary)
    return PhaseEnding()


def _skip(skipped: dict[int, PhaseOutcome], *, on_all: bool) -> PhaseEnding:
    first = _of_lowest_rank(skipped)
    assert first.place
    reason = first.summary
    if not on_all:
        reason = f"[{label(skipped)}] {reason}"
    return PhaseEnding(pytest.skip.Exception(reason), "skipped", (*first.place, f"Skipped: {reason}"))


def _of_lowest_rank(outcomes: dict[int, PhaseOutcome]) -> PhaseOutcome:
    return outcomes[min(outcomes)]


def _of_kind(result: StepResult, kind: OutcomeKind) -> dict[int, PhaseOutcome]:
    """Pick the outcomes of one kind, without errors that only follow from another rank's death."""
    cell, _ = evidence_of(result.report)
    picked = {}
    for rank, outcome in result.outcomes.items():
        is_an_echo = result.report.cause != "error" and rank in cell.ranks and lost_its_peer(cell.ranks[rank])
        if outcome.kind == kind and not is_an_echo:
            picked[rank] = outcome
    return picked
