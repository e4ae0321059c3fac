"""Find the waits that can never end, and the circles that they form.

Let every rank that can go on answer those that wait for it, which may free these in turn. Whatever is left is stuck.
Waits with the same need are handled together, which keeps the work linear in the ranks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from allranks.diagnosis.grouping import group_by
from allranks.diagnosis.state.activity import Activity
from allranks.diagnosis.waiting.waits import Wait
from allranks.trace.records import Flag

Blockers = dict[Wait, set[int]]  # waits with the same need share one set


class _Need(NamedTuple):
    ranks: frozenset[int]
    either: bool  # one of them is enough
    on_device: bool  # it is the waiter's device that waits, and not its host


class _Answers(NamedTuple):
    """Whom a rank can still answer."""

    hosts: bool
    devices: bool

    def meet(self, need: _Need) -> bool:
        return self.devices if need.on_device else self.hosts


_EVERYONE = _Answers(hosts=True, devices=True)


def stuck_waits(waits: list[Wait], activities: Mapping[int, Activity], *, hosts_blocked: bool) -> Blockers:
    """Those of `waits` that never end even if every rank that can go on does, each with the ranks that block it.

    With `hosts_blocked`, assume that a host waits for its device and its threads, which the trace cannot see.
    """
    stuck: dict[Wait, _Need] = {}
    for wait in waits:
        stuck[wait] = _Need(wait.missing, wait.either, on_device=wait.call is activities[wait.rank].device)
    waits_of = group_by(waits, lambda wait: wait.rank)
    unmet = group_by(waits, lambda wait: stuck[wait])
    blockers = {need: set(need.ranks) for need in unmet}
    needed_for = defaultdict(list)
    for need in unmet:
        for rank in need.ranks:
            needed_for[rank].append(need)

    unchecked = list(needed_for)
    while unchecked:
        rank = unchecked.pop()
        own = [wait for wait in waits_of.get(rank, []) if wait in stuck]
        answers = _answers(activities[rank], own, hosts_blocked) if own else _EVERYONE
        for need in needed_for[rank]:
            if need not in unmet or not answers.meet(need):
                continue
            blockers[need].discard(rank)
            if need.either or not blockers[need]:
                for freed in unmet.pop(need):
                    del stuck[freed]
                    unchecked.append(freed.rank)
    return {wait: blockers[need] for wait, need in stuck.items()}


def _answers(now: Activity, stuck: list[Wait], hosts_blocked: bool) -> _Answers:
    """Whom a rank can answer while these waits of its own last."""
    on_host = [wait for wait in stuck if wait.call is not now.device]
    device_is_free = len(on_host) == len(stuck)
    if device_is_free and now.program:
        return _EVERYONE
    if not hosts_blocked:
        on_host = [wait for wait in on_host if not wait.background]
    if not _host_is_free(now, on_host):
        return _Answers(hosts=False, devices=False)
    if device_is_free:
        return _EVERYONE
    waits_for_its_device = hosts_blocked or now.inline
    return _Answers(hosts=not waits_for_its_device, devices=False)


def _host_is_free(now: Activity, stuck: list[Wait]) -> bool:
    if not stuck:
        return True
    one_request_is_enough = bool(stuck[0].call.flags & Flag.EITHER)
    return one_request_is_enough and len(stuck) < len(now.host)


def closed_circles(stuck: Blockers, size: int) -> list[list[Wait]]:
    """The strongly connected components with no way out. Ranks that merely wait for one are left out.

    `size` is the number of ranks.
    """
    if not stuck:
        return []
    # Each set of blockers is a node too, numbered after the ranks. Else N waits for N ranks would need N * N edges.
    nodes: dict[int, int] = {}
    edges = []
    for wait, blockers in stuck.items():
        node = nodes.get(id(blockers))
        if node is None:
            node = nodes[id(blockers)] = size + len(nodes)
            edges += [(node, rank) for rank in blockers]
        edges.append((wait.rank, node))
    component = _strong_components(edges, size + len(nodes))
    with_a_way_out = {component[a] for a, b in edges if component[a] != component[b]}

    circles = defaultdict(list)
    for wait in sorted(stuck, key=lambda wait: wait.rank):
        if component[wait.rank] not in with_a_way_out:
            circles[component[wait.rank]].append(wait)
    return list(circles.values())


def _strong_components(edges: list[tuple[int, int]], nodes: int) -> list[int]:
    """For each node, the number of its component."""
    from scipy.sparse import coo_array, csgraph  # slow to load, and rarely needed

    sources, targets = zip(*edges)
    matrix = coo_array(([1] * len(edges), (sources, targets)), shape=(nodes, nodes))
    _, components = csgraph.connected_components(matrix, connection="strong")
    return list(components.tolist())
