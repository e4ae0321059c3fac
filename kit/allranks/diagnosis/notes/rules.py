"""What is worth a word, though it is no finding."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from allranks.diagnosis.causes import inputs, requests, shutdown, startup
from allranks.diagnosis.causes.values import unfetched_copies
from allranks.diagnosis.divergence import swaps
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import MOST_NOTES, Cause, sides_of
from allranks.diagnosis.notes import buffering, recompiles
from allranks.diagnosis.pairing import deserialised
from allranks.diagnosis.state.lifecycle import is_exiting, meetings
from allranks.diagnosis.state.stacks import current_line
from allranks.diagnosis.traffic import comms
from allranks.diagnosis.waiting.stragglers import waited_for
from allranks.diagnosis.waiting.waits import SHORT_WAIT_SECONDS
from allranks.english import label, subject
from allranks.errors import without_magics
from allranks.ranges import alike
from allranks.trace.cell import Call, Cell
from allranks.trace.entries import Found, at_line
from allranks.trace.records import Flag, Kind
from allranks.trace.tables import bare_name

STRAGGLER_SECONDS = 2.0


def notes(evidence: Evidence, cause: Cause) -> Iterator[str]:
    cell = evidence.cell
    yield from cell.gaps
    yield from cell.problems if cell.in_notebook else map(without_magics, cell.problems)
    yield from comms.unseen_calls(cell)
    if cell.no_values:
        yield "Values were not compared between ranks, because of --no-values."
    yield from _let_through(cell, cause)
    if cause is not Cause.COMPILE:
        yield from _made_while_tracing(cell)
    if cause in (Cause.ERROR, Cause.CRASH) and cell.cut == "timeout":
        for ranks, line in evidence.in_host_code():
            yield f"The timeout stopped {label(ranks)} in host code, at {line or 'an unknown line'}."
    if cause is Cause.NONE and cell.cut == "interrupt":
        yield from _where_interrupted(evidence)
    if cause is Cause.NONE:
        yield from _start_and_exit(cell)
        yield from recompiles.notes(cell)
        yield from evidence.graph.compilations.notes()
        yield from deserialised.notes(cell)
        yield from _other_tunings(evidence)
        yield from _other_locations(evidence)
        yield from _other_orders(evidence)
        yield from _stragglers(evidence)
        yield from inputs.notes(evidence)
        yield from requests.notes(evidence)
        yield from buffering.notes(evidence)
        for values in cell.values_found(Found.AT_END)[:MOST_NOTES]:
            why = "at rounding level" if values.rounding else "after a cell that not all ranks ran"
            yield f"The copies of {values.path} differ between ranks {why}: {values.difference}."
        yield from unfetched_copies(evidence)


def _where_interrupted(evidence: Evidence) -> Iterator[str]:
    for ranks, line in evidence.in_host_code():
        where = f"at {line}  {line.code.strip()}" if line else "running"
        yield f"{subject(ranks, 'was', 'were').capitalize()} still {where}"
    ranks_seen = evidence.cell.ranks.items()
    if exiting := [rank for rank, seen in ranks_seen if is_exiting(seen)]:
        yield f"{subject(exiting, 'was', 'were').capitalize()} still joining threads or running exit hooks."
    if ended := [rank for rank, seen in ranks_seen if seen.returned and rank not in exiting]:
        yield f"{label(ended).capitalize()} had ended."


def _start_and_exit(cell: Cell) -> Iterator[str]:
    if cell.recorded and cell.unfinished:
        yield (
            f"The trace tells of no end of {label(cell.unfinished)}. Unless the job still runs, the rest is missing: "
            "it was killed together with its agents, or the folder could no longer be written."
        )
    if starting := meetings(cell, at_exit=False):
        yield f"{subject(starting, 'is', 'are').capitalize()} still in {next(iter(starting.values())).call}."
    if late := shutdown.late_ranks(cell):
        line = current_line(cell.ranks[late[0]])
        yield f"The others wait at exit for {label(late)}" + (f", last seen at {line}." if line else ".")
    if lone := startup.lone_worlds(cell):
        yield f"MPI takes {label(lone)} for a world of one process, though the launcher started several."
    ways = {rank: seen.exited.how for rank, seen in cell.ranks.items() if seen.exited and seen.exited.is_fault}
    for ranks in alike(ways)[:MOST_NOTES]:
        yield f"After the script and its exit hooks had ended, {label(ranks)} died: {ways[ranks[0]]}."


def _flagged(cell: Cell, flag: int) -> list[list[Call]]:
    """For the first few lines with such a call, each rank's first."""
    by_site: dict[int, list[Call]] = defaultdict(list)
    for rank, seen in cell.ranks.items():
        events = seen.events[seen.events["flags"] & flag > 0]
        for row in np.sort(np.unique(events["site"], return_index=True)[1]) if len(events) else ():
            call = cell.call(rank, events[row])
            by_site[call.site_id].append(call)
    return list(by_site.values())[:MOST_NOTES]


