"""A sequence of cells on one set of ranks."""

from __future__ import annotations

import dataclasses
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from allranks import english, ranges
from allranks.cluster.aftermath import state_after
from allranks.cluster.job import Job
from allranks.cluster.links.ranks import Progress, Ranks
from allranks.cluster.output.screens import Screen
from allranks.cluster.start.options import Options
from allranks.cluster.supervisor.health import Health
from allranks.cluster.supervisor.running_cell import RunningCell
from allranks.cluster.supervisor.sigint import on_sigint
from allranks.cluster.supervisor.stopping import abandon
from allranks.cluster.supervisor.supervisor import Supervisor
from allranks.cluster.supervisor.teardown import Teardown
from allranks.cluster.variables.differences import describe_refused_input, describe_replicas, variable_of
from allranks.cluster.variables.skew import Skew
from allranks.diagnosis.findings import Verdict
from allranks.diagnosis.timing.timeouts import Policy, StopReason
from allranks.diagnosis.verdict import diagnose
from allranks.errors import AllranksError
from allranks.protocol.agent import ClaimCode, ReadVariables, Sync, TakeStacks
from allranks.protocol.engine import CellResult, Delay, EngineRequest, RunCell, RunMagics, RunScript
from allranks.report import Report
from allranks.trace.cell import Cell
from allranks.trace.entries.cells import Aftermath, Begin
from allranks.trace.entries.values import Found
from allranks.trace.storage import Address
from allranks.trace.storage.urls import is_url
from allranks.trace.writing.save import save, save_folder
from allranks.verbose import tolerate

_READING_SECONDS = 2.0  # a rank that holds the GIL never answers
_STACK_SECONDS = 2.0  # between the stacks that a dashboard asks for


