"""A sequence of cells on one set of ranks."""

from __future__ import annotations

import dataclasses
import shutil
import signal
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path

from allranks import english, ranges
from allranks.cluster.links.ranks import Progress, Ranks
from allranks.cluster.output.screens import Screen
from allranks.cluster.start.options import Options
from allranks.cluster.supervisor.health import Health
from allranks.cluster.supervisor.sigint import on_sigint
from allranks.cluster.supervisor.supervisor import Supervisor
from allranks.cluster.supervisor.teardown import Teardown
from allranks.cluster.variables.differences import describe_refused_input, describe_replicas, variable_of
from allranks.cluster.variables.skew import Skew, find_skew
from allranks.diagnosis.findings import Verdict
from allranks.diagnosis.verdict import diagnose
from allranks.errors import AllranksError
from allranks.protocol.agent import ClaimCode, ClosePrompt, HaltMpi, Interrupt, ReadVariables, Sync, TakeStacks
from allranks.protocol.checks import Checks
from allranks.protocol.engine import CellResult, Delay, EngineRequest, RunCell, RunMagics, RunScript, Script
from allranks.report import Report
from allranks.trace import folder
from allranks.trace.cell import Cell
from allranks.trace.entries import Aftermath, Begin, Found
from allranks.trace.records import Halt
from allranks.verbose import logger, tolerate

_READING_SECONDS = 2.0  # a rank that holds the GIL never answers
_STACK_SECONDS = 2.0  # between the stacks that a dashboard asks for


@dataclass(frozen=True)
class Job:
    """A cell or a script, and how to run it."""

    source: str
    name: str
    checks: Checks = dataclasses.field(default_factory=Checks)
    ranks: str | Iterable[int] | None = None
    script: Script | None = None
    seed: int | None = None  # makes one rank of a script late


