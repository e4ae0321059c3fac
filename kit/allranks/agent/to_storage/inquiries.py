"""Get the values that say why the ranks diverged into a recorded job's trace.

The agent that judges the job posts the verdict's questions at the meeting place, and each agent answers for its rank.
But a job may end before anybody asks. So an agent also has all possible questions answered when its rank pauses in a
call, and when it dies. A rank does that by itself before MPI_Finalize.
"""

from __future__ import annotations

import contextlib
import time

from allranks.agent.to_storage.meeting.place import MeetingPlace
from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.watch import RankWatch
from allranks.protocol.agent import ReadVariables
from allranks.protocol.channel import CLOSED, Channel
from allranks.protocol.posts import Inquiry
from allranks.protocol.rank import RECORDED_CELL, OrderDone
from allranks.rank.variables.answers import answer, possible_questions
from allranks.rank.variables.history import HistoryReader
from allranks.trace.entries.variables import Reading, Variables

_UNASKED = 1  # the id of the orders that no inquiry has caused


class Inquiries:
    """One agent's part in this. Nothing here waits for the rank, which may be frozen."""

    def __init__(self, rank: Channel, watch: RankWatch, milestones: Milestones, history_fd: int) -> None:
        self._rank, self._watch, self._milestones = rank, watch, milestones
        self._history = HistoryReader(history_fd)
        self._seen: dict[Inquiry, float] = {}  # with the time at which each was first seen
        self._paused_at: tuple[int, bool] | None = None  # the rank's progress when last told to answer unasked
        self._has_answered_unasked = False
        self._has_answered_at_death = False
        self.is_rank_leaving = False

    # Posted questions

    def ask(self, meeting: MeetingPlace, inquiry: Inquiry) -> float:
        """Post an inquiry unless another agent has, and give all agents a fixed time to answer.

        Returns when that time was over, on the monotonic clock. A trace that was read earlier may lack answers.
        """
        if inquiry not in self._seen:
            with contextlib.suppress(OSError):  # the verdict then lacks the values
                meeting.posts.add(inquiry)
        answered_at = self._seen.get(inquiry, time.monotonic()) + meeting.answer_seconds
        time.sleep(max(0.0, answered_at - time.monotonic()))
        return answered_at

    def ask_nccl(self, meeting: MeetingPlace) -> bool:
        """Ask NCCL's RAS service in our own rank, and wait until the job's trace has its answer. False without one."""
        if not self._watch.ask_nccl():
            return False
        time.sleep(meeting.answer_seconds)
        return True

    def answer_once(self, inquiry: Inquiry, rank: int) -> None:
        """Answer an inquiry that was posted, unless another agent has posted the same before."""
        if inquiry not in self._seen:
            self._seen[inquiry] = time.monotonic()
            self._answer(inquiry, rank)

    def _answer(self, inquiry: Inquiry, rank: int) -> None:
        """Answer from the history, and let the rank replace that by a fuller answer if it still is in its call."""
        if call := inquiry.call_of(rank):
            scopes = self._history.scopes_at(call.start)
            if scopes and scopes[0].line == call.line:
                readings = tuple(answer(inquiry.questions, scopes))
                is_useful = _reads_a_condition(readings)
                if is_useful or not self._milestones.has_reached_mpi_finalize:  # by then it has answered by itself
                    self._watch.status.add(Variables(RECORDED_CELL, readings, call=call.start))
                if is_useful and call.is_past:
                    return
        self._order(ReadVariables(RECORDED_CELL, inquiry.questions))

    def _order(self, order: ReadVariables) -> None:
        milestones, watch = self._milestones, self._watch
        is_gone = self.is_rank_leaving or milestones.has_reached_mpi_finalize or watch.dead
        if milestones.identity and not (is_gone or watch.stopped):
            with contextlib.suppress(*CLOSED):
                self._rank.send(order)

    # Answers that nobody has asked for

    def at_pause(self) -> None:
        """Have the rank answer all that could be asked, once in each pause."""
        progress = self._progress()
        if progress != self._paused_at:
            self._paused_at = progress
            self._order(ReadVariables(RECORDED_CELL, None, id=_UNASKED))

    def _progress(self) -> tuple[int, bool]:
        """Return the number of records, and whether the script has ended. It may do that without a further call."""
        return self._watch.tail.progress(), self._milestones.is_exiting

    def hear(self, done: OrderDone) -> None:
        if done.id == _UNASKED:
            self._has_answered_unasked = True

    def withdraw_outdated(self) -> None:
        """Take back the answers of a pause after which the rank went on."""
        if not self._has_answered_unasked or self._progress() == self._paused_at:
            return
        self._has_answered_unasked = False
        if not self._milestones.has_reached_mpi_finalize:  # it has answered anew
            self._watch.status.add(Variables(RECORDED_CELL, (), unasked=True))

    def at_death(self) -> bool:
        """Answer for a rank that was cut short, from its last call. Returns whether that added to the trace."""
        if self._has_answered_at_death:
            return True
        milestones = self._milestones
        has_finished = milestones.is_exiting and not milestones.has_raised
        if has_finished or milestones.has_reached_mpi_finalize or self._has_answered_unasked:
            return False
        now = time.time_ns()
        scopes = self._history.scopes_at(now)
        if scopes:
            readings = tuple(answer(possible_questions(scopes), scopes))
            self._watch.status.add(Variables(RECORDED_CELL, readings, unasked=True, call=now))
            self._has_answered_at_death = True
        return self._has_answered_at_death


def _reads_a_condition(readings: tuple[Reading, ...]) -> bool:
    """Whether some condition that was asked for, if any, could be read. The history lacks such as `comm.rank`."""
    conditions = [reading for reading in readings if reading.question.expression]
    return not conditions or any(reading.values for reading in conditions)
