"""Write the rank's last state to its own log, where no other agent can see its trace.

That covers what no meeting can: a death, a frozen rank, a lost coordinator, MPI, a job that never formed, SIGTERM.
An MPI rank that ends well writes one too, since only the sums of all ranks together show a delay.
"""

from __future__ import annotations

import time
from typing import NamedTuple

from allranks.agent.to_storage.inquiries import Inquiries
from allranks.agent.to_storage.meeting.choice import Meetings
from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.standing import Standing
from allranks.agent.to_storage.stderr import tell_user, write_lines
from allranks.agent.watch import RankWatch
from allranks.protocol.rank import StartRecording
from allranks.trace.last_state import lines
from allranks.trace.last_state.abridging import MOST_RECORDS, abridge
from allranks.trace.records import digest
from allranks.trace.writing.latest import latest_files
from allranks.verbose import tolerate

_LAG_SECONDS = 1.5  # after the timeout, for the stacks and the answers that are taken then
_TERMINATED_SECONDS = 2.0  # of quiet after SIGTERM; SIGKILL may follow at any moment, and take the agent too
_FROZEN_SECONDS = 30.0  # JAX ends the job once a rank has sent no heartbeat for 100
_UNAWAITED = 3  # timeouts, for a rank in its own code: it may be at work while nobody waits for it
_MOST_JOURNAL_BYTES = 8 << 20
_HOW_TO_READ = "For the verdict, give the logs of all hosts to `allranks report`. It reads these lines:"
_HOW_TO_READ_DELAYS = "To see whether one held the job up, give the logs of all hosts to `allranks report`. It reads:"
_LEAST_TIMED_SECONDS = 3.0
_RECORDS_AT_END = 16


class Membership(NamedTuple):
    job: str
    rank: int
    size: int


