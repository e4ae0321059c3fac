"""Gather one agent's suspicions, and have the job judged when `timing.suspicions` says so."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from allranks.agent.to_storage.lookout import symptoms
from allranks.agent.to_storage.lookout.comparison import FactComparison
from allranks.agent.to_storage.lookout.facts import facts_in
from allranks.agent.to_storage.lookout.memory import Growing, MemorySymptoms
from allranks.agent.to_storage.lookout.pairs import PairFacts
from allranks.agent.to_storage.lookout.speaker import Said, Speaker
from allranks.agent.to_storage.lookout.turns import await_judgement
from allranks.agent.to_storage.meeting.choice import Meetings
from allranks.agent.to_storage.meeting.place import MeetingPlace
from allranks.agent.to_storage.milestones import Milestones
from allranks.diagnosis.timing.suspicions import Backoff, backed_off, comparison_period, is_judgement_due
from allranks.errors import AllranksError
from allranks.trace.changes import Change
from allranks.verbose import tolerate

_IDLE_SECONDS = 2.0  # between two looks, if no changes come in to prompt one
_TICK_SECONDS = 0.1  # for a meeting to be chosen, while the rank waits for the last look
_LAST_LOOKS_PER_SECOND = 2000  # of all agents together
_HASTE = 10  # by so much an agent looks at the board more often while its rank waits for it
_NOTICE_SECONDS = 2.0  # for which a rank's end is held for the facts of a peer that is not ending
_JUDGEMENT_SECONDS = 9.0  # and for a judgement; the rank itself gives up after 10


class Lookout:
    """`run` needs a thread of its own. The other methods are for the one that copies the trace, and are quick."""

    def __init__(self, meetings: Meetings, milestones: Milestones, speaker: Speaker) -> None:
        self._meetings, self._milestones, self._speaker = meetings, milestones, speaker
        self._symptoms, self._pairs, self._comparison = symptoms.Symptoms(), PairFacts(), FactComparison()
        self._memory = MemorySymptoms()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._suspicions: set[Hashable] = set()  # symptoms, and the subjects of facts that differ
        self._backoffs: dict[Hashable, Backoff] = {}
        self._said_alone = Said()
        self._began_at = time.monotonic()
        self._compared_at = -math.inf
        self._is_comparing = False
        self._is_judging = False  # or waiting for another agent that does
        self._is_leaving = False
        self._held_at = 0.0

    def read(self, changes: Sequence[Change]) -> None:
        """Take in the latest changes of the rank's files."""
        self._suspect(self._symptoms.read(changes))
        self._suspect(self._memory.read(changes))
        identity = self._milestones.identity
        if identity and identity.size > 1:
            facts = list(facts_in(changes))
            self._comparison.add(facts, list(self._pairs.read(changes, identity.rank)), identity.size)
            if facts:  # a program may go on after it has left its job, and join another
                self._is_leaving = False
        self._wake.set()

    def hold_rank(self, *, has_open_requests: bool) -> None:
        """Begin the last look. The rank waits for it, since its agent and JAX's store end with it."""
        self._suspect(self._symptoms.at_end(has_open_requests=has_open_requests))
        self._suspect(self._memory.at_end())
        self._is_leaving, self._held_at = True, time.monotonic()
        self._wake.set()

    @property
    def may_release_rank(self) -> bool:
        held = time.monotonic() - self._held_at
        # In the order in which the other thread works, so that a suspicion cannot slip between two of these looks.
        is_settled = self._comparison.is_settled and not self._is_comparing
        if self._suspicions or self._is_judging:
            return held >= _JUDGEMENT_SECONDS
        return is_settled or held >= _NOTICE_SECONDS

    def run(self) -> None:
        while True:
            self._wake.wait(self._seconds_to_next_look())
            self._wake.clear()
            with tolerate("look out for faults", OSError, AllranksError, MemoryError, Exception):
                self._look()

    def _seconds_to_next_look(self) -> float:
        """The pause between two looks. Ranks mostly end together, so at the end it begins short, and then grows."""
        if not self._is_leaving:
            return _IDLE_SECONDS
        meeting = self._meetings.current()
        if meeting is None:
            return _TICK_SECONDS
        held = time.monotonic() - self._held_at
        return min(max(held / 2, meeting.size / _LAST_LOOKS_PER_SECOND), _pause(meeting))

    def _look(self) -> None:
        if self._milestones.identity is None:
            self._look_alone()
        elif meeting := self._meetings.current():
            self._look_together(meeting)

    def _look_together(self, meeting: MeetingPlace) -> None:
        self._compare_if_due(meeting)
        with self._lock:
            suspicions = set(self._suspicions)
        if not is_judgement_due(suspicions, self._backoffs, time.monotonic(), is_leaving=self._is_leaving):
            return
        with self._dealing_with(suspicions):
            judge = functools.partial(self._speaker.speak, meeting)
            await_judgement(meeting.board, judge, functools.partial(_are_answered, suspicions), _pause(meeting))

    def _look_alone(self) -> None:
        with self._lock:
            suspicions = set(self._suspicions)
        with self._dealing_with(suspicions):
            if any(_lacks_its_note(each, self._said_alone) for each in suspicions):
                self._said_alone = self._speaker.speak_alone(self._said_alone)

    def _compare_if_due(self, meeting: MeetingPlace) -> None:
        now = time.monotonic()
        period = comparison_period(meeting.poll_seconds, now - self._began_at, is_in_bucket=meeting.board.is_in_bucket)
        if now - self._compared_at < period and not self._is_leaving:
            return
        self._compared_at, self._is_comparing = now, True
        try:
            self._suspect(self._comparison.compare(meeting.board, period, is_last=self._is_leaving))
        finally:
            self._is_comparing = False

    def _suspect(self, suspicions: Iterable[Hashable]) -> None:
        for each in suspicions:
            with self._lock:
                self._suspicions.add(each)

    @contextlib.contextmanager
    def _dealing_with(self, suspicions: set[Hashable]) -> Iterator[None]:
        """Count these suspicions as judged, also if that fails. Those that are raised meanwhile stay open."""
        self._is_judging = bool(suspicions)
        with self._lock:
            self._suspicions -= suspicions
        try:
            yield
        finally:
            self._backoffs = backed_off(suspicions, self._backoffs, time.monotonic())
            self._is_judging = False


def _pause(meeting: MeetingPlace) -> float:
    """The seconds between two looks at the board, while something is waited for."""
    return min(meeting.poll_seconds / _HASTE, 1.0)


def _are_answered(suspicions: Collection[Hashable], said: Said) -> bool:
    """Whether the log has all that these could lead to. After a finding, all else is taken for its effect."""
    if any(_lacks_its_note(each, said) for each in suspicions):
        return False
    return said.finding or all(each == symptoms.NAN or isinstance(each, Growing) for each in suspicions)


def _lacks_its_note(suspicion: Hashable, said: Said) -> bool:
    if isinstance(suspicion, Growing):
        return said.is_news(suspicion)
    return suspicion == symptoms.NAN and not said.nan_note
