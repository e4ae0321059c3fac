"""Notes on ranks that traced or compiled in ways that ran here, but may hang or differ elsewhere."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import msgspec
import numpy as np

from allranks.diagnosis.causes.compile import CACHE_ADVICE, CONSTANT_ADVICE, spell_constants
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import MOST_NOTES
from allranks.diagnosis.grouping import differ, first_value
from allranks.diagnosis.pairing.compilations import Compilations, differing_constants, joint_compilations
from allranks.diagnosis.pairing.deserialised import counterparts
from allranks.english import label, subject
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries.base import Frame, at_line
from allranks.trace.masks import has_flag
from allranks.trace.records import CAPACITY, Flag, Kind
from allranks.trace.tables import bare_name

_ON_ALL = "Run that line on all ranks, or work on a rank's own part, such as x.addressable_data(0)."
_OWN_PROGRAMS = "Each rank computes its shards with its own, and on GPUs that hangs whenever XLA has kernels to tune."
_SAME_PROGRAM = (
    "Give it the same shapes, static arguments and Python values on all ranks. Work that is a rank's own belongs on "
    "its own devices, outside jax.set_mesh."
)


def calls_while_tracing(evidence: Evidence) -> Iterator[str]:
    for call, *_ in evidence.flagged(Flag.TRACING):
        yield (
            f"{call.describe()}{at_line(call.frame)} runs while JAX traces a function, not when the function runs. "
            "Warning: it will hang as soon as one rank recompiles alone. Move it out of the jitted function."
        )


def lone_compilations(evidence: Evidence) -> Iterator[str]:
    """On whatever devices: the compilations that some members left out, which could hang a job on GPUs."""
    cell, compilations = evidence.cell, evidence.graph.compilations
    if cell.cut or not all(map(_shows_all_compilations, cell.ranks.values())):
        return
    lone: dict[tuple[Frame | None, frozenset[int]], Call] = {}
    have_rivals: set[int] = set()
    for calls in compilations.rivals:
        have_rivals.update(call.signature for call in calls.values())
    for call in _first_of_each_program(cell):
        if call.signature in have_rivals:
            continue
        missing = compilations.missing(call.group.members, call.signature)
        if _is_on_cpus(cell, call) and missing <= compilations.cached(call):
            continue  # there only rank 0 ever hits the persistent cache, whatever its folder
        if traced := missing.intersection(cell.ranks):
            lone.setdefault((call.frame, traced), call)
    for (_, missing), call in list(lone.items())[:MOST_NOTES]:
        yield _on_lone_compilation(compilations, call, missing)


def other_programs(evidence: Evidence) -> list[str]:
    """Programs that span ranks, and that each rank has compiled in its own way. No collective has stopped them.

    That proves no result wrong: each shard may be meant to come from its own rank's program.
    """
    by_line: dict[Frame | None, str] = {}
    for calls in evidence.graph.compilations.rivals:
        call = first_value(calls)
        what = f"{label(calls).capitalize()} compiled different programs for {call.operation.name}{at_line(call.frame)}"
        advice = _SAME_PROGRAM
        if constants := differing_constants(evidence.cell, calls):
            what += f": a constant is {spell_constants(constants)}"
            advice = CONSTANT_ADVICE
        by_line.setdefault(call.frame, f"{what}. {_OWN_PROGRAMS} {advice}")
    return list(by_line.values())[:MOST_NOTES]


def _shows_all_compilations(seen: RankCell) -> bool:
    """Whether a rank has ended, and its ring still holds all that it has ever compiled."""
    if not seen.ended or seen.overwritten or seen.torn or seen.damaged:
        return False
    return bool(seen.events["serial"].max(initial=0) <= CAPACITY)


def _first_of_each_program(cell: Cell) -> Iterator[Call]:
    """One call for each program of this cell that reached XLA. All ranks have much the same ones."""
    known: set[int] = set()
    for rank, seen in cell.ranks.items():
        events = joint_compilations(seen.events)
        events = events[~has_flag(events, Flag.CACHED)]
        for row, signature in enumerate(events["signature"].tolist()):
            if signature not in known:
                known.add(signature)
                yield cell.call(rank, events[row])


def _is_on_cpus(cell: Cell, call: Call) -> bool:
    return cell.ranks[call.rank].settings.get("backend") == "cpu" and not call.flags & Flag.SHARED


def _on_lone_compilation(compilations: Compilations, call: Call, missing: frozenset[int]) -> str:
    who = label(compilations.compiled(call)).capitalize()
    if cached := compilations.cached(call):
        how = f"which {label(cached)} took from the persistent cache"
        advice = CACHE_ADVICE
    else:
        how = f"a program that {subject(missing, 'is', 'are')} part of but did not compile"
        advice = _ON_ALL
    where = "Without the guard" if call.flags & Flag.SHARED else "On GPUs"
    return (
        f"{who} compiled {call.operation.name}{at_line(call.frame)}, {how}. "
        f"{where} that hangs whenever XLA has kernels to tune, since ranks share that work. {advice}"
    )


def deserialised_programs(evidence: Evidence) -> list[str]:
    notes = []
    for copy, compiled in counterparts(evidence.cell):
        if copy.operation.tuning != compiled.operation.tuning:
            notes.append(
                f"Rank {copy.rank} deserialised {copy.operation.name}, which rank {compiled.rank} compiled to other "
                "instructions. Their arguments and collectives agree, so that runs. What they compute was not compared."
            )
    return notes[:MOST_NOTES]


def other_tunings(evidence: Evidence) -> Iterator[str]:
    cell = evidence.cell
    tuned = {key: operation for key, operation in cell.tables.operations.items() if operation.tuning}
    if not tuned:
        return
    versions: dict[int, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))  # by program and rank
    for rank, seen in cell.ranks.items():
        for key in tuned.keys() & np.unique(seen.events["operation"]).tolist():
            versions[tuned[key].program][rank].add(tuned[key].tuning)
    uneven = {program for program, by_rank in versions.items() if differ(map(frozenset, by_rank.values()))}
    if names := sorted({operation.name for operation in tuned.values() if operation.program in uneven}):
        yield (
            f"The ranks compiled {', '.join(names[:MOST_NOTES])} to different instructions, as happens when each "
            "tunes alone. The collectives agree, so that runs, but results may differ between ranks by rounding."
        )


def other_locations(evidence: Evidence) -> Iterator[str]:
    """The first launch whose programs differ in nothing but their source lines."""
    for alignment in evidence.alignments.values():
        position = alignment.first_unequal("operation")
        if not position:
            continue
        calls = alignment.calls_at(position)
        launch = first_value(calls)
        if not launch.is_launch or differ((call.operation.program, call.operation.tuning) for call in calls.values()):
            continue
        if not differ(msgspec.structs.replace(call.operation, arguments=()) for call in calls.values()):
            continue  # only their arguments have other names
        # A program that some ranks kept from a failed cell says nothing about the code as it is now.
        if all(_has_compiled(evidence.cell, rank, launch) for rank in alignment.tracks):
            yield (
                f"The ranks compiled {launch.operation.name} from different source lines (collective {position}). "
                "That runs here, but hangs on CPUs with jax 0.12 and later."
            )
            return


def _has_compiled(cell: Cell, rank: int, launch: Call) -> bool:
    events = cell.ranks[rank].events
    for event in events[events["kind"] == Kind.COMPILE]:
        if bare_name(cell.call(rank, event).operation.name) == bare_name(launch.operation.name):
            return True
    return False
