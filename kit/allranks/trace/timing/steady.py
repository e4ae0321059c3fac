"""Pick the rounds of the steady run: those within a loop, from its second pass on.

That leaves out the start-up and the tail of a job, whose calls come only once, and needs no guess at their lengths.
"""

from __future__ import annotations

import numpy as np

from allranks.trace.timing.rounds import MOST_CALLS, Rounds

_NEVER = np.iinfo(np.int64).max


class SteadyRun:
    """A round is steady if its call has come before. One with a new call is too, once the loop around it goes on."""

    def __init__(self) -> None:
        self._has_come = np.zeros(MOST_CALLS, bool)  # by the call's number
        self._repeated_at = np.full(MOST_CALLS, _NEVER)
        self.undecided: Rounds | None = None

    @property
    def repeated_calls(self) -> list[int]:
        return list(np.flatnonzero(self._repeated_at < _NEVER).tolist())

    def pick(self, rounds: Rounds) -> Rounds:
        """Return those of these rounds, and of the undecided earlier ones, that are known to be steady."""
        is_first = self._first_calls(rounds)
        if self.undecided:
            is_first = np.concatenate([np.ones(len(self.undecided), bool), is_first])
            rounds = self.undecided + rounds
        if not is_first.any():
            return rounds
        oldest_loop_ahead = np.minimum.accumulate(self._repeated_at[rounds.call][::-1])[::-1]
        is_steady = ~is_first | (oldest_loop_ahead <= rounds.began)
        self.undecided = rounds[~is_steady & (self._repeated_at.min() <= rounds.began)]
        return rounds[is_steady]

    def _first_calls(self, rounds: Rounds) -> np.ndarray:
        """Mark the rounds whose call is new, and note when each call comes a second time."""
        is_first = np.zeros(len(rounds), bool)
        is_present = np.bincount(rounds.call, minlength=MOST_CALLS) > 0
        for call in np.flatnonzero(is_present & (self._repeated_at == _NEVER)):
            rows = np.flatnonzero(rounds.call == call)
            if not self._has_come[call]:
                self._has_come[call] = is_first[rows[0]] = True
                rows = rows[1:]
            if len(rows):
                self._repeated_at[call] = rounds.ended[rows[0]]
        return is_first
