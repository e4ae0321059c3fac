"""Decide when to diagnose running ranks, take their stacks, show a notice, excuse a compilation, and stop.

Every loop that watches ranks asks `next_actions` at each tick, and only carries the actions out:

    actions, timers = next_actions(policy, timers, signs, clock())
    if actions.diagnose:
        outlook = outlook_of(diagnose(cell), unfinished)
        actions, timers = next_actions(policy, timers, signs, clock(), outlook)

All times are seconds on the loop's own clock. This module imports nothing of ours, since the agent of a healthy
batch job must not pay for NumPy.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from dataclasses import dataclass

NOTICE_SECONDS = 2.0  # shorter waits are not worth a word
_STRAGGLER_SECONDS = 1.0  # by which ranks may end later than the first, before they are looked at
_DIAGNOSIS_SHARE = 0.1  # of one core, at most
_FIRST_STACKS_SECONDS = 1.0  # in time for the notice
_STACKS_SECONDS = 3.0  # between the stacks that are taken during a wait
_STACKS_SHARE = 0.02  # or this share of a very long wait, since they all stay in the trace
_TEST_MARGIN_SECONDS = 1.0  # a wait that times out goes first, since its verdict has more to say
_COMPILATION_CHECKS = 4  # within one timeout
_MOST_EXCUSED_SECONDS = 900.0  # a loop that never ends may be in a traced function
_LEAST_JOB_PAUSE_SECONDS = 2.0


class StopReason(enum.StrEnum):
    FINDING = "finding"
    TIMEOUT = "timeout"
    INTERRUPT = "interrupt"
    QUIET = "quiet"  # no rank waits for another, yet none gets anywhere


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How the loops differ. Each takes its own from one of the three constructors."""

    timeout: float
    quiet_limit: float = math.inf  # ranks that have been quiet for so long are diagnosed, even if none waits
    least_pause: float = 0.0  # between two diagnoses
    shows_notices: bool = False
    stacks_when_quiet: bool = False  # take stacks without a diagnosis
    stops_when_quiet: bool = False
    excuses_compilations: bool = False

    @classmethod
    def for_cell(cls, timeout: float | None) -> Policy:
        """For a cell or a script. Its user reads notices, and can interrupt ranks that all sleep or spin."""
        return cls(timeout=timeout or math.inf, shows_notices=True)

    @classmethod
    def for_test(cls, timeout: float | None) -> Policy:
        """For a cell that nobody attends. It must end by itself, but not because it compiles slowly."""
        seconds = timeout or math.inf
        return cls(
            timeout=seconds,
            quiet_limit=seconds + _TEST_MARGIN_SECONDS,
            stops_when_quiet=True,
            excuses_compilations=True,
        )

    @classmethod
    def for_recorded_job(cls, timeout: float, lag: float) -> Policy:
        """For an agent, which sees only its own rank, and for which a diagnosis is dear.

        `lag` is the time that the other ranks' records and stacks need to reach the storage.
        """
        return cls(
            timeout=timeout,
            quiet_limit=timeout + lag,
            least_pause=max(timeout / 2, _LEAST_JOB_PAUSE_SECONDS),
            stacks_when_quiet=True,
        )


@dataclass(frozen=True, kw_only=True)
class Signs:
    """What a loop knows without a diagnosis."""

    active_at: float = -math.inf  # when it last saw a rank get on, if it can see that
    is_suspect: bool = False  # a diagnosis could find something before the timeout, as when a rank sits in a call
    has_failed: bool = False  # some rank has raised or died
    has_returned: bool = False  # some rank has come to the end of its code
    has_verdict: bool = False  # one was announced, and the ranks have not moved since


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """What a verdict means for the timeouts. `outlook.outlook_of` makes one."""

    stop: StopReason | None = None  # set if the findings alone decide
    has_findings: bool = False
    longest_wait: float = 0.0
    suspected_for: float | None = None  # the length of the stall that will become a finding unless it ends
    has_stragglers: bool = False  # no rank waits, but some have not ended with the others
    quiet: float = math.inf  # since any rank communicated
    unfinished_quiet: float = math.inf  # since any of those did that still run
    compiling: frozenset[int] = frozenset()
    is_busy_compiling: bool = False  # one of these used the CPU, by its latest stack


