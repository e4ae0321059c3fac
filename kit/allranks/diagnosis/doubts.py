"""Tell which findings the evidence does not decide, so that they become notes.

That is so where a rank's trace is damaged or missing, where the ranks began to record at different points, and where
someone asks before a job's own timeout is up.
"""

from __future__ import annotations

import math

from allranks.diagnosis.faults import Fault, sentence
from allranks.diagnosis.grouping import only
from allranks.diagnosis.state.echoes import may_be_echo
from allranks.diagnosis.state.lifecycle import is_busy
from allranks.diagnosis.state.pace import longest_wait, usual_wait
from allranks.english import label
from allranks.trace.cause import FAILURES, STALLS, Cause
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.masks import is_progress

FIRST_PASS_SECONDS = 30.0  # for a line that no rank has passed yet, of whose pace the trace says nothing
_RECORD_ALL = "Record all ranks, and give `allranks report` the folders or the logs of all hosts."
_SHOWN_BY_ONE_RANK = (*FAILURES, Cause.NAN)  # so they need no pairing of calls


def doubt_about(cell: Cell, cause: str, fault: Fault) -> str:
    """Why a fault is no finding; empty if it is one."""
    if cell.damaged and not _is_beyond_damage(cell, cause, fault):
        return f"The trace of {label(cell.damaged)} is damaged or lost, and the cause may lie there."
    if rests_on_unpaired_calls(cell, cause):
        return "That may only come of where each began to record."
    unrecorded = _unrecorded(cell)
    if unrecorded and _may_stem_from(unrecorded, cell, cause, fault):
        return f"There is no record of {label(unrecorded)}, which may be busy, stuck or dead. {_RECORD_ALL}"
    if is_early(cell, fault) and _may_be_slow(cell, cause, fault):
        return f"A slow step looks the same. {about_pace(cell)} Ask again later."
    return ""


def rests_on_unpaired_calls(cell: Cell, cause: str) -> bool:
    """Whether a fault comes of pairing calls that the ranks may count from different points of their program."""
    return cause not in _SHOWN_BY_ONE_RANK and not cell.has_common_start


def is_early(cell: Cell, fault: Fault) -> bool:
    """Whether a fault rests on a wait that the recorded job's own timeout still allows."""
    if not cell.recorded or cell.cut or fault.waited is None:
        return False
    return fault.waited < (cell.timeout or math.inf)


def about_pace(cell: Cell) -> str:
    """A sentence on what a wait can be measured against."""
    words = f"the longest wait that has ended took {longest_wait(cell):.1f} s"
    if cell.timeout:
        words += f", and the job's timeout is {cell.timeout:g} s"
    return sentence(words)


def _is_beyond_damage(cell: Cell, cause: str, fault: Fault) -> bool:
    """Whether intact ranks contradict each other, which they do whatever a third did."""
    if fault.waited is not None or cause in _SHOWN_BY_ONE_RANK:  # that may be an effect of the third
        return False
    return cell.damaged.isdisjoint([*fault.culprits, *fault.calls])


def _unrecorded(cell: Cell) -> set[int]:
    """The members of a job that has formed, whose calls the trace lacks."""
    if not any(seen.has_joined for seen in cell.ranks.values()):
        return set()
    untraced = {rank for rank in cell.untraced & cell.ranks.keys() if _joined_untraced(cell.ranks[rank])}
    return untraced | cell.everyone.difference(cell.ranks)


def _joined_untraced(seen: RankCell) -> bool:
    return any(join.untraced for join in seen.joins.values())


def _may_stem_from(unrecorded: set[int], cell: Cell, cause: str, fault: Fault) -> bool:
    if fault.waited is not None:
        return not fault.culprits or not unrecorded.isdisjoint(fault.culprits)
    if cause in FAILURES:
        return all(may_be_echo(cell, cell.ranks[rank]) for rank in fault.culprits or cell.ranks)
    return False


def _may_be_slow(cell: Cell, cause: str, fault: Fault) -> bool:
    waited = fault.waited or 0.0
    if any(seen.condition for seen in cell.ranks.values()):  # a stopped process is not at work
        return False
    if waited < usual_wait(cell):
        return True
    if fault.calls and cause not in STALLS:
        return False
    if cause == Cause.COMPILE or _is_at_work(cell, cause, fault):
        return True
    return waited < FIRST_PASS_SECONDS and not any(_has_ended_before(cell, call) for call in fault.calls.values())


def _is_at_work(cell: Cell, cause: str, fault: Fault) -> bool:
    """Whether an awaited rank uses the CPU. That says nothing of a rank inside MPI, which spins while it waits."""
    ranks = set(fault.culprits)
    if cause == Cause.RUNTIME:
        ranks = {rank for rank, call in fault.calls.items() if call.is_launch}
    return any(map(is_busy, only(cell.ranks, ranks).values()))


def _has_ended_before(cell: Cell, call: Call) -> bool:
    events = cell.ranks[call.rank].events
    return bool((is_progress(events) & (events["site"] == call.site_id)).any())
