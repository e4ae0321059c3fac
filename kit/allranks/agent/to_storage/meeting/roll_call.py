"""Meet in a store that does not hold the traces: when a judge calls, each agent publishes the end of its rank's.

The store holds one state for each rank at most, and a job that never stands still publishes none. Anybody who reaches
JAX's store can read it and write to it. So states are redacted, and nothing that is read here is trusted.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import linecache
import math
import re
import socket
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from allranks.agent.to_storage.meeting.place import MeetingPlace, timeline_hint
from allranks.agent.to_storage.noticeboard import Noticeboard
from allranks.errors import AllranksError
from allranks.protocol.key_values import MARKS, mark_name
from allranks.protocol.posts import Conclusion, Inquiry, Post, RollCall
from allranks.protocol.rank import RECORDED_CELL
from allranks.source.structure import parse
from allranks.trace import records, snapshots
from allranks.trace.entries.cells import Begin
from allranks.trace.entries.process import Death, Stop
from allranks.trace.entries.variables import Question
from allranks.trace.redaction import redact_files, redact_source
from allranks.trace.storage.interface import Location
from allranks.trace.writing.latest import latest_files
from allranks.trace.writing.live import JOURNAL_LIMIT, encode
from allranks.verbose import tolerate

if TYPE_CHECKING:
    from allranks.trace.cell import Cell
    from allranks.trace.reading.run import Run

_STATES = ".states"
_MARK = re.compile(r"([0-9]{1,6})-([0-9]{1,9})")
_GRACE_SECONDS = 5.0  # for an agent to reach the store and to publish, once it looks
_ANSWER_SECONDS = 1.0  # for a rank to answer an inquiry
_MISSED_POSTS = 3  # after which several ranks that do not answer count as standing still
_SILENT = (
    "it does not answer: it may be dead or frozen, or hold the GIL. "
    "Its agent tells which in its own log, so give the logs of all hosts to `allranks report`"
)


class PollingPace(NamedTuple):
    """The seconds between two looks at the board."""

    running: float
    stuck: float  # once the rank has stood still for the timeout
    timeout: float
    young: float = math.inf  # at the start of the job, where most faults that do not hang begin

    def running_at(self, age: float) -> float:
        return min(self.running, max(self.young, age / 10))

    def at(self, quiet: float, age: float) -> float:
        if quiet < self.timeout:
            return self.running_at(age)
        return min(self.running_at(age), max(self.stuck, quiet / 100))


class RollCallMeeting(MeetingPlace):
    """A meeting in `folder` of a store.

    Args:
        folder: Where the notices and states go.
        rank: Our own.
        size: The job's.
        fds: The descriptors of our rank's files, by name.
        pace: How often to look for posts.
        own_folder: Returns the folder to which our trace is copied, if any. It may hold those of other ranks too.
    """

    def __init__(
        self,
        folder: Location,
        rank: int,
        size: int,
        fds: Mapping[str, int],
        pace: PollingPace,
        own_folder: Callable[[], Location | None],
    ) -> None:
        super().__init__(Noticeboard(folder / ".board"), rank, size)
        self._folder, self._fds, self._pace, self._own_folder = folder, fds, pace, own_folder
        self.poll_seconds, self.notice_seconds = pace.running_at(0), pace.stuck
        self.answer_seconds = 0.0  # each agent answers an inquiry before the call that follows it
        self._polled_at = -math.inf
        self._reached_at = self._began_at = time.monotonic()
        self._called = 0  # the number of the last roll call
        self._answered = 0
        self._may_silent_ranks_be_busy = False
        self._is_marked = False
        self._is_aborted = False

    @property
    def hint(self) -> str:
        folder = self._own_folder()
        if folder and not folder.storage.changes_in_place:
            return timeline_hint(folder)
        return "For the timeline, collect the folders of all hosts: allranks report FOLDER... --html report.html"

    @property
    def is_in_reach(self) -> bool:
        """Whether the store has answered lately. A healthy rank may hold its GIL for a while."""
        return time.monotonic() - self._reached_at < max(self._patience, self._pace.timeout)

    @property
    def _patience(self) -> float:
        """The seconds in which an agent that can reach the store has done so."""
        return 2 * self._pace.running + _GRACE_SECONDS

    # Every agent's part

    def news(self, quiet: float) -> Iterator[Post]:
        age = time.monotonic() - self._began_at
        self.poll_seconds = self._pace.running_at(age)
        if self.size == 1 or time.monotonic() - self._polled_at < self._pace.at(quiet, age):
            return
        self._polled_at = time.monotonic()
        if not self._is_marked:
            self._mark(self._answered)
        for number, post in self.posts.read_new():
            yield from self._take_in(number, post)
        if self._called > self._answered:
            self._state_of(self.rank).put(snapshots.pack(self._latest_files()))
            self._mark(self._called)
        self._reached_at = time.monotonic()

    def _take_in(self, number: int, post: Post) -> Iterator[Post]:
        match post:
            case Inquiry():
                yield Inquiry(tuple(filter(_is_from_the_program, post.questions)), post.calls)
                time.sleep(_ANSWER_SECONDS)
            case RollCall():
                self._called = number
                yield post
            case Conclusion():
                self._is_aborted |= post.ends_job
                yield post

    def _latest_files(self) -> dict[str, bytes]:
        """The larger the job, the less each rank publishes. With 1,024 ranks that is 512 records of each ring."""
        most_records = min(max((1 << 19) // self.size, 64), 1 << 14)
        most_journal_bytes = min(max((128 << 20) // self.size, 32 << 10), 4 << 20)
        return redact_files(latest_files(self._fds, most_records, most_journal_bytes))

    def _mark(self, answered: int) -> None:
        earlier = self._answered
        self._mark_of(self.rank, answered).put(socket.gethostname().encode())
        self._answered, self._is_marked = answered, True
        if earlier != answered:
            self._mark_of(self.rank, earlier).delete()

    def leave(self) -> None:
        """Tell the others not to wait for our answers."""
        self._mark_of(self.rank, self._answered).delete()

    def conclude(self, *, ends_job: bool) -> None:
        self._is_aborted |= ends_job
        with tolerate("post the conclusion", OSError):
            self.posts.add(Conclusion(ends_job))

    def is_aborted(self) -> bool:
        return self._is_aborted

    def _state_of(self, rank: int) -> Location:
        return self._folder / _STATES / str(rank)

    def _mark_of(self, rank: int, answered: int) -> Location:
        return self._folder / mark_name(rank, answered)

    # The judge's part

    def read_job(self) -> Cell:
        from allranks.trace.reading.run import Run

        call, marks = 0, {}
        if self.size > 1:
            call = self._call()
            marks = self._await_answers(call)
        run = Run(self.size)
        self._add_states(run, [rank for rank, answered in marks.items() if answered >= call])
        if len(run.ranks) < self.size:
            self._add_stored(run)
        self._add_own_tables(run)
        silent = {rank: answered for rank, answered in marks.items() if rank not in run.ranks}
        # Ranks that hold their GIL for a while may be at work with each other.
        self._may_silent_ranks_be_busy = len(silent) > 1 and call - max(silent.values()) < _MISSED_POSTS
        return self._cell_with_silent(run, silent)

    def _call(self) -> int:
        try:
            return self.posts.add(RollCall())
        except OSError:
            self._is_marked = False  # a store that can still be read is in reach only once it takes a write again
            raise

    def _await_answers(self, call: int) -> dict[int, int]:
        """Wait for as long as answers keep coming. Returns the last call that each rank's agent has answered."""
        deadline, most_answers = time.monotonic() + self._patience, 0
        while True:
            time.sleep(self._pace.stuck / 2)
            marks = self._marks()
            answers = sum(answered >= call for answered in marks.values())
            if answers > most_answers:
                deadline, most_answers = max(deadline, time.monotonic() + _GRACE_SECONDS), answers
            if answers == self.size or time.monotonic() > deadline:
                return marks

    def _marks(self) -> dict[int, int]:
        marks: dict[int, int] = {}
        names: Collection[str] = ()
        with contextlib.suppress(FileNotFoundError):  # no agent has come so far yet
            names = (self._folder / MARKS).list().files
        for name in names:
            match = _MARK.fullmatch(name)
            if match and int(match[1]) < self.size:
                rank = int(match[1])
                marks[rank] = max(int(match[2]), marks.get(rank, 0))
        return marks

    def _add_states(self, run: Run, ranks: Collection[int]) -> None:
        def fetch(rank: int) -> dict[str, bytes]:
            with contextlib.suppress(FileNotFoundError, snapshots.Damaged):
                return snapshots.unpack(self._state_of(rank).read())
            return {}

        for rank, files in zip(ranks, self._folder.storage.map(fetch, ranks)):
            if files:
                run.add_files(rank, files)
        if self.rank not in run.ranks:
            run.add_files(self.rank, self._latest_files())

    def _add_stored(self, run: Run) -> None:
        """Add the ranks that have not answered, but whose agents write to the same folder as we do."""
        from allranks.trace.reading.load import load_run

        folder = self._own_folder()
        if folder is None:
            return
        with tolerate("read the traces in our own folder", AllranksError):
            stored = load_run(folder)
            for rank in stored.ranks.keys() - run.ranks.keys():
                trace = stored.ranks[rank]
                was_busy = trace.schedule and not trace.schedule.is_still and not trace.all(Death)
                if was_busy or not trace.all(Begin):  # a bucket does not show where such a rank stands now
                    continue
                run.add_files(rank, stored.files_of(rank))
                run.ranks[rank].schedule = trace.schedule

    def _add_own_tables(self, run: Run) -> None:
        """Let our own sources and listings stand in for those that the others have left out or redacted."""
        run.add_files(self.rank, {records.TABLES: latest_files(self._fds, 1, JOURNAL_LIMIT)[records.TABLES]})
        sources = run.tables.sources
        originals = {}
        for text in sources.values():
            redacted = redact_source(text)
            if redacted not in (text, ""):
                originals[redacted] = text
        for file, text in sources.items():  # other hosts may have the same file in another place
            sources[file] = originals.get(text, text)

    def _cell_with_silent(self, run: Run, silent: Mapping[int, int]) -> Cell:
        """Make the cell. The `silent` ranks are known to be recorded, so their traces count as broken off."""
        status = encode(Begin(RECORDED_CELL, 0, recorded=True)) + encode(Stop(0, _SILENT))
        for rank in silent:
            run.add_files(rank, {records.STATUS: status})
        cell = run.cell(RECORDED_CELL)
        for rank, answered in silent.items():
            host = ""
            with contextlib.suppress(FileNotFoundError):  # it has answered after all
                host = self._mark_of(rank, answered).read(0, 255).decode(errors="replace")
            cell.ranks[rank] = dataclasses.replace(cell.ranks[rank], host=host, seconds_behind=self._patience)
        return cell

    def has_job_halted(self, cell: Cell | None, seconds: float) -> bool:
        from allranks.diagnosis.state.activity import seconds_without_progress

        if cell is None or self._may_silent_ranks_be_busy:
            return False
        return all(seconds_without_progress(seen) >= seconds for seen in cell.ranks.values())


def _is_from_the_program(question: Question) -> bool:
    """Whether a question's expression stands in the rank's own source. The rank evaluates it, so no other may pass."""
    if not question.expression:
        return True
    if question.file not in linecache.cache:  # the agent has put the trace's sources there
        return False
    for node in ast.walk(parse("".join(linecache.getlines(question.file)))):
        if isinstance(node, ast.expr) and node.lineno == question.line and ast.unparse(node) == question.expression:
            return True
    return False
