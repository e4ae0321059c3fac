"""Make one job of what its hosts have each kept: pick its folders among their runs, and give its ranks one end."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from allranks.english import listed
from allranks.errors import AllranksError
from allranks.trace import layout
from allranks.trace.entries.cells import Begin, Cut
from allranks.trace.entries.process import Identity
from allranks.trace.layout import Manifest
from allranks.trace.reading.rank_trace import RankTrace
from allranks.trace.reading.run import Run
from allranks.trace.storage.interface import Location

Runs = dict[Location, Manifest]  # by each run's own folder

_SAME_JOB_SECONDS = 1800  # by which the hosts of a job may seem to have begun apart, without a word on it
_ONE_JOB = "Give the folders of one job."


def newest_job(hosts: Sequence[Runs]) -> Runs:
    """Return each host's part of the newest job, if it has one, the latest first.

    A job is older if some host has run another after it. Only where no host tells are their clocks compared.
    """
    began: dict[str, int] = {}
    older = set()
    for runs in hosts:
        newest = _newest(runs)
        job = _job_of(newest)
        began[job] = max(runs[newest].created, began.get(job, 0))
        older |= set(map(_job_of, runs)) - {job}
    job = max(began, key=lambda job: (job not in older, began[job]))

    parts = {}
    for runs in hosts:
        if own := {folder: manifest for folder, manifest in runs.items() if _job_of(folder) == job}:
            parts[_newest(own)] = own[_newest(own)]
    if not job:
        _check_no_rank_twice(parts)
    return dict(sorted(parts.items(), key=lambda part: -part[1].created))


def _newest(runs: Runs) -> Location:
    return max(runs, key=lambda folder: runs[folder].created)


def _job_of(run: Location) -> str:
    """What the names of a job's folders share; nothing if the user chose the name.

    Where a launcher gives jobs the same id, each host counts them by itself.
    """
    if run.name.startswith(layout.RUN_PREFIX):
        return re.sub(r"\.[0-9]+$", "", run.name)
    return ""


def _check_no_rank_twice(parts: Runs) -> None:
    holders: dict[int, Location] = {}
    for folder in parts:
        for rank in layout.ranks_in(folder.list(layout.RANK_PREFIX)):
            if holders.setdefault(rank, folder) != folder:
                raise AllranksError(f"{holders[rank]} and {folder} both hold a rank {rank}. {_ONE_JOB}")


def check_one_job(run: Run, parts: Runs) -> None:
    """Raise if the ranks that were read from these folders say that they are of different jobs."""
    jobs: set[tuple[str, int]] = set()
    for trace in run.ranks.values():
        jobs.update((identity.run, identity.size) for identity in trace.all(Identity)[-1:])
    if len(jobs) > 1:
        raise AllranksError(f"{listed([str(folder) for folder in parts])} hold different jobs. {_ONE_JOB}")


def remarks_on_choice(hosts: Sequence[Runs], parts: Runs) -> Iterator[str]:
    """Yield a sentence for each way in which the user may have meant other runs than these `parts`."""
    name = next(iter(parts)).name
    if left_out := [str(_newest(runs)) for runs in hosts if parts.keys().isdisjoint(runs)]:
        yield f"This is the newest job, {name}. These are of others, and were left out: {listed(left_out)}."
    elif any(len(runs) > 1 for runs in hosts):
        yield f"The folders hold several runs. This is the newest, {name}."
    times = [manifest.created for manifest in parts.values()]
    seconds_apart = (max(times) - min(times)) / 1e9
    if seconds_apart > _SAME_JOB_SECONDS:
        yield f"By their hosts' clocks the folders were begun {seconds_apart / 60:,.0f} min apart. Are they of one job?"


def share_cut(run: Run) -> None:
    """Let the cut of `--abort` hold for the ranks whose agents never heard of it. They died of it all the same.

    No clocks are compared: each rank counts its time from when it joined, which all do together.
    """
    traces = [trace for trace in run.ranks.values() if any(begin.recorded for begin in trace.all(Begin))]
    cuts: dict[Cut, int] = {}
    for trace in traces:
        for cut in trace.all(Cut)[:1]:
            if cut.reason != "interrupt":  # a scheduler may signal some hosts and not others
                cuts[cut] = cut.time - _origin(trace)
    if not cuts:
        return
    first = min(cuts, key=cuts.__getitem__)
    for trace in traces:
        moment = _origin(trace) + cuts[first]
        if not trace.all(Cut) and moment <= trace.clock:
            trace.add(Cut(first.cell, moment, first.reason))


def _origin(trace: RankTrace) -> int:
    beginnings: list[Begin | Identity] = [*trace.all(Begin), *trace.all(Identity)]
    return max(entry.time for entry in beginnings)
