"""Put the note on a slow rank into the job's log.

No rank can tell by itself that it is the slow one. So each agent posts its sums now and then, and one judges them. That
takes neither a roll call nor the ranks' records.
"""

from __future__ import annotations

import linecache
import math
import threading
import time
from typing import TYPE_CHECKING

import msgspec

from allranks.agent.timing.timekeeper import Timekeeper
from allranks.agent.to_storage.meeting.choice import Meetings
from allranks.agent.to_storage.meeting.place import MeetingPlace
from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.notes import MUCH_MORE, as_notes
from allranks.errors import AllranksError
from allranks.rank.probes import frames
from allranks.trace.entries.timing import LEAST_RUN_SECONDS, SampledTime, Timing
from allranks.trace.json_text import from_json, to_json
from allranks.trace.timing.stored import brief_timing
from allranks.verbose import tolerate

if TYPE_CHECKING:
    from allranks.diagnosis.delays.table import Holdup

_SUMS, _ENDED, _JUDGE, _TOLD = ".delays", ".delays-ended", ".delays-judge", ".delays-told"
_TICK_SECONDS = 1.0
_FIRST_AGE, _AGE_RATIO, _LONGEST_PAUSE = 5.0, 1.5, 600.0  # of the steady run, at the posts
_LEAST_LAG_SECONDS = 1.0  # in which the others have posted too
_MOST_RANKS_AT_END = 64  # in a larger job, each would look for too many others
_HOLD_SECONDS = 5.0


class _RankSums(msgspec.Struct):
    host: str
    timing: Timing


class _Told(msgspec.Struct):
    """What the log holds."""

    notes: int = 0
    shares: dict[int, float] = {}  # of the run, by the rank to which it was put down


class DelayNotes:
    """`run` needs a thread of its own. The other methods are for the one that copies the trace, and are quick."""

    def __init__(self, meetings: Meetings, milestones: Milestones, timekeeper: Timekeeper) -> None:
        self._meetings, self._milestones, self._timekeeper = meetings, milestones, timekeeper
        self._next_age = _FIRST_AGE
        self._is_leaving = threading.Event()
        self._held_at = -math.inf
        self._is_done = False
        self._posted: Timing | None = None

    def hold_rank(self) -> None:
        """Begin the last look, for which the rank waits, if it has run for long enough."""
        timing = self._timekeeper.latest
        if timing and timing.seconds >= LEAST_RUN_SECONDS and not self._is_leaving.is_set():
            self._held_at = time.monotonic()
            self._is_leaving.set()

    @property
    def may_release_rank(self) -> bool:
        return self._is_done or time.monotonic() - self._held_at >= _HOLD_SECONDS

    def run(self) -> None:
        while not self._is_leaving.wait(self._seconds_to_next_post()):
            if self._seconds_to_next_post() <= 0:
                with tolerate("look for a slow rank", OSError, AllranksError, Exception):
                    self._look_on_the_way()
        with tolerate("look for a slow rank", OSError, AllranksError, Exception):
            self._look_at_end()
        self._is_done = True

    def _seconds_to_next_post(self) -> float:
        """All ranks count from the start of the steady run, so their sums cover the same time without one clock."""
        timing = self._timekeeper.latest
        if timing is None:
            return _TICK_SECONDS
        return self._next_age - (time.time_ns() - timing.began) / 1e9

    def _look_on_the_way(self) -> None:
        while self._seconds_to_next_post() <= 0:
            self._next_age = min(self._next_age * _AGE_RATIO, self._next_age + _LONGEST_PAUSE)
        meeting = self._meetings.current()
        has_gone_on = self._timekeeper.latest != self._posted
        if meeting is None or not has_gone_on or not self._post(meeting):
            return
        mark = b"%d" % meeting.rank
        if meeting.board.first(_JUDGE, mark) != mark:
            return
        self._is_leaving.wait(max(_LEAST_LAG_SECONDS, meeting.poll_seconds))
        _judge(meeting)

    def _look_at_end(self) -> None:
        """Whoever ends last finds that all have, so that none needs to wait for another."""
        meeting = self._meetings.current()
        if meeting is None or meeting.size > _MOST_RANKS_AT_END or not self._post(meeting):
            return
        meeting.board.post(f"{_ENDED}/{meeting.rank}", b"")
        if len((meeting.board.folder / _ENDED).list().files) >= meeting.size:
            _judge(meeting)

    def _post(self, meeting: MeetingPlace) -> bool:
        timing, identity = self._timekeeper.refresh(), self._milestones.identity
        if timing is None or identity is None:
            return False
        sums = _RankSums(identity.host, brief_timing(timing))
        meeting.board.post(f"{_SUMS}/{meeting.rank}", to_json(sums))
        self._posted = timing
        return True


def _judge(meeting: MeetingPlace) -> None:
    from allranks.diagnosis.delays.judgement import judge_timings

    timings, hosts = {}, {}
    ranks, board = range(meeting.size), meeting.board
    notices = board.folder.storage.map(board.read, [f"{_SUMS}/{rank}" for rank in ranks])
    for rank, data in enumerate(notices):
        with tolerate("read another rank's sums", ValueError):
            if data:
                sums = from_json(data, _RankSums)
                timings[rank], hosts[rank] = _with_code(sums.timing), sums.host
    delays = judge_timings(timings, hosts, missing=set(ranks) - timings.keys())
    if notable := [holdup for holdup in delays.holdups if holdup.is_notable]:
        _tell_if_new(meeting, notable, hosts)


def _tell_if_new(meeting: MeetingPlace, holdups: list[Holdup], hosts: dict[int, str]) -> None:
    """Tell of those that name another rank than before, or have become much larger."""
    from allranks.diagnosis.delays.wording import note_on
    from allranks.diagnosis.faults import MOST_NOTES

    told = _Told()
    with tolerate("read which delays were told", msgspec.DecodeError):
        told = msgspec.json.decode(meeting.board.read(_TOLD) or b"{}", type=_Told)
    for holdup in holdups[:MOST_NOTES]:
        if holdup.share < MUCH_MORE * told.shares.get(next(iter(holdup.ranks)), 0.0):
            continue
        told.notes += 1
        told.shares.update(dict.fromkeys(holdup.ranks, holdup.share))
        meeting.board.post(_TOLD, msgspec.json.encode(told))
        meeting.tell(f"delays-{told.notes}", as_notes([note_on(holdup, hosts)]))


def _with_code(timing: Timing) -> Timing:
    """Quote the lines from this host's copy of the program, since a notice has none."""
    replace = msgspec.structs.replace
    sampled: list[SampledTime] = []
    for each in timing.sampled:
        frame = each.spot.frame
        if frame and frame.file in linecache.cache and frames.is_users(frame.file):
            frame = replace(frame, code=linecache.getline(frame.file, frame.line).rstrip())
        sampled.append(replace(each, spot=replace(each.spot, frame=frame)))
    return replace(timing, sampled=tuple(sampled))