class Session:
    """Runs cells one after another, and turns each into a `Report`. The magics, the CLI and `Cluster` sit on top."""

    def __init__(self, options: Options, progress: Progress = lambda text: None) -> None:
        self.ranks = Ranks(options, progress)
        self.number = 0
        self.supervisor: Supervisor | None = None  # of the cell that is running
        self.interrupted = False
        self.skew = Skew()  # the variables that the last cell left out of step
        self.delays: list[Delay] | None = None  # those of a job with a seed, if its late rank could still tell
        self._health = Health(self.ranks)
        self.trouble, self.recover = self._health.trouble, self._health.recover
        self._texts: dict[str, int] = {}  # by cell name
        self._magics: dict[int, tuple[str, ...]] = {}  # the last that each rank ran
        self._stacks_at = 0.0
        self._sources: dict[str, str] = {}

    def start_cell(self, job: Job, screen: Screen) -> None:
        ranks, members = self.ranks, self._members(job)
        self.require_no_cell()
        clear_caches = self._health.prepare(members)
        self.number += 1
        # A name must stand for one text, and a front end that keeps no history gives every cell the same.
        if self._texts.setdefault(job.name, hash(job.source)) != hash(job.source):
            job = dataclasses.replace(job, name=f"{job.name}#{self.number}")
        self._job = job
        self._sources[job.script.file if job.script else job.name] = job.source
        some = ranges.spell(members) if len(members) < ranks.size else ""
        begin = Begin(self.number, 0, job.name, some, is_script=job.script is not None)
        request: EngineRequest[CellResult] = RunCell(begin, job.checks, job.source, clear_caches)
        if job.script and ranks.options.for_script:
            request = RunScript(begin, job.checks, job.script, job.seed)
            if job.script.root:
                ranks.agents.order(members, ClaimCode(job.script.root))
        with on_sigint(signal.SIG_IGN):
            self.show_output_on(screen)
            self._futures = ranks.begin(request, members)
            self.supervisor = Supervisor(ranks, self.number, self._futures, screen, self.flush_output)

    def share_magics(self, lines: tuple[str, ...]) -> None:
        """Run these line magics on the free ranks, unless they are the last that a rank has run."""
        behind = [rank for rank in self.ranks.everyone if self._magics.get(rank, ()) != lines]
        if behind and (able := set(self.ranks.free).intersection(behind)):
            self.ranks.call(RunMagics(lines), able)
            self._magics |= dict.fromkeys(able, lines)

    def require_no_cell(self) -> None:
        if self.supervisor:
            raise AllranksError("A --background cell is still running. Wait for it, or end it with `%ranks recover`.")

    def show_output_on(self, screen: Screen) -> None:
        self._screen = screen
        files = self.ranks.hub.scratch / "output" / f"cell-{self.number}"
        self.ranks.output.direct_to(screen.open(self.ranks.marker, files))

    def stop_showing_output(self) -> None:
        self.ranks.output.direct_to(None)
        self._screen.close()

    def flush_output(self) -> None:
        """Leave the output so far on the screen, so that a prompt can follow it."""
        self.ranks.output.wait_until_delivered()
        self._screen.close()
        self.show_output_on(self._screen)

    def interrupt(self) -> bool:
        """Ask the running cell to stop, from any thread or a signal handler. Returns whether one was running."""
        supervisor = self.supervisor
        if supervisor is None:
            return False
        supervisor.interrupted = True
        return True

    def finish(self) -> Report:
        """Wait for the cell that was started. An Interrupt ends it, and sets `interrupted`."""
        supervisor = self.supervisor
        assert supervisor
        try:
            # A KeyboardInterrupt could strike halfway through stopping the ranks.
            with on_sigint(lambda *_: self.interrupt()):
                try:
                    supervisor.supervise()
                    report = self._conclude(supervisor)
                    if self.ranks.options.for_script:
                        return self._let_exit(supervisor, report)
                    return report
                except BaseException:
                    with tolerate("stop the cell after an error of our own", Exception):
                        self._abandon(supervisor)
                    raise
        finally:
            self.interrupted, self.supervisor = supervisor.interrupted, None
            self.stop_showing_output()

    def _let_exit(self, supervisor: Supervisor, report: Report) -> Report:
        teardown = Teardown(self.ranks, supervisor)
        if report.findings or supervisor.interrupted:
            teardown.hurry()
        elif teardown.watch(self._job.checks.timeout):
            return Report(*self.look(self.number))
        return report

    def _abandon(self, supervisor: Supervisor) -> None:
        """Stop the ranks and record the cell as failed, without a diagnosis: that may be what has just raised."""
        agents, futures = self.ranks.agents, self._futures
        supervisor.cut("interrupt")
        self.ranks.arbiter.close_cell(self.number)
        agents.order(futures, HaltMpi(Halt.FREEZE))
        wait(futures.values(), timeout=0.5)  # ranks that were just told to go must enter, or their peers would hang
        agents.order(futures, HaltMpi(Halt.CANCEL))
        agents.order(futures, ClosePrompt(stops_cell=True), seconds=0)
        agents.order([rank for rank, future in futures.items() if not future.done()], Interrupt())
        wait(futures.values(), timeout=2)
        agents.order(futures, Sync())
        self._health.record(agents.cell(self.number), "none", locations_matter=True)

    def _conclude(self, supervisor: Supervisor) -> Report:
        replies = {rank: future.result() for rank, future in self._futures.items() if future.done()}
        self.delays = next((list(reply.delays) for reply in replies.values() if reply.delays is not None), None)
        for entry in describe_replicas(self.ranks, self.ranks.agents.cell(self.number), self._sources):
            self.ranks.agents.note(min(self._futures), entry)
        cell, verdict = self.look(self.number)
        if verdict.findings and not cell.cut:
            supervisor.cut("finding")
        locations_matter = not replies or any(reply.locations_matter for reply in replies.values())
        self._health.record(cell, verdict.cause, locations_matter=locations_matter)
        self.skew = Skew()
        if verdict.findings or cell.cut:
            self._complete_the_verdict(cell, verdict, replies)
            for entry in cell.values_found(Found.AT_END):  # only the user knows which copy is right
                self.skew.spared[variable_of(entry.path)] = f"the copies of {entry.path} differ"
            cell, verdict = self.look(self.number)
        return Report(cell, verdict)

    def _complete_the_verdict(self, cell: Cell, verdict: Verdict, replies: Mapping[int, CellResult]) -> None:
        """Add what only live ranks can tell to the trace, so that a saved one gives the same verdict."""
        agents = self.ranks.agents
        if values := describe_refused_input(self.ranks, verdict.evidence):
            agents.note(min(self._futures), values)
        if verdict.questions:
            agents.order(self._futures, ReadVariables(self.number, verdict.questions), seconds=_READING_SECONDS)
        # The ranks of a script end with it, so their state is of no interest.
        aftermath = self._aftermath(cell, replies) if self._job.script is None else ""
        if not verdict.findings:
            aftermath = f"The {'cell' if cell.in_notebook else 'run'} was stopped. {aftermath}".strip()
        agents.note(min(self._futures), Aftermath(self.number, aftermath))

    def _aftermath(self, cell: Cell, replies: Mapping[int, CellResult]) -> str:
        """The last sentences of a verdict: the state in which the ranks were left."""
        if trouble := self.trouble():
            return trouble
        was_refused = self._health.was_refused(cell)
        stacks = {rank: reply.stopped_at for rank, reply in replies.items()}
        if not (was_refused or cell.cut or any(stacks.values())):
            return ""
        opening = "It was stopped before launch. " if was_refused else ""
        not_compared = f"{opening}All ranks are free, and keep their variables, which were not compared."
        if len(replies) < self.ranks.size:
            return not_compared if was_refused or cell.cut else ""
        try:
            self.skew = find_skew(self.ranks, cell, stacks, at_a_call=was_refused or not cell.cut)
        except AllranksError as error:
            logger.debug("could not find the variables that are out of step: %s", error)
            return not_compared
        if self.skew:
            return opening + self.skew.text()
        if was_refused:
            return "It was stopped before launch: all ranks and their variables are intact."
        return "All ranks and their variables are intact." if cell.cut else ""

    def _members(self, job: Job) -> list[int]:
        try:
            given = self.ranks.everyone if job.ranks is None else job.ranks
            members = sorted(ranges.parse(given) if isinstance(given, str) else set(given))
        except ValueError as error:
            raise AllranksError(f"{error}.") from None
        if not members or any(rank not in self.ranks.everyone for rank in members):
            raise AllranksError(
                f"The cluster has {english.label(self.ranks.everyone)}, so it cannot run on {job.ranks}."
            )
        return members

    def look(self, number: int) -> tuple[Cell, Verdict]:
        cell = self.ranks.agents.cell(number)
        return cell, diagnose(cell)

    def look_afresh(self, number: int) -> tuple[Cell, Verdict]:
        if self.is_running(number):
            agents = self.ranks.agents
            if time.monotonic() - self._stacks_at > _STACK_SECONDS:
                self._stacks_at = time.monotonic()
                agents.order(self._futures.keys() - self.ranks.free, TakeStacks(), seconds=_STACK_SECONDS)
            agents.order(self.ranks.everyone, Sync())
        return self.look(number)

    def is_running(self, number: int) -> bool:
        return self.supervisor is not None and number == self.number

    def save(self, path: Path) -> Path:
        agents = self.ranks.agents
        agents.order(self.ranks.everyone, Sync())
        with agents.changed:
            saved = folder.save(agents.run, path)
        with tolerate("copy the long output", OSError):
            shutil.copytree(self.ranks.hub.scratch / "output", saved / "output")
        return saved

    def stop(self) -> None:
        self.ranks.stop()
