"""Tell by one rank's trace alone whether its failure may follow from another rank's.

When a rank fails, its peers raise in their next call, JAX aborts them, or MPI's launcher kills them. All that must be
ruled out before a rank is blamed whose peers are out of sight.
"""

from __future__ import annotations

from allranks.diagnosis.state.activity import activity
from allranks.diagnosis.state.lifecycle import meeting
from allranks.diagnosis.state.pace import usual_wait
from allranks.runtimes.launchers import RAY_WORKER, SRUN
from allranks.runtimes.messages import Role, classify
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.process import Death, Message
from allranks.trace.entries.startup import MPI_INIT

_HELD_UP_SECONDS = 1.0
_KILLS = ("", "killed by SIGKILL")
_ENDINGS = ("exited", "killed by SIGTERM", "killed by SIGINT", "killed by SIGHUP")  # by a launcher or a runtime


def may_be_echo(cell: Cell, seen: RankCell) -> bool:
    if seen.error:
        return classify(seen.error.message, raised_as=seen.error.type).role is not Role.ORIGIN
    death = seen.death
    if death is None:
        return False
    if _has_lost_a_peer(seen) or _was_held_up(cell, seen):
        return True
    if death.by_call:
        return False
    if death.is_abort:
        return not _has_aborted_by_itself(cell, seen)
    if death.how in _KILLS:
        return _may_be_killed_for_a_peer(cell, seen, death)
    return death.how.startswith(_ENDINGS)


def _has_lost_a_peer(seen: RankCell) -> bool:
    """In a file that all ranks write to, such words may be about this very rank, unless they name another."""
    for message in seen.messages:
        meaning = classify(message.text)
        if meaning.is_echo and (not message.shared or meaning.ranks - {seen.rank}):
            return True
    return False


def _was_held_up(cell: Cell, seen: RankCell) -> bool:
    limit = max(_HELD_UP_SECONDS, usual_wait(cell))
    if any(seen.seconds_since(call.start) > limit for call in activity(cell, seen).calls):
        return True
    return meeting(seen) is not None


def _has_aborted_by_itself(cell: Cell, seen: RankCell) -> bool:
    """Whether it gave a reason, outside any call. Inside one, a peer's call that differs aborts the innocent too."""
    if activity(cell, seen).calls:
        return False
    return any(not message.shared for message in own_last_words(seen))


def _may_be_killed_for_a_peer(cell: Cell, seen: RankCell, death: Death) -> bool:
    if death.out_of_memory:  # which is known only of its whole control group
        return _is_killed_with_its_peers(cell, seen) and bool(activity(cell, seen).calls)
    if _is_killed_with_its_peers(cell, seen):
        return True
    if death.how or seen.rank == 0:  # JAX ends process 0 only for a peer that has long been silent
        return False
    # A program that has its own faulthandler hides JAX's abort from us, so only the lack of last words rules that out.
    return not death.was_heard or any(classify(message.text).is_echo for message in seen.messages)


def _is_killed_with_its_peers(cell: Cell, seen: RankCell) -> bool:
    """Whether its launcher kills without a warning. What srun does reaches the agent too, and Kubernetes warns."""
    if MPI_INIT in seen.joins or cell.name == RAY_WORKER:
        return True
    launchers = [join.launcher for join in seen.joins.values() if join.launcher]
    return any(launcher.is_exact and launcher.name != SRUN.launcher for launcher in launchers)


def died_of_a_peer(seen: RankCell) -> bool:
    """Whether a rank died with no other fatal words than that it had lost a peer."""
    if seen.death is None or not seen.death.how:
        return False
    fatal = [message for message in seen.messages if classify(message.text).is_fatal]
    return bool(fatal) and all(classify(message.text).is_echo for message in fatal)


def own_last_words(seen: RankCell) -> list[Message]:
    """The fatal messages in a rank's output that do not blame a peer."""
    return [message for message in seen.messages if classify(message.text).role is Role.LOSS]
