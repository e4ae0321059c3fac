"""Find out which ranks a cell left stuck, and free them."""

from __future__ import annotations

import secrets
import time
from collections import Counter
from concurrent.futures import wait

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.supervisor.stale_traffic import Stale
from allranks.diagnosis.evidence import Evidence
from allranks.english import label, subject
from allranks.errors import AllranksError
from allranks.protocol import engine
from allranks.protocol.agent import BreakConnections, Insist, Order, Sync
from allranks.ranges import alike
from allranks.trace.records import Flag, Kind, State
from allranks.views.text import counted

_COST_OF_RENEWAL = 3  # a communicator, its shadow, and the one on which mpi4py reduces objects
_RESTART = "Run `%ranks restart`; until then `%ranks pull` can read the variables of the free ranks."


def _evidence(ranks: Ranks, cells: list[int]) -> list[Evidence]:
    return [Evidence(ranks.agents.cell(cell, past_cut=True)) for cell in cells]


def stuck_ranks(ranks: Ranks, cells: list[int]) -> set[int]:
    """Live ranks that are still in one of these cells, or whose devices are."""
    busy = {rank for rank, future in ranks.running.items() if not future.done()}
    activities = (item for evidence in _evidence(ranks, cells) for item in evidence.graph.activities.items())
    on_device = {rank for rank, now in activities if now.device and now.device.state != State.REFUSED}
    return (busy | on_device) - ranks.agents.dead


def renew_communicators(ranks: Ranks, cells: list[int]) -> int:
    """Keep these cells' stale messages and votes from later ones. Returns how many communicators that took, at most."""
    stale = Stale()
    for evidence in _evidence(ranks, cells):
        stale.add(evidence)
    held = ranks.call(engine.ListCommunicators())
    holders = Counter(key for keys in held.values() for key in keys)
    groups = ranks.agents.run.tables.groups
    whole = {key for key, count in holders.items() if key in groups and count == len(groups[key].members)}
    traffic, votes = whole & stale.traffic, whole & (stale.votes - stale.traffic)
    ranks.call(engine.RenewCommunicators(sorted(traffic), sorted(votes)), seconds=60)
    return _COST_OF_RENEWAL * len(traffic)


def is_possible(ranks: Ranks) -> bool:
    """MPI's calls wait on the host, wherever their data is."""
    return ranks.options.runtime == "mpi" or all("CPU" in devices for devices in ranks.devices.values())


def recover(ranks: Ranks, cells: list[int]) -> str:
    """Returns what was kept and what was lost."""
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
    # A rank that waits for gloo's first contact has no connection to break, and gives up after 30 s.
    calls = [each.call for evidence in _evidence(ranks, cells) for each in evidence.graph.live]
    may_await_gloo = any(call.flags & Flag.LAUNCH and call.group_id for call in calls)
    deadline = time.monotonic() + (35 if may_await_gloo else 5)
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
    """A blocking MPI collective cannot be cancelled. But the ranks that it waits for can make it, on dummy data."""
    for _ in range(8):
        [evidence] = _evidence(ranks, [cell])
        hung = [w for w in evidence.graph.live if w.call.kind == Kind.COLLECTIVE and w.call.state == State.ENTERED]
        answerable = [w for w in hung if w.missing and set(ranks.free) >= w.call.group.members - {o.rank for o in hung}]
        if not answerable:
            return
        call = answerable[0].call
        calls = evidence.alignments[call.group_id].calls_at(call.seq)
        if len({other.signature for other in calls.values()}) > 1:
            return
        absent = call.group.members - {rank for rank, other in calls.items() if other.state != State.REFUSED}
        operation = call.operation
        replay = engine.ReplayCollective(
            call.group_id, operation.name, call.count, call.peer, operation.dtype, operation.reduction
        )
        ranks.call(replay, absent, seconds=10)
        wait([ranks.running[each.rank] for each in hung if each.call.group_id == call.group_id], timeout=3)
        ranks.agents.order(ranks.everyone, Sync())


def _account(results: dict[int, engine.Moved]) -> str:
    kept = counted(max(result.kept for result in results.values()), "array")
    lines = [f"The ranks are free. Python variables are kept, and up to {kept} per rank were moved."]
    losses = {rank: tuple(result.lost.items()) for rank, result in results.items() if result.lost}
    for group in alike(losses):
        lines += [f"Lost on {label(group)}: {path}, since {why}." for path, why in losses[group[0]]]
    if not losses:
        lines.append("No array was lost.")
    return "\n".join([*lines, "Functions will compile again. Arrays inside imported modules were not moved."])
