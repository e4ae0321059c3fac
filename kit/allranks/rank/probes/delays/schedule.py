"""What a run's seed decides: the ranks' hash seeds, which rank is late, and where and by how much.

A rank cannot know how long its program is, so the delays are shared out beforehand. The rank numbers the moments at
which it could be late, in several series. Each series is cut into ranges that grow, and each range gets one delay.
So early moments cannot use up the total, and a line that runs once after a long loop still has a low number.
"""

from __future__ import annotations

import enum
import linecache
from typing import NamedTuple

from allranks.trace.records import digest

SHORTEST_SECONDS, LONGEST_SECONDS = 0.2, 0.4
MOST_SECONDS_BEHIND = 0.5  # of all delays between two of the rank's communications

# A prime, so that successive runs take the ranks in turn, and each rank the moments of a range.
_SEED_STEP = 1_000_003


class Moment(enum.Enum):
    """The values are words for the user."""

    START = "at the start"
    CALL = "after the call"
    SEND = "before the send"
    FILE = "before the file access"


class MomentSeries(NamedTuple):
    moment: Moment
    is_first_visit: bool  # of a line, with the lines that called it


# The first few lines that use files go by their code, in every second turn. Their numbers depend on what the last
# run has left behind, as in `if exists(path): remove(path)`, so by number a run would not repeat.
_NEW_FILE_LINES, _FILE_LINES = MomentSeries(Moment.FILE, True), 8

_WIDTHS = {
    MomentSeries(Moment.START, True): (2,),
    MomentSeries(Moment.CALL, True): (2, 2, 4, 5, 20, 100),
    MomentSeries(Moment.CALL, False): (4, 10, 50, 300, 3000),
    MomentSeries(Moment.SEND, True): (2, 3, 10),
    MomentSeries(Moment.SEND, False): (5, 50),
    _NEW_FILE_LINES: (5, 10, 50),
    MomentSeries(Moment.FILE, False): (5, 50),
}

TOTAL_SECONDS = LONGEST_SECONDS * (_FILE_LINES + sum(map(len, _WIDTHS.values())))


def seed_of_run(first_seed: int, run: int) -> int:
    """The seed of one of several runs, which count from 0."""
    return first_seed + run * _SEED_STEP


def hash_seed(seed: int, rank: int) -> int:
    """A value for PYTHONHASHSEED, which no two ranks share."""
    return (digest(seed) + rank) % 2**32


def late_rank(seed: int, size: int) -> int:
    """The rank that gets the delays. It is only one, since delays on several could cancel out."""
    return seed % size


class DelaySchedule:
    """The delays of a run's late rank. Its turn counts the times that it has been the late one."""

    def __init__(self, seed: int, size: int) -> None:
        self._seed = seed
        self._turn, rank = divmod(seed, size)
        self._chosen: set[tuple[MomentSeries, int]] = set()
        for series, widths in _WIDTHS.items():
            start = 0
            if series == _NEW_FILE_LINES:
                start = _FILE_LINES
            for width in widths:
                offset = digest(series.moment.name, series.is_first_visit, start, rank)
                self._chosen.add((series, start + (self._turn + offset) % width))
                start += width

    def seconds(self, series: MomentSeries, number: int, line: tuple[str, int] | None = None) -> float:
        """The delay at the moment with this number in its series, from 0. `line` is the user's file and line."""
        if series == _NEW_FILE_LINES and number < _FILE_LINES and line:
            code = linecache.getline(*line).strip()
            if (self._turn + digest(code)) % 2:
                return self._length(code)
        elif (series, number) in self._chosen:
            return self._length(series.moment.name, series.is_first_visit, number)
        return 0.0

    def _length(self, *place: object) -> float:
        share = digest(self._seed, place) % 1000 / 1000
        return SHORTEST_SECONDS + share * (LONGEST_SECONDS - SHORTEST_SECONDS)