class LastStates:
    """Decides when to write a state, and takes it back if the rank goes on. Only the agent's main thread may use it.

    A pause that has ended doubles the patience, so that a healthy job with long pauses soon says nothing.
    """

    def __init__(
        self,
        options: StartRecording,
        watch: RankWatch,
        milestones: Milestones,
        meetings: Meetings,
        inquiries: Inquiries,
    ) -> None:
        self._options, self._watch, self._milestones = options, watch, milestones
        self._meetings, self._inquiries = meetings, inquiries
        self._written: Membership | None = None  # while a state stands
        self._written_for = 0.0  # the start of the pause that it tells of
        self._stamp = 0
        self._longest_pause = 0.0
        self._is_final = False
        self._abort_due = 0.0
        self.tells_of_failure = False  # a state was written for the rank's own death or error

    def update(self, active_at: float, *, is_waiting: bool, is_terminated: bool, has_verdict: bool) -> None:
        """Write what is due. `active_at` is when the rank last moved, on the monotonic clock."""
        if self._is_final:
            return
        if self._has_failed():
            self.write_final(active_at)
            self.tells_of_failure = self._written is not None and not is_terminated
            return
        if self._inquiries.is_rank_leaving and self._has_unjudged_timing():
            self._write_timing()
            return
        if self._written and active_at != self._written_for and not self._watch.dead:
            self._take_back(pause=active_at - self._written_for)
        if self._written or self._watch.dead or self._milestones.has_left_job:
            return
        quiet = time.monotonic() - active_at
        can_be_asked = self._meetings.can_call_all and not self._watch.stopped
        has_timed_out = quiet >= self._patience(is_waiting) and not can_be_asked
        may_be_killed = is_terminated and quiet >= max(_TERMINATED_SECONDS, 2 * self._longest_pause)
        hangs_on = has_verdict and not self._options.abort  # else the state is written when the job is ended
        if has_timed_out or may_be_killed or hangs_on:
            self._write(active_at)

    def write_final(self, active_at: float) -> None:
        """Write the state of a rank that has failed, or is about to be ended."""
        if not self._is_final:
            self._is_final = True
            self._write(active_at)

    def _has_failed(self) -> bool:
        """Whether the process has died, or is about to end with an error."""
        if self._inquiries.is_rank_leaving:
            return self._milestones.has_raised or self._milestones.has_ended_itself
        return self._watch.dead and not self._milestones.has_left_job

    def _patience(self, is_waiting: bool) -> float:
        seconds, milestones = self._options.timeout, self._milestones
        if self._watch.stopped:
            seconds = min(seconds, _FROZEN_SECONDS)
        elif not (is_waiting or milestones.has_raised or milestones.is_in_last_barrier):
            seconds *= _UNAWAITED
        return max(seconds, 2 * self._longest_pause) + _LAG_SECONDS

    def _write(self, active_at: float) -> None:
        member = self._membership()
        if member is None or self._meetings.is_seen_by_all():
            return
        self._written, self._written_for = member, active_at
        with tolerate("write the last state", Exception):
            if self._watch.dead:
                self._inquiries.at_death()
            files = latest_files(self._watch.fds, MOST_RECORDS, _MOST_JOURNAL_BYTES)
            standing = Standing(files, self._watch.stopped)
            if self._options.is_pool_worker and standing.was_killed_idle:  # which is how its work ends
                self._written = None
                return
            tell_user(f"rank {member.rank} of {member.size} {standing.in_words()}. {_HOW_TO_READ}")
            self._write_state(member, files)

    def _has_unjudged_timing(self) -> bool:
        """Whether the rank has run for long enough to have held others up, and no agent can tell whether it has."""
        timing = self._watch.timekeeper.latest
        if timing is None or timing.seconds < _LEAST_TIMED_SECONDS or self._meetings.can_call_all:
            return False
        self._meetings.look_for_other_folders()
        meeting = self._meetings.current()
        return meeting is not None and meeting.is_one_of_several

    def _write_timing(self) -> None:
        """Write a short state of a rank that has ended well."""
        self._is_final = True
        member = self._membership()
        if member is None:
            return
        with tolerate("write the last state", Exception):
            files = latest_files(self._watch.fds, _RECORDS_AT_END, _MOST_JOURNAL_BYTES)
            tell_user(f"rank {member.rank} of {member.size} has ended. {_HOW_TO_READ_DELAYS}")
            self._write_state(member, files)

    def _write_state(self, member: Membership, files: dict[str, bytes]) -> None:
        state = abridge(files, member.size, self._watch.timekeeper.latest)
        write_lines(self._lines(member, state.pack()))

    def _take_back(self, pause: float) -> None:
        assert self._written
        [line] = self._lines(self._written, b"")
        tell_user(f"rank {self._written.rank} goes on, so its last state no longer holds. {line}")
        self._written = None
        self._longest_pause = max(self._longest_pause, pause)

    def _lines(self, member: Membership, packed: bytes) -> list[str]:
        self._stamp = max(self._stamp + 1, int(time.time()))
        return lines.to_lines(lines.StateName(member.job, member.rank, self._stamp), packed)

    def _membership(self) -> Membership | None:
        """None for a process that has no peers, or may have none."""
        identity, launch = self._milestones.identity, self._options.launch
        if identity:
            name, rank, size = identity.run or f"{launch} {identity.size}", identity.rank, identity.size
        else:
            unfinished = [join for join in self._milestones.joins.values() if join.state != "done"]
            if not unfinished:
                return None
            join = unfinished[-1]
            name, rank, size = launch, join.rank or 0, join.size or 0
            if join.launcher:
                rank, size = join.launcher.rank, max(size, join.launcher.size)
        if not 0 <= rank < size or size == 1:
            return None
        return Membership(f"{digest(name):016x}"[-8:], rank, size)

    # Ending a job that nobody can judge

    def calls_for_abort(self, active_at: float) -> bool:
        """Whether `--abort` should end the job though it has no verdict. Ask this only while the rank waits.

        It must have waited for so long that every other rank has written its state. And since it cannot see whether
        those are at work with each other, they must need it for that.
        """
        now = time.monotonic()
        patience = self._patience(is_waiting=False) + _LAG_SECONDS
        if not self._options.abort or not self._written or self._watch.stopped:
            return False
        if now < max(active_at + patience, self._abort_due):
            return False
        is_first_look = self._abort_due < active_at
        self._abort_due = now + self._options.timeout
        unseen = self._meetings.ranks_out_of_sight(self._written.size)
        if not unseen:
            return False
        standing = Standing(latest_files(self._watch.fds, MOST_RECORDS, _MOST_JOURNAL_BYTES), is_stopped=False)
        waited = f"rank {self._written.rank} has waited for {now - active_at:.0f} s"
        if unseen == 1 or standing.holds_up_all(self._written.size):
            tell_user(f"{waited}, and --abort ends the job.")
            return True
        if is_first_look:
            tell_user(f"{waited}. --abort does not end the job, since ranks on other hosts may be at work.")
        return False
