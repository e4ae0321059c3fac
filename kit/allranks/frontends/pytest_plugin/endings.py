"""Make one ending of a phase out of the verdict and the outcomes on all ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import pytest

from allranks.diagnosis.state.activity import lost_its_peer
from allranks.english import label
from allranks.errors import Divergence
from allranks.frontends.pytest_plugin import wording
from allranks.frontends.pytest_plugin.exchange import Outcome
from allranks.frontends.pytest_plugin.remote import Result
from allranks.report import evidence_of


@dataclass
class Ending:
    """What the phase raises in the pytest process, and how the report that pytest makes of that is corrected."""

    error: BaseException | None = None
    outcome: Literal["passed", "failed", "skipped"] | None = None  # set where the ranks have applied the xfail marks
    explanation: Any = None
    xfail_reason: str | None = None

    def correct(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        if (call.excinfo.value if call.excinfo else None) is not self.error:
            return  # something else has failed in the pytest process
        if self.outcome:
            report.outcome, report.longrepr = self.outcome, self.explanation or report.longrepr
            vars(report).pop("wasxfail", None)
            if self.xfail_reason is not None:
                report.wasxfail = self.xfail_reason
        elif call.excinfo and isinstance(self.error, Divergence):
            report.longrepr = _without_traceback(call.excinfo, self.error, report)


def _without_traceback(raised: pytest.ExceptionInfo[Any], error: Divergence, report: pytest.TestReport) -> Any:
    explanation = raised.getrepr(style="value", chain=False)
    if crash := explanation.reprcrash:
        file, line, _ = report.location
        crash.path, crash.lineno = (error.report and error.report.site) or (file, (line or 0) + 1)
        crash.message = str(error).partition("\n")[0]
    return explanation


def decide(result: Result, expect: str | None, timeout: float | None) -> Ending:
    report = result.report
    if exits := _of_kind(result, "exit"):
        first = exits[min(exits)]
        return Ending(pytest.exit.Exception(first.message, first.returncode))
    if expect and report.cause == expect:
        return Ending()
    preface = f"expected {expect}, but found {report.cause}" if expect else ""
    failures, xfailed, skipped = (_of_kind(result, kind) for kind in ("failed", "xfailed", "skipped"))
    if report.cause in ("error", "none"):
        if failures:
            remark = "\n\n".join(filter(None, [preface, wording.around_an_error(report)]))
            error = pytest.fail.Exception(failures[min(failures)].message, pytrace=False)
            return Ending(error, "failed", wording.explanation(failures, remark))
        if xfailed:
            reason = xfailed[min(xfailed)].message
            return Ending(pytest.xfail.Exception(reason, pytrace=False), "skipped", xfail_reason=reason)
    if report.findings or result.expired or (expect and not skipped):
        verdict = wording.verdict(report, timeout if result.expired else None)
        text = f"{preface}: {verdict}" if preface else verdict
        return Ending(Divergence(f"{text}\n\n{wording.by_rank(failures | skipped)}".strip(), report))
    if skipped:
        file, line, _ = skipped[min(skipped)].explanation
        reason = skipped[min(skipped)].message
        if len(skipped) < len(result.outcomes):
            reason = f"[{label(skipped)}] {reason}"
        return Ending(pytest.skip.Exception(reason), "skipped", (file, line, f"Skipped: {reason}"))
    if xpassed := _of_kind(result, "xpassed"):  # the mark may have been added on the ranks, by a fixture
        first = xpassed[min(xpassed)]
        if first.explanation:
            return Ending(None, "failed", first.explanation)
        return Ending(None, "passed", xfail_reason=first.message)
    return Ending()


def _of_kind(result: Result, kind: str) -> dict[int, Outcome]:
    """Without errors that only follow from another rank's death."""
    seen = evidence_of(result.report)[0].ranks
    followers = {rank for rank in seen if result.report.cause != "error" and lost_its_peer(seen[rank])}
    return {rank: each for rank, each in result.outcomes.items() if each.kind == kind and rank not in followers}
