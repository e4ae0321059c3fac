"""Name the hosts of the ranks in a finding, since it is a host that one logs in to, or takes out of the next job."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from allranks.diagnosis.grouping import differ, only
from allranks.english import counted, label, listed
from allranks.ranges import alike
from allranks.trace.cell import Cell

_MOST_HOSTS = 4  # in one sentence
_MOST_IN_LABEL = 3


def hosts_of(cell: Cell, ranks: Iterable[int]) -> dict[int, str]:
    """The host of each of these ranks, where the evidence names it."""
    hosts = {}
    for rank in sorted(ranks):
        if rank in cell.ranks and cell.ranks[rank].host:
            hosts[rank] = cell.ranks[rank].host
    return hosts


def spans_hosts(cell: Cell) -> bool:
    return len({seen.host for seen in cell.ranks.values() if seen.host}) > 1


def label_with_hosts(ranks: Collection[int], hosts: Mapping[int, str]) -> str:
    """Such as `rank 1 (node-b)`, given the `hosts` of all ranks. The only host of a job is not named."""
    names = list(dict.fromkeys(only(hosts, ranks).values()))
    if names and differ(hosts.values()):
        return f"{label(ranks)} ({listed(names, _MOST_IN_LABEL)})"
    return label(ranks)


def hosts_sentence(hosts: Mapping[int, str], first: Collection[int]) -> str:
    """Such as `Hosts: node-b (rank 1), node-a (ranks 0,2).` It begins with those of the ranks in `first`."""
    groups = sorted(alike(hosts), key=set(first).isdisjoint)
    parts = [f"{hosts[ranks[0]]} ({label(ranks)})" for ranks in groups[:_MOST_HOSTS]]
    if len(groups) > _MOST_HOSTS:
        parts.append(f"and {counted(len(groups) - _MOST_HOSTS, 'more host')}")
    return f"Hosts: {', '.join(parts)}."
