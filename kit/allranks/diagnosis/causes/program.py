"""`program`: collectives that look alike, in compiled programs that differ."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from allranks.diagnosis.divergence.differences import Difference, Edit
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, sides_of
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.trace.cell import Call, Cell
from allranks.trace.packing import unpack
from allranks.trace.records import Kind
from allranks.trace.tables import Operation, bare_name


def replaced_calls(evidence: Evidence) -> list[Difference]:
    """`mismatch` comes first, and takes those in which a collective differs."""
    return evidence.edits(Edit.REPLACE)


_SAME_VALUES = (
    "All ranks must compile the same program. A Python value or NumPy array that the function reads is baked into "
    "it: make that equal on all ranks, or pass what differs as a sharded argument."
)
_SAME_LINES = (
    "The programs compute the same, but on CPUs jax 0.12 pairs collectives by a fingerprint that includes source "
    "lines, so they would hang. Make the first call, or `.lower()`, from the same line on all ranks."
)
_CACHED_FINGERPRINT = (
    "The programs compute the same, but on CPUs jax 0.12 pairs collectives by a fingerprint, and a program from the "
    "cache has another than one that was just compiled. So they would hang."
)
_NO_CACHE = (
    "On CPUs, turn the persistent cache off: JAX_ENABLE_COMPILATION_CACHE=false. A shared folder does not help there, "
    "since only rank 0 writes, and each rank has keys of its own. So the ranks part whenever a program is compiled "
    "again: in the next run, or after jax.clear_caches()."
)
_SAME_MESH = "Build the mesh from the same list of devices, in one order, on all ranks."
_SAME_ORDER = (
    "The ranks gave XLA the same program, and it scheduled the collectives differently. Use the same compiler flags on "
    "all ranks, and let them share their tuning, or turn it off with XLA_FLAGS=--xla_gpu_autotune_level=0."
)
_MOST_SETTINGS = 6


def explain(evidence: Evidence, difference: Difference) -> Explanation:
    odd, usual = difference.pair
    cached = [evidence.graph.compilations.is_from_the_cache(call) for call in (odd, usual)]
    if odd.operation.program == usual.operation.program and cached[0] != cached[1]:
        return _explain_cache(difference, odd if cached[0] else usual)
    what, versions, advice = _first_difference(odd.operation, usual.operation)
    details = ["The first difference:", *_by_side(difference, versions), *other_history(evidence.cell, difference)]
    if difference.culprits:
        summary = f"{subject(difference.culprits, 'runs', 'run')} another program: {what} differs"
    else:
        summary, details = f"the ranks run different programs: {what} differs", [TIE, *details]
    return Explanation(summary, sides_of(difference.calls), details, advice)


def _explain_cache(difference: Difference, cached: Call) -> Explanation:
    [ranks] = (side for side in difference.sides if cached.rank in side)
    summary = f"only {label(ranks)} took {cached.operation.name} from the persistent cache"
    return Explanation(summary, sides_of(difference.calls), [_CACHED_FINGERPRINT], _NO_CACHE)


def _first_difference(a: Operation, b: Operation) -> tuple[str, Sequence[str], str]:
    if a.devices != b.devices:
        return "the mesh order", [f"devices {list(each.devices[:32])}" for each in (a, b)], _SAME_MESH
    if a.program == b.program:
        places = _first_lines(unpack(a.locations), unpack(b.locations))
        return "a source location", places or ["the same lines, but another column or order of calls"] * 2, _SAME_LINES
    if arguments := _first_arguments(a, b):
        return "an argument", arguments, "Pass arrays of the same shape, dtype and sharding on all ranks."
    texts = [unpack(each.text) for each in (a, b)]
    if a.is_deserialised != b.is_deserialised:  # the one has compiled instructions, and the other lowered ones
        texts = [[line for line in text if line.startswith("collective ")] for text in texts]
    lines = _first_lines(*texts) or ["(beyond what the trace keeps)"] * 2
    if all(line.startswith("collective ") for line in lines):
        return "the order of its collectives", lines, _SAME_ORDER
    constants = [re.search(r"= (\S+?)(?:\{[\d,]*\})? constant\((.*?)\)?$", line) for line in lines]
    if all(constants):
        return "a constant", [f"{match[1]} {match[2]}" for match in constants if match], _SAME_VALUES
    return "an instruction", lines, _SAME_VALUES


def _first_arguments(a: Operation, b: Operation) -> Sequence[str]:
    pairs = zip_longest(a.arguments, b.arguments, fillvalue="no such argument")
    return next(((x, y) for x, y in pairs if x.partition(": ")[2] != y.partition(": ")[2]), ())


def _first_lines(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    start = next((i for i, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b), None)
    if start is None:
        return []
    ours, theirs = ours[start : start + 200], theirs[start : start + 200]
    changes = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    _, i, i_end, j, j_end = next(change for change in changes if change[0] != "equal")
    return [lines[0].strip() if lines else "(nothing here)" for lines in (ours[i:i_end], theirs[j:j_end])]


def _by_side(difference: Difference, versions: Sequence[str]) -> list[str]:
    sides = {rank: side for side in difference.sides for rank in side}
    return [f"  {label(sides[call.rank])}: {text}" for call, text in zip(difference.pair, versions)]


def other_arguments(difference: Difference) -> list[str]:
    arguments = _first_arguments(*(call.operation for call in difference.pair))
    return ["The first argument that differs:", *_by_side(difference, arguments)] if arguments else []


def other_history(cell: Cell, difference: Difference) -> Iterator[str]:
    """What else may have led to calls that differ, and who has yet to make one."""
    reasons = {side[0]: recompiled_before(cell, difference.calls[side[0]]) for side in difference.sides[:8]}
    if len(set(reasons.values())) > 1:
        yield from (f"Rank {rank} {reason}." for rank, reason in reasons.items() if reason)
    yield from other_settings(cell, sorted(difference.calls))
    if late := difference.pair[0].group.members - difference.calls.keys():
        yield f"The trace shows no call of {label(late)} at this position."


def recompiled_before(cell: Cell, call: Call) -> str:
    events = cell.ranks[call.rank].events
    for event in events[events["start"] < call.start][:-200:-1]:
        if event["kind"] == Kind.COLLECTIVE:
            break
        operation = cell.call(call.rank, event).operation
        if operation.reason and (operation.user or bare_name(operation.name) == bare_name(call.operation.name)):
            return f"compiled {operation.name} again: {operation.reason}"
    return ""


def other_settings(cell: Cell, ranks: Sequence[int]) -> list[str]:
    """Versions, jax.config options and XLA flags that are not the same on all ranks."""
    settings = {rank: cell.ranks[rank].settings for rank in ranks if cell.ranks[rank].settings}
    distinct = alike(settings, lambda values: tuple(values.items()))
    lines = []
    for key in sorted({key for group in distinct for key in settings[group[0]]}) if len(distinct) > 1 else ():
        values = {rank: own.get(key, "unset") for rank, own in settings.items()}
        if len(groups := alike(values)) > 1:
            lines.append(f"{key} is {'; '.join(f'{values[group[0]]} on {label(group)}' for group in groups[:4])}.")
    return lines[:_MOST_SETTINGS]
