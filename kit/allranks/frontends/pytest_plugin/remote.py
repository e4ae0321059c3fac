"""One cluster whose ranks each hold a pytest session, as the pytest process sees it."""

from __future__ import annotations

import dataclasses
import os
import sys
import warnings
from dataclasses import dataclass

import msgspec
import pytest

from allranks.cluster.output.screens import Terminal
from allranks.cluster.session import Job, Session
from allranks.cluster.start.options import Options
from allranks.diagnosis.verdict import diagnose
from allranks.errors import AllranksError
from allranks.frontends.pytest_plugin import exchange, mark, wording
from allranks.frontends.pytest_plugin.exchange import Invocation, Outcome, Phase
from allranks.protocol.agent import ClaimCode
from allranks.protocol.checks import Checks
from allranks.report import Report, evidence_of
from allranks.verbose import tolerate

_COLLECTION_SECONDS = 120  # a test's own timeout may be far too short for imports
# An engine sets these for a notebook's sake, so that pytest and the tests would print in colour.
_SET_BY_ENGINES = ("TERM", "CLICOLOR", "CLICOLOR_FORCE", "FORCE_COLOR", "PAGER", "GIT_PAGER", "MPLBACKEND")


@dataclass
class Result:
    """How one phase of a test ended on all ranks."""

    report: Report
    outcomes: dict[int, Outcome]  # none from a rank that died or is stuck
    expired: bool  # no rank communicated for the whole timeout


class RanksWithTests:
    """Starts ranks, has them collect the tests that ask for these options, and runs a phase at a time."""

    def __init__(self, options: Options) -> None:
        self.options = options
        with warnings.catch_warnings(action="ignore"):  # the suite's filters are not meant for our libraries
            self._session = Session(_with_one_hash_seed(options))
        self._folder = self._session.ranks.hub.scratch

    def collect(self, tests: pytest.Session, timeout: float | None) -> None:
        invocation, ranks = _invocation(tests, self.options), self._session.ranks
        exchange.write(exchange.invocation_file(self._folder), invocation)
        for file in invocation.files:
            ranks.agents.order(ranks.everyone, ClaimCode(file))
        timeout = timeout and max(timeout, _COLLECTION_SECONDS)
        result = self._run_cell(f"start({str(self._folder)!r})", timeout)
        if result.report.findings or result.expired:
            text = wording.verdict(result.report, timeout if result.expired else None)
            raise AllranksError(f"This happened while they imported the tests and conftests:\n{text}")

    def run(self, phase: Phase, item: pytest.Item, following: pytest.Item | None, timeout: float | None) -> Result:
        """Teardown keeps the fixtures that `following` shares. It runs on whichever ranks are still free."""
        addresses = exchange.address_of(item), following and exchange.address_of(following)
        members = self._session.ranks.free if phase == "teardown" and not self.are_healthy() else None
        return self._run_cell(f"run{(self._session.number + 1, phase, *addresses)!r}", timeout, members)

    def are_healthy(self) -> bool:
        return not self._session.trouble()

    def stop(self, timeout: float | None) -> str:
        """Tears down the fixtures that are left. Returns the verdict if healthy ranks failed at that."""
        try:
            with tolerate("tear down the last fixtures", AllranksError):
                healthy = self.are_healthy()
                result = self._run_cell("finish()", timeout, self._session.ranks.free)
                if healthy and (result.report.findings or result.expired):
                    return wording.verdict(result.report, timeout if result.expired else None)
            return ""
        finally:
            self.kill()

    def kill(self) -> None:
        self._session.stop()

    def _run_cell(self, call: str, timeout: float | None, members: list[int] | None = None) -> Result:
        session = self._session
        source = f"__import__('importlib').import_module('allranks.frontends.pytest_plugin.rank').{call}"
        # The angle brackets mark the cell's own line as none of the user's.
        job = Job(source, f"<pytest {session.number + 1}>", Checks(timeout=timeout), members, is_unattended=True)
        session.start_cell(job, Terminal())
        try:
            report = self._for_a_test(session.finish())
        except pytest.fail.Exception as failure:  # from the signal handler of pytest-timeout
            so_far = self._for_a_test(Report(*session.look(session.number)))
            raise pytest.fail.Exception(f"{failure.msg}\n\n{wording.verdict(so_far)}", pytrace=False) from None
        if session.interrupted:
            raise KeyboardInterrupt(wording.verdict(report))
        outcomes = {}
        for rank, survey in session.ranks.surveys.items():
            file = exchange.outcome_file(self._folder, session.number, survey.pid)
            if file.exists():
                outcomes[rank] = exchange.read(file)
                file.unlink()
        return Result(report, outcomes, session.expired)

    @staticmethod
    def _for_a_test(report: Report) -> Report:
        """Without the advice on how to go on with these ranks, which is for a notebook."""
        cell, _ = evidence_of(report)
        if not cell.aftermath:
            return report
        cell = dataclasses.replace(cell, aftermath="")
        return Report(cell, diagnose(cell))


def _with_one_hash_seed(options: Options) -> Options:
    """Each rank builds its own parameters, and those that come from a set must come in one order.

    The seed is fixed, so that ranks which replace these, and those of other workers, give a test's id the same meaning.
    """
    given = os.environ.get("PYTHONHASHSEED", "")
    return msgspec.structs.replace(options, env={"PYTHONHASHSEED": given if given.isdecimal() else "0"})


def _invocation(tests: pytest.Session, options: Options) -> Invocation:
    config = tests.config
    given = config.invocation_params
    # A rank has imported some packages with plugins, such as this one, before pytest can rewrite their asserts.
    ours = ["-Wignore::pytest.PytestAssertRewriteWarning"]
    if config.pluginmanager.has_plugin("capture"):
        ours.append("--capture=no")  # the agents carry the output
    if hasattr(config.option, "no_cov"):
        ours.append("--no-cov")  # each rank would erase the data of the run
    arguments = list(map(str, given.args))
    end = arguments.index("--") if "--" in arguments else len(arguments)
    factory = getattr(config, "_tmp_path_factory", None)
    return Invocation(
        arguments=[*arguments[:end], *ours, *arguments[end:]],
        plugins=[plugin for plugin in given.plugins or () if isinstance(plugin, str)],
        folder=given.dir,
        search_path=list(sys.path),
        environment={name: os.environ.get(name) for name in _SET_BY_ENGINES},
        files=list(dict.fromkeys(str(item.path) for item in tests.items if mark.options_of(item) == options)),
        basetemp=factory.getbasetemp() if factory else None,
        runtime=options.runtime,
        worker=getattr(config, "workerinput", None),
    )
