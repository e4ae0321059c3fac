"""Say which ranks can hold each other up, and which of those do the same work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from allranks.diagnosis.delays.workloads import Workload
from allranks.trace.entries.timing import Timing

_IDLE_SHARE = 0.04  # of the other rank's own time
_LEAST_SAMPLES = 10
_SAME_WORK_SHARE = 0.4  # a delay may take up the other half


def teams_of(timings: Mapping[int, Timing]) -> list[dict[int, Timing]]:
    """Join the ranks that keep meeting, also through others. Two teams share only a start and an end."""
    members: dict[int, list[int]] = {}
    for rank, timing in timings.items():
        for group in filter(None, timing.groups):
            members.setdefault(group, []).append(rank)
    teams = []
    placed: set[int] = set()
    for first in timings:
        team, found = {}, [first]
        while found:
            rank = found.pop()
            if rank not in placed:
                placed.add(rank)
                team[rank] = timings[rank]
                for group in timings[rank].groups:
                    found += members.pop(group, ())
        if len(team) > 1:
            teams.append(dict(sorted(team.items())))
    return teams


def peers_of_busiest(team: Sequence[Workload]) -> list[Workload]:
    """The first of a team, which has the largest workload, and its peers."""
    return [each for each in team if each is team[0] or _is_peer(each.timing, team[0].timing)]


def _is_peer(timing: Timing, busiest: Timing) -> bool:
    """Whether a rank does the same work as the busiest one. If not, it may wait by design, as a coordinator does."""
    waits_as_root = 2 * timing.as_root > timing.waited
    if set(timing.keys).issuperset(busiest.keys) and not waits_as_root:
        return True
    if timing.own < _IDLE_SHARE * busiest.own:
        return False
    lines = _seconds_by_line(timing)
    if not lines:
        return 2 * timing.own >= busiest.own and not set(timing.keys).isdisjoint(busiest.keys)
    return _share_on(lines, _seconds_by_line(busiest)) >= _SAME_WORK_SHARE


def do_same_work(one: Timing, other: Timing) -> bool:
    """Whether the samples show that each of two ranks spends much of its time on lines that both run."""
    lines, other_lines = _seconds_by_line(one), _seconds_by_line(other)
    return min(_share_on(lines, other_lines), _share_on(other_lines, lines)) >= _SAME_WORK_SHARE


def _share_on(lines: Mapping[str, float], others: Mapping[str, float]) -> float:
    return sum(seconds for line, seconds in lines.items() if line in others) / max(sum(lines.values()), 1e-9)


def _seconds_by_line(timing: Timing) -> dict[str, float]:
    """Where a rank works, apart from the lines of its calls. Empty if too few samples tell."""
    of_calls = {str(gaps.before.frame) for gaps in timing.gaps}
    lines: dict[str, float] = {}
    samples = 0
    for time in timing.sampled:
        line = str(time.spot.frame)
        if time.spot.frame and line not in of_calls:
            lines[line] = lines.get(line, 0.0) + time.seconds
            samples += time.samples
    if samples < _LEAST_SAMPLES:
        return {}
    return lines
