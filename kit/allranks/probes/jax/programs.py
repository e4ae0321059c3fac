"""Describe a compiled program once, so that each launch of it costs little."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

from allranks.probes import frames
from allranks.probes.hlo import hlo
from allranks.probes.hlo.hlo_groups import Groups
from allranks.probes.jax import jax_private
from allranks.probes.jax.jax_private import Executable
from allranks.probes.jax.witnesses import Witnesses
from allranks.probes.recorder import Recorder
from allranks.trace import ranges
from allranks.trace.entries import Collective, Frame, Operation, innermost_of_user
from allranks.trace.packing import pack
from allranks.trace.records import Kind, digest

_MPI_CALL = re.compile(r'custom_call_target="(?:allranks_)?mpi_\w+_ffi"')
_PARAMETER = re.compile(r'^\s+(?:ROOT )?%?(\S+) = (\w+\[[^\]]*\])\S* parameter\((\d+)\)(?:.*op_name="([^"]*)")?', re.M)
_MOST_LISTED = 2000


@dataclass(slots=True)
class Program:
    """What the record of each launch says about a program, and how its end is seen."""

    kind: int
    operation: int
    witnesses: Witnesses
    group: int = 0
    ranks: frozenset[int] = frozenset()
    signature: int = 0
    over_gloo: bool = False
    checks_values: bool = False
    watched: tuple[int, ...] = ()  # the inputs that are compared at every launch
    has_large_inputs: bool = False  # others that must be equal on all ranks
    named_in_cell: int = -1
    names_left: int = 0  # launches in that cell whose operands will still be looked up


def describe(executable: Executable, recorder: Recorder) -> Program | None:
    """None for a program that communicates nothing."""
    devices = executable.devices()
    if len(devices) == 1 and not executable.has_ordered_effects:
        return None
    text = executable.text()
    witnesses = Witnesses(executable.aliased_results(text))
    if len(devices) == 1:
        if not _MPI_CALL.search(text):
            return None
        return Program(Kind.PROGRAM, recorder.operation(Operation(executable.name)), witnesses)
    found = hlo.collectives(text, len(devices)) if hlo.has_collectives(text) else []
    instructions = [instruction for instruction in found if any(len(set(group)) > 1 for group in instruction.groups)]
    if not instructions:
        return None
    owners = [device.process_index for device in devices]
    meetings = {groups: _meetings(groups, owners) for groups in {instruction.groups for instruction in instructions}}
    members = _connected(devices[0].client.process_index(), set().union(*meetings.values()))
    spelled = {groups: " | ".join(map(ranges.spell, sorted(sets, key=sorted))) for groups, sets in meetings.items()}
    operation = _operation(executable, text, instructions, spelled, tuple(device.id for device in devices))
    if len(members) == 1:
        return Program(Kind.LOCAL, recorder.operation(operation), witnesses)
    located = jax_private.pairs_by_source_location(devices[0].platform)
    signature = digest(operation.program, executable.fingerprint if located else b"")
    return Program(
        Kind.COLLECTIVE,
        recorder.operation(operation),
        witnesses,
        group=recorder.group(members),
        ranks=frozenset(members),
        signature=signature,
        over_gloo=devices[0].platform == "cpu",
        checks_values=not jax_private.launches_local_data(),
    )


def _meetings(groups: Groups, owners: list[int]) -> set[frozenset[int]]:
    """The sets of ranks that meet, for groups given as positions in the device assignment."""
    return {frozenset(owners[position] for position in group if position < len(owners)) for group in groups}


def _connected(rank: int, meetings: set[frozenset[int]]) -> set[int]:
    """The ranks that this one depends on. Other parts of the same mesh may run the program at their own pace."""
    members = {rank}
    while True:
        joined = [meeting for meeting in meetings if meeting & members]
        if not joined:
            return members
        members.update(*joined)
        meetings = meetings.difference(joined)


def _operation(
    executable: Executable,
    text: str,
    instructions: list[hlo.Instruction],
    spelled: dict[Groups, str],
    ids: tuple[int, ...],
) -> Operation:
    lines = executable.canonical_lines()
    collectives = tuple(
        Collective(
            i.kind,
            i.shape[:20_000],
            i.reduction,
            spelled[i.groups],
            i.context,
            innermost_of_user(frames.describe(i.frames)),
        )
        for i in instructions[:_MOST_LISTED]
    )
    return Operation(
        name=_readable_name(executable.name, collectives[0].frame),
        collectives=collectives,
        program=digest(hashlib.blake2b("\n".join(lines).encode()).digest(), ids),
        arguments=_arguments(text),
        devices=ids,
        text=pack(lines),
        locations=pack(hlo.locations(text)),
    )


def _readable_name(name: str, frame: Frame | None) -> str:
    """pmap calls every program `_fun`, and JAX's own functions have a leading underscore."""
    if name == "_fun" and frame and frame.function:
        return frame.function.rpartition(".")[2]
    return name.strip("_") or name


def _arguments(text: str) -> tuple[str, ...]:
    """The entry computation's parameters, with the shape that each has on one device."""
    found = sorted(_PARAMETER.findall(text[text.find("\nENTRY ") :]), key=lambda match: int(match[2]))
    named = ((given.replace("\\", "") or name, shape) for name, shape, _, given in found[:_MOST_LISTED])
    return tuple(f"{name}: {shape} on each device" for name, shape in named)
