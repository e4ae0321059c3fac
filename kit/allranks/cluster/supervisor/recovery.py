"""Find out which ranks a cell left stuck, and free them."""

from __future__ import annotations

import secrets
import time
from collections import Counter
from concurrent.futures import wait

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.supervisor.stale_traffic import Stale
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.waiting.waits import Wait
from allranks.english import counted, label, subject
from allranks.errors import AllranksError
from allranks.protocol import engine
from allranks.protocol.agent import BreakConnections, Insist, Order, Sync
from allranks.ranges import alike
from allranks.trace.cell import Call
from allranks.trace.records import Flag, Kind, State

_COST_OF_RENEWAL = 3  # a communicator, its shadow, and the one on which mpi4py reduces objects
_FREEING_SECONDS = 5
_GLOO_SECONDS = 35  # a rank that waits for gloo's first contact has no connection to break, and gives up after 30 s
_MOST_ANSWERS = 8  # to hung MPI calls, of which one may lead to the next
_RESTART = "Run `%ranks restart`; until then `%ranks pull` can read the variables of the free ranks."


def _evidence(ranks: Ranks, cells: list[int]) -> list[Evidence]:
    return [Evidence(ranks.agents.cell(cell, past_cut=True)) for cell in cells]


def stuck_ranks(ranks: Ranks, cells: list[int]) -> set[int]:
    """Live ranks that are still in one of these cells, or whose devices are."""
    stuck = ranks.still_owing(ranks.running)
    for evidence in _evidence(ranks, cells):
        for rank, now in evidence.graph.activities.items():
            if now.device and now.device.state != State.REFUSED:
                stuck.add(rank)
    return stuck - ranks.agents.dead


def renew_communicators(ranks: Ranks, cells: list[int]) -> int:
    """Keep these cells' stale messages and votes from later ones. Returns how many communicators that took, at most."""
    stale = Stale()
    for evidence in _evidence(ranks, cells):
        stale.add(evidence)
    whole = _held_by_all_members(ranks)
    traffic = whole & stale.traffic
    votes = whole & (stale.votes - stale.traffic)
    ranks.call(engine.RenewCommunicators(sorted(traffic), sorted(votes)), seconds=60)
    return _COST_OF_RENEWAL * len(traffic)


def _held_by_all_members(ranks: Ranks) -> set[int]:
    """The communicators that no member has freed."""
    holders: Counter[int] = Counter()
    for keys in ranks.call(engine.ListCommunicators()).values():
        holders.update(keys)
    groups = ranks.agents.run.tables.groups
    return {key for key in holders.keys() & groups.keys() if holders[key] == len(groups[key].members)}


def is_possible(ranks: Ranks) -> bool:
    """Whether stuck ranks can be freed: on CPUs, and under MPI, whose calls wait on the host wherever their data is."""
    if ranks.options.runtime == "mpi":
        return True
    return all("CPU" in devices for devices in ranks.devices.values())


def recover(ranks: Ranks, cells: list[int]) -> str:
    """Free the ranks that these cells left stuck. Returns what was kept and what was lost."""
    if gone := ranks.agents.dead | ranks.agents.silent:
        raise AllranksError(f"Cannot recover: {subject(gone, 'is', 'are')} dead or frozen. {_RESTART}")
    if ranks.options.runtime == "mpi":
        for cell in cells:
            _answer_hung_calls(ranks, cell)
        _await_freedom(ranks, cells, Sync())
        return "The ranks are free, with all their variables. The hung call failed, so its result was never assigned."
    if not is_possible(ranks):
        raise AllranksError(
            "Cannot recover: a collective is freed by breaking gloo's connections, and GPUs and TPUs do not use those. "
            f"{_RESTART}"
        )
    _await_freedom(ranks, cells, BreakConnections())
    ranks.call(engine.ForgetRendezvous(), [0])
    salt = secrets.token_hex(8)
    return _account(ranks.call(engine.RebuildBackend(salt), seconds=300))