class Session:
    """Runs cells one after another, and turns each into a `Report`. The magics, the CLI and `Cluster` sit on top."""

    def __init__(self, options: Options, progress: Progress = lambda text: None) -> None:
        self.ranks = Ranks(options, progress)
        self.number = 0  # of the latest cell

        # Of the last cell that has ended:
        self.interrupted = False
        self.was_quit = False  # it was interrupted by `quit` at the prompt
        self.expired = False  # it was a test's, and no rank communicated for its whole timeout
        self.skew = Skew()  # the variables that it left out of step
        self.delays: list[Delay] | None = None  # those of a job with a seed, if its late rank could still tell

        self._health = Health(self.ranks)
        self._running: RunningCell | None = None
        self._sources: dict[str, str] = {}  # by name, the latest cell last
        self._magics: dict[int, tuple[str, ...]] = {}  # the last that each rank ran
        self._stacks_at = 0.0

    # Starting a cell

    def start_cell(self, job: Job, screen: Screen) -> None:
        """Send the job to its ranks, and show their output on `screen`. `finish` must follow."""
        members = self._members(job)
        self.require_no_cell()
        clear_caches = self._health.prepare(members)
        self.number += 1
        self._job = job = self._register(job)

        some = ranges.spell(members) if len(members) < self.ranks.size else ""
        begin = Begin(self.number, 0, job.name, some, is_script=job.script is not None)
        request: EngineRequest[CellResult] = RunCell(begin, job.checks, job.source, clear_caches, job.pytest_step)
        if job.script and self.ranks.options.for_script:
            request = RunScript(begin, job.checks, job.script, job.seed)
            if job.script.root:
                self.ranks.agents.order(members, ClaimCode(job.script.root))
        with on_sigint(signal.SIG_IGN):
            self.show_output_on(screen)
            self._running = RunningCell(self.ranks, self.number, self.ranks.begin(request, members))

    def _members(self, job: Job) -> list[int]:
        everyone = self.ranks.everyone
        if job.ranks is None:
            return list(everyone)
        try:
            members = ranges.parse(job.ranks) if isinstance(job.ranks, str) else frozenset(job.ranks)
        except ValueError as error:
            raise AllranksError(f"{error}.") from None
        if not members or not members.issubset(everyone):
            raise AllranksError(f"The cluster has {english.label(everyone)}, so it cannot run on {job.ranks}.")
        return sorted(members)

    def _register(self, job: Job) -> Job:
        """Keep the job's source, and return the job under a name that stands for no other text.

        A front end that keeps no history gives every cell the same name.
        """
        if self._sources.get(job.name, job.source) != job.source:
            job = dataclasses.replace(job, name=f"{job.name}#{self.number}")
        file = job.script.file if job.script else job.name
        self._sources.pop(file, None)
        self._sources[file] = job.source
        return job

    def share_magics(self, lines: tuple[str, ...]) -> None:
        """Run these line magics on the free ranks, unless they are the last that a rank has run."""
        behind = {rank for rank in self.ranks.everyone if self._magics.get(rank, ()) != lines}
        if not behind:
            return
        if able := behind.intersection(self.ranks.free):
            self.ranks.call(RunMagics(lines), able)
            self._magics |= dict.fromkeys(able, lines)

    # Seeing it through

    def interrupt(self) -> bool:
        """Ask the running cell to stop, from any thread or a signal handler. Returns whether one was running."""
        running = self._running
        if running is None:
            return False
        running.interrupted = True
        return True

    def finish(self) -> Report:
        """Wait for the cell that was started. An Interrupt ends it, and sets `interrupted`."""
        running = self._running
        assert running
        try:
            # A KeyboardInterrupt could strike halfway through stopping the ranks.
            with on_sigint(lambda *_: self.interrupt()):
                try:
                    self._supervise(running)
                    report = self._conclude(running)
                    if self.ranks.options.for_script:
                        return self._let_exit(running, report)
                    return report
                except BaseException:
                    with tolerate("stop the cell after an error of our own", Exception):
                        abandon(running)
                        self._health.record(self.ranks.agents.cell(self.number), "none", locations_matter=True)
                    raise
        finally:
            self.interrupted, self.was_quit = running.interrupted, running.was_quit
            self._running = None
            self.stop_showing_output()

    def _supervise(self, running: RunningCell) -> None:
        """Watch the cell until it has ended, or stop it."""
        policy = Policy.for_cell(self._job.checks.timeout)
        if self._job.pytest_step:  # nobody could interrupt it
            policy = Policy.for_test(self._job.checks.timeout)
        reason = Supervisor(running, policy, self._screen, self.flush_output).supervise()
        self.expired = reason is StopReason.QUIET

    def _conclude(self, running: RunningCell) -> Report:
        """Collect the evidence that only live ranks can give, and diagnose.

        All of it goes into the trace, so that a saved one gives the same verdict.
        """
        replies = running.replies()
        self.delays = _delays_in(replies)
        self.skew = Skew()
        for values in describe_replicas(self.ranks, self.ranks.agents.cell(self.number), self._sources):
            running.note(values)

        cell, verdict = self.look(self.number)
        if verdict.findings and not cell.cut:
            running.cut(StopReason.FINDING)
        self._health.record(cell, verdict.cause, locations_matter=_do_locations_matter(replies))
        if verdict.findings or cell.cut:
            self._ask_why(running, verdict)
            if self._job.pytest_step is None:  # pytest itself decides how to go on
                self._note_aftermath(running, cell, verdict, replies)
            cell, verdict = self.look(self.number)
        return Report(cell, verdict)

    def _ask_why(self, running: RunningCell, verdict: Verdict) -> None:
        """Get the values that the verdict would like to show."""
        if values := describe_refused_input(self.ranks, verdict.evidence):
            running.note(values)
        if verdict.questions:
            order = ReadVariables(self.number, verdict.questions)
            self.ranks.agents.order(running.futures, order, seconds=_READING_SECONDS)

    def _note_aftermath(
        self, running: RunningCell, cell: Cell, verdict: Verdict, replies: Mapping[int, CellResult]
    ) -> None:
        text = ""
        if self._job.script is None:  # the ranks of a script end with it, so their state is of no interest
            state = state_after(self.ranks, self._health, cell, replies)
            text, self.skew = state.text, state.skew
        for values in cell.values_found(Found.AT_END):  # only the user knows which copy is right
            self.skew.spared[variable_of(values.path)] = f"the copies of {values.path} differ"
        if not verdict.findings:
            what = "cell" if cell.in_notebook else "run"
            text = f"The {what} was stopped. {text}".strip()
        running.note(Aftermath(self.number, text))

    def _let_exit(self, running: RunningCell, report: Report) -> Report:
        """End a script's processes. Returns a new report if that went wrong."""
        teardown = Teardown(running)
        if report.findings or running.interrupted:
            teardown.hurry()
        elif teardown.watch(self._job.checks.timeout):
            return Report(*self.look(self.number))
        return report

    # Output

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

    # At any time

    def is_running(self, number: int) -> bool:
        return self._running is not None and number == self.number

    def require_no_cell(self) -> None:
        if self._running:
            raise AllranksError("A --background cell is still running. Wait for it, or end it with `%ranks recover`.")

    def look(self, number: int) -> tuple[Cell, Verdict]:
        """Diagnose a cell from the records that have arrived."""
        cell = self.ranks.agents.cell(number)
        return cell, diagnose(cell)

    def look_afresh(self, number: int) -> tuple[Cell, Verdict]:
        """Like `look`, but first get the latest records and stacks of a cell that is running."""
        running, agents = self._running, self.ranks.agents
        if running and number == running.number:
            if time.monotonic() - self._stacks_at > _STACK_SECONDS:
                self._stacks_at = time.monotonic()
                agents.order(running.futures.keys() - self.ranks.free, TakeStacks(), seconds=_STACK_SECONDS)
            agents.order(self.ranks.everyone, Sync())
        return self.look(number)

    def trouble(self) -> str:
        """Why the ranks could not run a cell now; empty if they could."""
        return self._health.trouble()

    def recover(self) -> str:
        """Free the ranks that are stuck. Returns what was kept and what was lost."""
        return self._health.recover()

    def save(self, address: Address) -> Path | str:
        """Store the trace of all cells so far under a path or URL, and return its folder: a path, or a URL as text."""
        agents = self.ranks.agents
        agents.order(self.ranks.everyone, Sync())
        with agents.changed:
            saved = save(agents.run, address)
        with tolerate("copy the long output", OSError):
            save_folder(self.ranks.hub.scratch / "output", saved / "output")
        if is_url(str(saved)):
            return str(saved)
        return Path(str(saved))

    def stop(self) -> None:
        self.ranks.stop()


def _delays_in(replies: Mapping[int, CellResult]) -> list[Delay] | None:
    for reply in replies.values():
        if reply.delays is not None:
            return list(reply.delays)
    return None


def _do_locations_matter(replies: Mapping[int, CellResult]) -> bool:
    """Whether the backend pairs programs by their source lines. Without any reply, assume so."""
    return not replies or any(reply.locations_matter for reply in replies.values())
