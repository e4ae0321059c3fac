"""One cluster whose ranks each hold a pytest session, as the pytest process sees it."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from dataclasses import dataclass

import msgspec
import pytest

from allranks.cluster.job import Job
from allranks.cluster.output.screens import Terminal
from allranks.cluster.session import Session
from allranks.cluster.start.options import Options
from allranks.errors import AllranksError
from allranks.frontends.pytest_plugin import mark, wording
from allranks.protocol.agent import ClaimCode, Ping
from allranks.protocol.checks import Checks
from allranks.protocol.testing import CollectTests, FinishTests, Phase, PhaseOutcome, PytestStep, RunPhase
from allranks.rank.pytest_session.outcomes import address_of
from allranks.report import Report
from allranks.verbose import tolerate

_COLLECTION_SECONDS = 120  # a test's own timeout may be far too short for imports


@dataclass
class StepResult:
    """How one step, such as a phase of a test, ended on all ranks."""

    report: Report
    expired_after: float | None  # the timeout, if no rank communicated for all of it
    outcomes: dict[int, PhaseOutcome] = dataclasses.field(default_factory=dict)  # none from a rank that died or hangs

    @property
    def has_failed(self) -> bool:
        return bool(self.report.findings) or self.expired_after is not None

    @property
    def verdict(self) -> str:
        return wording.verdict(self.report, self.expired_after)


class RanksWithTests:
    """Starts ranks, has them collect the tests that ask for these options, and runs a phase at a time."""

    def __init__(self, options: Options) -> None:
        self.options = options
        with warnings.catch_warnings(action="ignore"):  # the suite's filters are not meant for our libraries
            self._session = Session(options)

    def collect(self, tests: pytest.Session, checks: Checks) -> None:
        """Have the ranks import the conftests, and the files of the tests that they will run."""
        ranks = self._session.ranks
        step = _collection(tests, self.options, scratch=str(ranks.hub.scratch))
        for file in step.files:
            ranks.agents.order(ranks.everyone, ClaimCode(file))
        if checks.timeout is not None:
            checks = msgspec.structs.replace(checks, timeout=max(checks.timeout, _COLLECTION_SECONDS))
        result = self._take(step, checks)
        if result.has_failed:
            raise AllranksError(f"This happened while they imported the tests and conftests:\n{result.verdict}")

    def run(self, phase: Phase, item: pytest.Item, following: pytest.Item | None, checks: Checks) -> StepResult:
        """Run a phase of a test. Teardown keeps the fixtures that `following` shares, and needs only the free ranks."""
        next_address = None
        if following:
            next_address = address_of(following)
        members = None
        if phase == "teardown" and not self.are_healthy():
            members = self._session.ranks.free
        result = self._take(RunPhase(phase, address_of(item), next_address), checks, members)
        result.outcomes = self._outcomes()
        return result

    def are_healthy(self) -> bool:
        return not self._session.trouble()

    def stop(self, checks: Checks) -> str:
        """Tear down the fixtures that are left, and end the ranks. Returns the verdict if healthy ranks failed."""
        try:
            with tolerate("tear down the last fixtures", AllranksError):
                were_healthy = self.are_healthy()
                result = self._take(FinishTests(), checks, self._session.ranks.free)
                if were_healthy and result.has_failed:
                    return result.verdict
            return ""
        finally:
            self.kill()

    def kill(self) -> None:
        self._session.stop()

    def _take(self, step: PytestStep, checks: Checks, members: list[int] | None = None) -> StepResult:
        """Run a step as one cell, on these ranks or on all."""
        session = self._session
        job = Job("", f"<pytest {session.number + 1}>", checks, members, pytest_step=step)
        session.start_cell(job, Terminal())
        try:
            report = session.finish()
        except pytest.fail.Exception as failure:  # from the signal handler of pytest-timeout
            so_far = Report(*session.look(session.number))
            raise pytest.fail.Exception(f"{failure.msg}\n\n{wording.verdict(so_far)}", pytrace=False) from None
        if session.interrupted:
            raise KeyboardInterrupt(wording.verdict(report))
        if session.expired:
            return StepResult(report, expired_after=checks.timeout)
        return StepResult(report, expired_after=None)

    def _outcomes(self) -> dict[int, PhaseOutcome]:
        """Return what the ranks have said about the phase that has just ended, by rank."""
        ranks = self._session.ranks
        # A rank's reply may have overtaken its outcome, but its answer to this cannot.
        ranks.agents.order(set(ranks.free) - self._arrived_outcomes().keys(), Ping())
        return self._arrived_outcomes()

    def _arrived_outcomes(self) -> dict[int, PhaseOutcome]:
        ranks = self._session.ranks
        outcomes = {}
        for rank in ranks.everyone:
            outcome = ranks.agents.phase_outcomes.get(rank)
            if outcome and outcome.cell == self._session.number:
                outcomes[rank] = outcome
        return outcomes


def _collection(tests: pytest.Session, options: Options, *, scratch: str) -> CollectTests:
    """Describe how pytest was started, and which files hold the tests that ask for these options."""
    config = tests.config
    files = [str(item.path) for item in tests.items if mark.options_of(item) == options]
    plugins = config.invocation_params.plugins or ()
    basetemp = None
    if factory := getattr(config, "_tmp_path_factory", None):
        basetemp = str(factory.getbasetemp())
    return CollectTests(
        files=list(dict.fromkeys(files)),
        arguments=_arguments(config),
        plugins=[plugin for plugin in plugins if isinstance(plugin, str)],
        folder=str(config.invocation_params.dir),
        search_path=list(sys.path),
        basetemp=basetemp,
        scratch=scratch,
        runtime=options.runtime,
        worker=getattr(config, "workerinput", None),
    )


def _arguments(config: pytest.Config) -> list[str]:
    """Return pytest's command line for a rank: the user's, with a few flags of ours."""
    # A rank has imported some packages with plugins, such as this one, before pytest can rewrite their asserts.
    ours = ["-Wignore::pytest.PytestAssertRewriteWarning"]
    if config.pluginmanager.has_plugin("capture"):
        ours.append("--capture=no")  # the agents carry the output
    if hasattr(config.option, "no_cov"):
        ours.append("--no-cov")  # each rank would erase the data of the run
    given = list(map(str, config.invocation_params.args))
    if "--" not in given:
        return given + ours
    end = given.index("--")
    return given[:end] + ours + given[end:]