@dataclass(kw_only=True)
class Timers:
    """What `next_actions` remembers between ticks. A loop starts with `Timers.start`, and only passes them back."""

    active_at: float
    checked_at: float  # when compilations were last looked for
    stacks_at: float
    stacks_due: float = 0.0  # the length of a stall that earns the next stacks; 0 before the first
    failed_at: float = math.inf
    returned_at: float = math.inf
    diagnosed_at: float = -math.inf
    diagnosis_due: float = -math.inf
    diagnosis_cost: float = 0.0
    excused_seconds: float = 0.0
    is_measuring: bool = False  # the CPU use of compiling ranks was asked for
    shows_notice: bool = False

    @classmethod
    def start(cls, now: float) -> Timers:
        """For the start of a cell or job, or for the end of a pause in the debugger."""
        return cls(active_at=now, checked_at=now, stacks_at=now)


@dataclass(kw_only=True)
class Actions:
    """What a loop does now."""

    diagnose: bool = False  # and ask again with the outlook, if it has one
    take_stacks: bool = False
    has_timed_out: bool = False  # these stacks are the first since the quiet reached the timeout
    measure: frozenset[int] = frozenset()  # take the stacks of these ranks, with their CPU use, and wait for them
    restart_waits: bool = False
    show_notice: bool = False
    stop: StopReason | None = None


def next_actions(
    policy: Policy, timers: Timers, signs: Signs, now: float, outlook: Outlook | None = None
) -> tuple[Actions, Timers]:
    """Decide what to do at this tick. Returns that, and the timers for the next call.

    Args:
        policy: The kind of loop, with its timeout.
        timers: Those that the last call returned. They are left unchanged.
        signs: What the loop sees at no cost.
        now: The time on the loop's clock.
        outlook: Only right after a diagnosis that the last call asked for.
    """
    timers = dataclasses.replace(timers)
    timers.active_at = max(timers.active_at, signs.active_at)
    if signs.has_failed:
        timers.failed_at = min(timers.failed_at, now)
    if signs.has_returned:
        timers.returned_at = min(timers.returned_at, now)
    if outlook is None:
        return _before_diagnosis(policy, timers, signs, now), timers
    return _after_diagnosis(policy, timers, outlook, now), timers


# The steps below change the copy of the timers that they are given.


def _before_diagnosis(policy: Policy, timers: Timers, signs: Signs, now: float) -> Actions:
    actions = Actions()
    is_alert = _is_alert(timers, signs, now)
    if policy.stacks_when_quiet:
        actions = _stacks_of_a_quiet_rank(policy, timers, signs, now)
    elif not is_alert:
        timers.stacks_due = 0.0
        timers.shows_notice = False
    actions.show_notice = timers.shows_notice
    if signs.has_verdict:
        return actions

    is_worthwhile = is_alert or now - timers.active_at >= policy.quiet_limit
    is_due = is_worthwhile and now >= timers.diagnosis_due
    if is_due or _is_compilation_check_due(policy, timers, now):
        actions.diagnose = True
        timers.diagnosed_at = now
        timers.diagnosis_due = now + policy.least_pause
    return actions


def _is_alert(timers: Timers, signs: Signs, now: float) -> bool:
    """Whether a diagnosis could find anything now."""
    if signs.is_suspect or timers.failed_at <= now:
        return True
    return now - timers.returned_at > _STRAGGLER_SECONDS


def _is_compilation_check_due(policy: Policy, timers: Timers, now: float) -> bool:
    if not policy.excuses_compilations:
        return False
    return now - timers.checked_at > policy.timeout / _COMPILATION_CHECKS