def _await_freedom(ranks: Ranks, cells: list[int], order: Order) -> None:
    """Repeat the order until no rank is stuck. Raises if that takes too long."""
    deadline = time.monotonic() + _patience(ranks, cells)
    while True:
        ranks.agents.order(ranks.everyone, order)
        ranks.agents.order(_in_host_code(ranks, cells), Insist(), seconds=0)
        wait(ranks.running.values(), timeout=0.3)
        ranks.agents.order(ranks.everyone, Sync())
        if not (stuck := stuck_ranks(ranks, cells)):
            return
        if time.monotonic() > deadline:
            raise AllranksError(
                f"Cannot recover: {subject(stuck, 'is', 'are')} stuck where no connection can be broken, such as in "
                f"a host callback, native code or a call that its peers entered differently. {_RESTART}"
            )
        time.sleep(0.1)


def _patience(ranks: Ranks, cells: list[int]) -> float:
    for evidence in _evidence(ranks, cells):
        for each in evidence.graph.live:
            if each.call.flags & Flag.LAUNCH and each.call.group_id:
                return _GLOO_SECONDS
    return _FREEING_SECONDS


def _in_host_code(ranks: Ranks, cells: list[int]) -> set[int]:
    """The ranks that still run a stopped cell, outside any call. They have caught their Interrupt, and gone on."""
    running = set()
    for evidence in _evidence(ranks, cells[-1:]):
        for rank, seen in evidence.cell.ranks.items():
            has_failed_call = (seen.events["state"] == State.FAILED).any()  # that rank is on its way out
            is_in_call = any(call.state != State.REFUSED for call in evidence.graph.activities[rank].calls)
            if not (seen.returned or is_in_call or has_failed_call):
                running.add(rank)
    return running


def _answer_hung_calls(ranks: Ranks, cell: int) -> None:
    """Have the absent ranks make each hung MPI collective on dummy data, since it cannot be cancelled."""
    for _ in range(_MOST_ANSWERS):
        [evidence] = _evidence(ranks, [cell])
        hung = [each for each in evidence.graph.live if _is_inside_collective(each.call)]
        call = _first_answerable(hung, ranks.free)
        if call is None:
            return
        calls = evidence.alignments[call.group_id].calls_at(call.seq)
        if len({other.signature for other in calls.values()}) > 1:
            return
        present = {rank for rank, other in calls.items() if other.state != State.REFUSED}
        absent = call.group.members - present
        operation = call.operation
        replay = engine.ReplayCollective(
            call.group_id, operation.name, call.count, call.peer, operation.dtype, operation.reduction
        )
        ranks.call(replay, absent, seconds=10)
        freed = [each.rank for each in hung if each.call.group_id == call.group_id]
        wait([ranks.running[rank] for rank in freed], timeout=3)
        ranks.agents.order(ranks.everyone, Sync())


def _is_inside_collective(call: Call) -> bool:
    return call.kind == Kind.COLLECTIVE and call.state == State.ENTERED


def _first_answerable(hung: list[Wait], free: list[int]) -> Call | None:
    """A hung call whose members are all free or hung themselves."""
    available = {each.rank for each in hung}.union(free)
    for each in hung:
        if each.missing and each.call.group.members <= available:
            return each.call
    return None


def _account(results: dict[int, engine.Moved]) -> str:
    kept = counted(max(result.kept for result in results.values()), "array")
    lines = [f"The ranks are free. Python variables are kept, and up to {kept} per rank were moved."]
    losses = {rank: tuple(result.lost.items()) for rank, result in results.items() if result.lost}
    for group in alike(losses):
        for path, why in losses[group[0]]:
            lines.append(f"Lost on {label(group)}: {path}, since {why}.")
    if not losses:
        lines.append("No array was lost.")
    return "\n".join([*lines, "Functions will compile again. Arrays inside imported modules were not moved."])
