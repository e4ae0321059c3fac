"""Describe a compiled program once, so that each launch of it costs little."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from allranks import ranges
from allranks.arrays.owners import ranks_of
from allranks.rank.probes import frames
from allranks.rank.probes.hlo import custom_calls
from allranks.rank.probes.hlo.collectives import Instruction, collectives_in, has_collectives, locations
from allranks.rank.probes.hlo.groups import Groups
from allranks.rank.probes.jax.agreement import agreement_on, hash_of
from allranks.rank.probes.jax.compiles import code_of
from allranks.rank.probes.jax.meshes import Shardings
from allranks.rank.probes.jax.private import jax_frames, keys, versions
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.witnesses import Witnesses
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries import Frame, innermost_of_user
from allranks.trace.packing import pack
from allranks.trace.privacy import public_instruction, public_path
from allranks.trace.records import Kind, digest
from allranks.trace.shapes import arrays_in
from allranks.trace.tables import MOST_COLLECTIVES, Collective, Operation, bare_name
from allranks.verbose import tolerate

_MPI_CALL = re.compile(f'custom_call_target="{custom_calls.MPI_TARGET}"')
_PARAMETER = re.compile(r'^\s+(?:ROOT )?%?(\S+) = (\w+\[[^\]]*\])\S* parameter\((\d+)\)(?:.*op_name="([^"]*)")?', re.M)
_MOST_ARGUMENTS = 2000
_WRAPPERS = ("_fun", "_unnamed_function")  # the programs of pmap, and of shard_map outside jit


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
    keys: frozenset[int] | None = None  # the inputs that are random keys, if that is known
    watched: tuple[int, ...] = ()  # the inputs that are compared at every launch
    has_large_inputs: bool = False  # others that must be equal on all ranks
    named_in_cell: int = -1
    names_left: int = 0  # launches in that cell whose operands will still be looked up


def describe(executable: Executable, recorder: Recorder) -> Program | None:
    """None for a program that is known to communicate nothing."""
    devices = executable.devices()
    if len(devices) == 1 and not executable.has_ordered_effects:
        return None
    text = executable.text()
    witnesses = _witnesses(executable, text)
    if len(devices) == 1:
        if not _MPI_CALL.search(text):
            return None
        return Program(Kind.PROGRAM, recorder.operation(Operation(executable.name)), witnesses)
    owners = ranks_of(devices)
    unseen = custom_calls.unknown_targets(text) if len(set(owners)) > 1 else ()
    slices = [getattr(device, "slice_index", 0) for device in devices]
    found = collectives_in(text, len(devices), slices) if has_collectives(text) else []
    instructions = [instruction for instruction in found if any(len(set(group)) > 1 for group in instruction.groups)]
    if not instructions:
        if not unseen:
            return None
        return Program(Kind.PROGRAM, recorder.operation(Operation(executable.name, unseen=unseen)), witnesses)
    meetings = {groups: _meetings(groups, owners) for groups in {instruction.groups for instruction in instructions}}
    members = _connected(_own_rank(devices), set().union(*meetings.values()))
    spelled = {groups: " | ".join(map(ranges.spell, sorted(sets, key=sorted))) for groups, sets in meetings.items()}
    operation = _operation(executable, text, instructions, spelled, unseen)
    if len(members) == 1:
        return Program(Kind.LOCAL, recorder.operation(operation), witnesses)
    located = versions.pairs_by_source_location(devices[0].platform)
    signature = digest(operation.program, executable.fingerprint if located else b"")
    if operation.outline and recorder.voter:
        recorder.voter.describe(signature, operation.outline, is_deserialised=operation.is_deserialised)
    return Program(
        Kind.COLLECTIVE,
        recorder.operation(operation),
        witnesses,
        group=recorder.group(members),
        ranks=frozenset(members),
        signature=signature,
        over_gloo=devices[0].platform == "cpu",
        checks_values=not jax_frames.launches_local_data(),
        keys=keys.positions(executable),
    )


def _witnesses(executable: Executable, text: str) -> Witnesses:
    with tolerate("find a program's donated results", AttributeError):  # they only guide the choice of a witness
        return Witnesses(executable.aliased_results(text))
    return Witnesses()


def _own_rank(devices: list[Any]) -> int:
    own = [device for device in devices if device.process_index == device.client.process_index()]
    return ranks_of(own)[0] if own else -1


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
    instructions: list[Instruction],
    spelled: dict[Groups, str],
    unseen: tuple[str, ...],
) -> Operation:
    devices = executable.devices()
    ids = tuple(device.id for device in devices)
    agreement = agreement_on(executable, devices[0].platform, instructions)
    parameters = _parameters(text)
    shardings = _shardings(executable, parameters, len(ids))
    library_function = _library_function(executable)
    collectives = tuple(
        Collective(
            i.kind,
            i.shape[:20_000],
            i.reduction,
            spelled[i.groups],
            i.context,
            _own_frame(i, library_function),
            shardings.axes_of(i),
            shardings.gathers_whole(i),
            i.kernel,
        )
        for i in instructions[:MOST_COLLECTIVES]
    )
    return Operation(
        name=_readable_name(executable.name, collectives[0].frame),
        collectives=collectives,
        program=hash_of(agreement.lines, ids),
        arguments=tuple(f"{name}: {shape} on each device" for name, shape in parameters[:_MOST_ARGUMENTS]),
        devices=ids,
        text=pack([public_instruction(line) for line in agreement.lines]),
        locations=pack(locations(text)),
        tuning=agreement.tuning,
        outline=digest(agreement.outline, ids, [shape for _, shape in parameters]) if agreement.outline else 0,
        is_deserialised=agreement.is_deserialised,
        unseen=unseen,
    )


def _readable_name(name: str, frame: Frame | None) -> str:
    """pmap calls every program `_fun`, and JAX's own functions have a leading underscore."""
    if name == "_fun" and frame and frame.function:
        return frame.function.rpartition(".")[2]
    return name.strip("_") or name


