"""`program`: collectives that look alike, in compiled programs that differ."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from allranks.diagnosis.causes.circumstances import other_history
from allranks.diagnosis.divergence.differences import Difference, Edit
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, sides_of
from allranks.english import label, subject
from allranks.trace.cell import Call
from allranks.trace.packing import unpack
from allranks.trace.tables import Operation


def replaced_calls(evidence: Evidence) -> list[Difference]:
    """Calls at one position that differ. `mismatch` comes first, and takes those in which a collective does."""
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
    "since only rank 0 writes, and each rank has keys of its own. So the ranks diverge whenever a program is "
    "compiled again: in the next run, or after jax.clear_caches()."
)
_SAME_MESH = "Build the mesh from the same list of devices, in one order, on all ranks."
_SAME_ORDER = (
    "The ranks gave XLA the same program, and it scheduled the collectives differently. Use the same compiler flags on "
    "all ranks, and let them share their tuning, or turn it off with XLA_FLAGS=--xla_gpu_autotune_level=0."
)
_MOST_DEVICES = 32
_MOST_LINES = 200  # that are matched up after the first that differs
_CONSTANT = re.compile(r"= (\S+?)(?:\{[\d,]*\})? constant\((.*?)\)?$")


class _Contrast(NamedTuple):
    """The first thing in which two programs differ."""

    what: str
    ours: str
    theirs: str
    advice: str


def explain(evidence: Evidence, difference: Difference) -> Explanation:
    odd, usual = difference.pair
    if odd.operation.program == usual.operation.program:
        cached = [call for call in (odd, usual) if evidence.graph.compilations.is_from_the_cache(call)]
        if cached:
            return _explain_cache(difference, cached)
    contrast = _first_difference(odd.operation, usual.operation)
    details = ["The first difference:", *_by_side(difference, contrast.ours, contrast.theirs)]
    details += other_history(evidence.cell, difference)
    if difference.culprits:
        summary = f"{subject(difference.culprits, 'runs', 'run')} another program: {contrast.what} differs"
    else:
        summary = f"the ranks run different programs: {contrast.what} differs"
        details.insert(0, TIE)
    return Explanation(summary, sides_of(difference.calls), details, contrast.advice)


def _explain_cache(difference: Difference, cached: Sequence[Call]) -> Explanation:
    name = cached[0].function
    summary = f"only {label(difference.side_of(cached[0].rank))} took {name} from the persistent cache"
    if len(cached) > 1:
        summary = f"the ranks took different copies of {name} from the persistent cache"
    return Explanation(summary, sides_of(difference.calls), [_CACHED_FINGERPRINT], _NO_CACHE)


def _first_difference(a: Operation, b: Operation) -> _Contrast:
    if a.devices != b.devices:
        return _Contrast("the mesh order", _devices(a), _devices(b), _SAME_MESH)
    if a.program == b.program:
        unknown = "the same lines, but another column or order of calls"
        places = _first_lines(unpack(a.locations), unpack(b.locations), unknown)
        return _Contrast("a source location", *places, _SAME_LINES)
    if arguments := _first_arguments(a, b):
        return _Contrast("an argument", *arguments, "Pass arrays of the same shape, dtype and sharding on all ranks.")
    return _first_instructions(a, b)


def _devices(operation: Operation) -> str:
    return f"devices {list(operation.devices[:_MOST_DEVICES])}"


def _first_instructions(a: Operation, b: Operation) -> _Contrast:
    our_text, their_text = unpack(a.text), unpack(b.text)
    if a.is_deserialised != b.is_deserialised:  # the one has compiled instructions, and the other lowered ones
        our_text = [line for line in our_text if _is_collective(line)]
        their_text = [line for line in their_text if _is_collective(line)]
    ours, theirs = _first_lines(our_text, their_text, "(beyond what the trace keeps)")
    if _is_collective(ours) and _is_collective(theirs):
        return _Contrast("the order of its collectives", ours, theirs, _SAME_ORDER)
    our_constant, their_constant = _constant(ours), _constant(theirs)
    if our_constant and their_constant:
        return _Contrast("a constant", our_constant, their_constant, _SAME_VALUES)
    return _Contrast("an instruction", ours, theirs, _SAME_VALUES)


def _is_collective(line: str) -> bool:
    return line.startswith("collective ")


def _constant(line: str) -> str | None:
    """The shape and value of an instruction that is a constant."""
    if match := _CONSTANT.search(line):
        return f"{match[1]} {match[2]}"
    return None


def _first_arguments(a: Operation, b: Operation) -> tuple[str, str] | None:
    """The first arguments that differ in more than their names."""
    for ours, theirs in zip_longest(a.arguments, b.arguments, fillvalue="no such argument"):
        if ours.partition(": ")[2] != theirs.partition(": ")[2]:
            return ours, theirs
    return None


def _first_lines(ours: Sequence[str], theirs: Sequence[str], if_equal: str) -> tuple[str, str]:
    """What each of two texts has where they first differ."""
    for start, (a, b) in enumerate(zip_longest(ours, theirs)):
        if a != b:
            return _first_change(ours[start : start + _MOST_LINES], theirs[start : start + _MOST_LINES])
    return if_equal, if_equal


def _first_change(ours: Sequence[str], theirs: Sequence[str]) -> tuple[str, str]:
    changes = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    _, our_start, our_stop, their_start, their_stop = next(change for change in changes if change[0] != "equal")
    return _first_line(ours[our_start:our_stop]), _first_line(theirs[their_start:their_stop])


def _first_line(lines: Sequence[str]) -> str:
    if not lines:
        return "(nothing here)"
    return lines[0].strip()


def _by_side(difference: Difference, ours: str, theirs: str) -> list[str]:
    """A line for each call of `difference.pair`, after the ranks of its side."""
    odd, usual = difference.pair
    return [
        f"  {label(difference.side_of(odd.rank))}: {ours}",
        f"  {label(difference.side_of(usual.rank))}: {theirs}",
    ]


def other_arguments(difference: Difference) -> list[str]:
    """Lines on the first argument in which the sides' programs differ, if there is one."""
    odd, usual = difference.pair
    if arguments := _first_arguments(odd.operation, usual.operation):
        return ["The first argument that differs:", *_by_side(difference, *arguments)]
    return []
