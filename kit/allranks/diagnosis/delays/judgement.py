"""Judge the sums of a job's ranks."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from allranks.diagnosis.delays.certainty import crowded_ranks
from allranks.diagnosis.delays.late import late_ranks
from allranks.diagnosis.delays.pauses import pauses_in_turn
from allranks.diagnosis.delays.peers import peers_of_busiest, teams_of
from allranks.diagnosis.delays.spots import identity
from allranks.diagnosis.delays.table import Delays, Holdup, WeighedHoldup
from allranks.diagnosis.delays.timings import timings_of
from allranks.diagnosis.delays.workloads import Workload, workloads_of
from allranks.diagnosis.hosts import hosts_of
from allranks.english import label
from allranks.trace.cell import Cell
from allranks.trace.entries.timing import LEAST_RUN_SECONDS, Timing

NOTABLE_SHARE = 0.05  # of the steady run, for all holdups of a team together
_LEAST_SHARE = 0.02  # for each of them
_LEAST_SECONDS = 0.25  # a single hiccup of the machine may take that
_LEAST_ROW_SECONDS = 0.01  # less is not even worth a row of the table
_SHORT_RUN_SECONDS = 2.0  # a single hiccup of the machine is much of a shorter one
_MANY_STEPS = 20  # no hiccup hits nearly all of so many
_FEW_STEPS = 5  # in fewer, nothing says how much a step varies by chance
_NEGLIGIBLE_SHARE = 0.1  # of the run


def delays_of(cell: Cell) -> Delays:
    if not cell.source.shows_times:
        return Delays(unmeasured=(f"The {cell.source.name} does not show how long calls took.",))
    return judge_timings(timings_of(cell), hosts_of(cell, cell.ranks), cell.untraced)


def judge_timings(timings: Mapping[int, Timing], hosts: Mapping[int, str], missing: Collection[int] = ()) -> Delays:
    """Say who held the job up. `missing` are the ranks of which nothing is known, not even that they were idle."""
    crowded = crowded_ranks(timings, hosts)
    holdups: list[Holdup] = []
    unlike: list[int] = []
    for team in teams_of(timings):
        if any(timing.may_have_polled for timing in team.values()):
            continue
        workloads = workloads_of(team)
        peers = peers_of_busiest(workloads)
        if len(peers) < 2:
            unlike += [workload.rank for workload in peers]
            continue
        weighed = [each for each in _holdups_in(peers, workloads, crowded) if each.holdup.seconds >= _LEAST_ROW_SECONDS]
        sure_seconds = sum(each.sure_seconds for each in weighed)
        for each in weighed:
            is_notable = _is_notable(each, sure_seconds)
            if missing and not _has_waited_for_nobody(each.holdup, timings):
                is_notable = False
            holdups.append(dataclasses.replace(each.holdup, is_notable=is_notable))
    holdups.sort(key=lambda holdup: -holdup.seconds)
    return Delays(tuple(holdups), tuple(_unmeasured(timings, missing, unlike)), timings)


def _holdups_in(peers: Sequence[Workload], team: Sequence[Workload], crowded: Collection[int]) -> list[WeighedHoldup]:
    holdups = late_ranks(peers, team, crowded)
    late: dict[int, float] = {}
    for each in holdups:
        late.update(each.holdup.ranks)
    for turns in pauses_in_turn(peers, late):
        alike = [each for each in holdups if _have_one_cause(turns, each)]
        holdups = [each for each in holdups if each not in alike]
        holdups.append(functools.reduce(_with_lateness, alike, turns))
    return holdups


def _have_one_cause(turns: WeighedHoldup, late: WeighedHoldup) -> bool:
    is_same_spot = identity(turns.holdup.losses[0].spot) == identity(late.holdup.losses[0].spot)
    return is_same_spot and 2 * turns.sure_seconds >= late.holdup.seconds


def _with_lateness(turns: WeighedHoldup, late: WeighedHoldup) -> WeighedHoldup:
    """Make one holdup of pauses in turn and of the ranks that pause more than the others."""
    ranks = Counter(turns.holdup.ranks) + Counter(late.holdup.ranks)
    scale = ranks.total() / turns.holdup.seconds
    spots = tuple(dataclasses.replace(each, lost=each.lost * scale) for each in turns.holdup.spots)
    holdup = dataclasses.replace(turns.holdup, ranks=dict(ranks.most_common()), spots=spots)
    return WeighedHoldup(holdup, turns.sure_seconds + late.sure_seconds)


def _is_notable(weighed: WeighedHoldup, sure_seconds_of_team: float) -> bool:
    holdup = weighed.holdup
    if holdup.run_seconds < _SHORT_RUN_SECONDS and not _is_plain_at_once(weighed):
        return False
    if holdup.steps < _FEW_STEPS and weighed.sure_seconds < max(_SHORT_RUN_SECONDS, holdup.run_seconds / 4):
        return False
    if weighed.sure_seconds < _LEAST_SHARE * holdup.run_seconds:
        return False
    return sure_seconds_of_team >= max(NOTABLE_SHARE * holdup.run_seconds, _LEAST_SECONDS)


def _is_plain_at_once(weighed: WeighedHoldup) -> bool:
    """Whether the same ranks were late in nearly all of many steps, and by more than the rest of the step."""
    holdup = weighed.holdup
    if holdup.is_in_turn or holdup.run_seconds < LEAST_RUN_SECONDS:
        return False
    return holdup.late_steps >= max(_MANY_STEPS, 0.9 * holdup.steps) and 2 * weighed.sure_seconds >= holdup.run_seconds


def _has_waited_for_nobody(holdup: Holdup, timings: Mapping[int, Timing]) -> bool:
    """Whether the latest rank hardly waited. If it did, a rank of which nothing is known may have been later still."""
    timing = timings[next(iter(holdup.ranks))]
    return timing.waited < _NEGLIGIBLE_SHARE * timing.seconds


def _unmeasured(timings: Mapping[int, Timing], missing: Collection[int], unlike: Collection[int]) -> Iterator[str]:
    if len(timings) < 2:
        yield "Delays were not measured, since no two ranks made calls in a loop."
        return
    if missing:
        yield f"The time of {label(missing)} was not measured."
    if unlike:
        yield f"The pace was set by {label(unlike)}, but no other rank does the same work, so nothing was compared."
    least = min(timings.values(), key=lambda timing: timing.in_programs)
    if least.device_cpu is None and least.in_programs > _NEGLIGIBLE_SHARE * least.seconds:
        yield (
            f"Who was late inside the programs, which took {least.in_programs / least.seconds:.0%} of the run, was "
            "not measured: a device that waits for another looks as busy as one that works."
        )
    if not any(timing.sampled for timing in timings.values()):
        yield "Lines and reasons were not measured, since the trace has no samples of the ranks' stacks."
    if polling := [rank for rank, timing in timings.items() if timing.may_have_polled]:
        yield f"The waits of {label(polling)} were not measured, since without stacks polling looks like work."