def _parameters(text: str) -> list[tuple[str, str]]:
    """The entry computation's parameters, with the shape that each has on one device."""
    found = sorted(_PARAMETER.findall(text[text.find("\nENTRY ") :]), key=lambda match: int(match[2]))
    return [(public_path(given.replace("\\", "") or name), shape) for name, shape, _, given in found]


def _shardings(executable: Executable, parameters: list[tuple[str, str]], device_count: int) -> Shardings:
    shardings = Shardings(device_count)
    with tolerate("read a program's shardings", Exception):  # the launches are traced without axes then
        for sharding, value in executable.results():
            shardings.add_result(sharding, getattr(value, "shape", ()))
        # From the end, since the tokens of effects come first.
        for sharding, (_, shape) in zip(reversed(executable.argument_shardings()), reversed(parameters)):
            shardings.add_argument(sharding, arrays_in(shape)[0][1])
    return shardings


def _library_function(executable: Executable) -> str:
    """The program's name, if the function that is being launched is a library's."""
    code = None
    with tolerate("find a program's function", Exception):  # it may be any object of the user's
        call = jax_frames.jit_call_in_progress()
        code = code_of(call.function) if call and executable.name not in _WRAPPERS else None
    return executable.name if code and not frames.is_users(code.co_filename) else ""


def _own_frame(instruction: Instruction, library_function: str) -> Frame | None:
    """A function such as `jnp.sum` keeps the line of its first call, which is wrong for all other calls.

    A library may also jit a wrapper that it names after the user's function, whose lines are right.
    """
    stack = frames.describe(instruction.frames)
    names = {bare_name(frame.function.rpartition(".")[2]) for frame in stack if frame.user}
    return innermost_of_user(stack) if not library_function or bare_name(library_function) in names else None