def _stacks_of_a_quiet_rank(policy: Policy, timers: Timers, signs: Signs, now: float) -> Actions:
    """Ask for stacks after a pause, at the timeout, and after each further timeout until there is a verdict.

    The pause that earns them doubles for good, so that a job which pauses often soon pays for none.
    """
    quiet = now - timers.active_at
    has_timed_out = False
    if quiet < policy.timeout:
        is_due = quiet >= max(timers.stacks_due, _STACKS_SECONDS)
    elif timers.stacks_at < timers.active_at + policy.timeout:
        is_due = has_timed_out = True
    elif signs.has_verdict:
        is_due = False
    else:
        is_due = now - timers.stacks_at >= max(policy.timeout, _STACKS_SECONDS)
    if is_due:
        timers.stacks_at = now
        timers.stacks_due = 2 * quiet
    return Actions(take_stacks=is_due, has_timed_out=has_timed_out)


def _after_diagnosis(policy: Policy, timers: Timers, outlook: Outlook, now: float) -> Actions:
    _pace_diagnoses(timers, now)
    if outlook.stop is StopReason.FINDING:
        return Actions(stop=outlook.stop)
    if _is_compilation_check_due(policy, timers, now):
        excuse = _excuse_compilations(timers, outlook, now)
        if excuse is not None:
            return excuse
    if reason := _reason_to_stop(policy, timers, outlook, now):
        return Actions(stop=reason)

    stalled = outlook.suspected_for or 0.0
    if outlook.has_stragglers:
        stalled = now - timers.returned_at
    timers.shows_notice = policy.shows_notices and max(outlook.longest_wait, stalled) >= NOTICE_SECONDS
    actions = Actions(show_notice=timers.shows_notice)
    if stalled >= max(timers.stacks_due, _FIRST_STACKS_SECONDS):
        actions.take_stacks = True
        timers.stacks_due = stalled + min(stalled, max(_STACKS_SECONDS, stalled * _STACKS_SHARE))
    return actions


def _pace_diagnoses(timers: Timers, now: float) -> None:
    """Put off the next diagnosis by what the cheaper of the last two cost. One slow one may have been an import."""
    cost = now - timers.diagnosed_at
    pause = min(cost, timers.diagnosis_cost) / _DIAGNOSIS_SHARE
    timers.diagnosis_due = max(timers.diagnosis_due, timers.diagnosed_at + pause)
    timers.diagnosis_cost = cost


def _excuse_compilations(timers: Timers, outlook: Outlook, now: float) -> Actions | None:
    """Start all waits anew while a rank compiles. Returns None if there is nothing to excuse.

    A rank that uses no CPU there may be waiting for its peers. So one tick measures that, and the next decides.
    """
    can_excuse = bool(outlook.compiling) and timers.excused_seconds < _MOST_EXCUSED_SECONDS
    if can_excuse and not timers.is_measuring:
        timers.is_measuring = True
        return Actions(measure=outlook.compiling)

    since_last_check = now - timers.checked_at
    timers.checked_at = now
    timers.is_measuring = False
    if not (can_excuse and outlook.is_busy_compiling):
        return None
    timers.active_at = now
    timers.excused_seconds += since_last_check
    return Actions(restart_waits=True)


def _reason_to_stop(policy: Policy, timers: Timers, outlook: Outlook, now: float) -> StopReason | None:
    if outlook.stop:
        return outlook.stop

    # After a failure the others may be saving their work, so they run on until they wait, or until the timeout.
    since_failure = min(now - timers.failed_at, outlook.unfinished_quiet)
    if outlook.has_findings and since_failure > policy.timeout:
        return StopReason.TIMEOUT

    if policy.stops_when_quiet and now - timers.active_at >= policy.quiet_limit:
        quiet = outlook.quiet
        if outlook.suspected_for is not None:  # a wait has begun, which will become a finding unless it ends
            quiet = min(quiet, outlook.suspected_for)
        if quiet >= policy.quiet_limit:
            return StopReason.QUIET
        timers.active_at = now - quiet
    return None