def _let_through(cell: Cell, cause: Cause) -> Iterator[str]:
    """A rank that was let through after a long wait may just have had a slow peer. In a healthy run that is no news."""
    for calls in _flagged(cell, Flag.RELEASED):
        call, who = calls[0], label(call.rank for call in calls)
        text = f"The guard let {who} into {call.describe()}{at_line(call.frame)} early"
        if all(each.entered - each.start < SHORT_WAIT_SECONDS * 1e9 for each in calls):
            yield f"{text}, since a peer waited for it elsewhere."
            continue
        if cause is not Cause.NONE:
            yield f"{text}, in case a peer was waiting for it through a file or a socket."
        return  # it ran ahead from there on


def _made_while_tracing(cell: Cell) -> Iterator[str]:
    for call, *_ in _flagged(cell, Flag.TRACING):
        yield (
            f"{call.describe()}{at_line(call.frame)} runs while JAX traces a function, not when the function runs. "
            "Warning: it will hang as soon as one rank recompiles alone. Move it out of the jitted function."
        )


def _other_tunings(evidence: Evidence) -> Iterator[str]:
    cell = evidence.cell
    tuned = {key: operation for key, operation in cell.tables.operations.items() if operation.tuning}
    versions: dict[int, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))  # by program and rank
    for rank, seen in cell.ranks.items() if tuned else ():
        for key in tuned.keys() & np.unique(seen.events["operation"]).tolist():
            versions[tuned[key].program][rank].add(tuned[key].tuning)
    uneven = {program for program, by_rank in versions.items() if len(set(map(frozenset, by_rank.values()))) > 1}
    if names := sorted({operation.name for operation in tuned.values() if operation.program in uneven}):
        yield (
            f"The ranks compiled {', '.join(names[:MOST_NOTES])} to different instructions, as happens when each "
            "tunes alone. The collectives agree, so that runs, but results may differ between ranks by rounding."
        )


def _other_locations(evidence: Evidence) -> Iterator[str]:
    for alignment in evidence.alignments.values():
        position = alignment.first_unequal("operation")
        calls = list(alignment.calls_at(position).values()) if position else []
        call = calls[0] if len({(each.operation.program, each.operation.tuning) for each in calls}) == 1 else None
        # A program that some ranks kept from a failed cell says nothing about the code as it is now.
        if call and call.flags & Flag.LAUNCH and all(_has_compiled(evidence.cell, r, call) for r in alignment.tracks):
            yield (
                f"The ranks compiled {call.operation.name} from different source lines (collective {position}). "
                "That runs here, but hangs on CPUs with jax 0.12 and later."
            )
            return


def _other_orders(evidence: Evidence) -> Iterator[str]:
    for swap in filter(None, map(swaps.silent_swap, evidence.alignments.values())):
        sides = sides_of(swap.calls)
        names = " and ".join(side.name or str(side.frame) for side in sides[:2])
        yield (
            f"At collective {swap.position} ({sides[0].frame}), {names} meet, and the ranks use them in different "
            "orders. That is right for shuffled data or for taking turns, and wrong for the layers of a model."
        )
    for swap in swaps.between_threads(evidence.cell):
        yield (
            f"Threads launch collectives in another order on each rank ({sides_of(swap.calls)[0].frame}). That runs "
            "here, but hangs or mixes results on GPUs and before jax 0.12. Issue all collectives from one thread."
        )
    for call in itertools.islice(swaps.equal_from_several_threads(evidence.cell), MOST_NOTES):
        yield (
            f"Several threads issue the same {call.describe()}{at_line(call.frame)}, so their order was not checked. "
            "If they run at once, as in a pool, each rank may reach it with other data, and the results mix without "
            "an error. Issue all collectives from one thread."
        )


def _has_compiled(cell: Cell, rank: int, launch: Call) -> bool:
    events = cell.ranks[rank].events
    compiled = (cell.call(rank, event).operation for event in events[events["kind"] == Kind.COMPILE])
    return any(bare_name(operation.name) == bare_name(launch.operation.name) for operation in compiled)


def _stragglers(evidence: Evidence) -> Iterator[str]:
    longest = max((seen.seconds_since(seen.origin) for seen in evidence.cell.ranks.values()), default=0)
    if longest < STRAGGLER_SECONDS or evidence.cell.untraced:  # a rank without a trace may have been later still
        return
    seconds = waited_for(evidence.cell, evidence.alignments)
    total = sum(seconds.values())
    for rank, spent in seconds.items():
        if spent >= max(STRAGGLER_SECONDS, longest / 4, 0.75 * total):
            yield f"The others waited {spent:.1f} s in all for rank {rank}."
