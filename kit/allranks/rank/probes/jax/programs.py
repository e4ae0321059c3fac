"""Describe a compiled program once, so that each launch of it costs little."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from allranks import ranges
from allranks.arrays.owners import ranks_of
from allranks.rank.probes import frames, jax_frames
from allranks.rank.probes.hlo import custom_calls
from allranks.rank.probes.hlo.collectives import Instruction, collectives_in, has_collectives, locations
from allranks.rank.probes.hlo.groups import Groups
from allranks.rank.probes.jax.agreement import agreement_on, hash_of
from allranks.rank.probes.jax.arguments import leaves_in_progress
from allranks.rank.probes.jax.compiles import code_of
from allranks.rank.probes.jax.meshes import Shardings
from allranks.rank.probes.jax.private import functions, versions
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.values.plan import CheckPlan
from allranks.rank.probes.jax.values.tiny_inputs import Copier
from allranks.rank.probes.jax.witnesses import Witnesses
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.packing import pack
from allranks.trace.privacy import public_instruction, public_path
from allranks.trace.records import Kind, digest
from allranks.trace.shapes import arrays_in
from allranks.trace.tables import MOST_COLLECTIVES, Collective, Operation, bare_name
from allranks.verbose import tolerate

_MPI_CALL = re.compile(f'custom_call_target="{custom_calls.MPI_TARGET}"')
_PARAMETER = re.compile(r'^\s+(?:ROOT )?%?(\S+) = (\w+\[[^\]]*\])\S* parameter\((\d+)\)(?:.*op_name="([^"]*)")?', re.M)
_MOST_ARGUMENTS = 2000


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
    plan: CheckPlan | None = None  # for the inputs of its latest launch from Python
    watched: tuple[int, ...] = ()  # the inputs that are compared at every launch
    copier: Copier = field(default_factory=Copier)  # for those of them that lie on an accelerator
    function: int = 0  # the same for all programs that were compiled from one function
    number: int = 0  # of its latest launch, among those of that function in this cell
    shown: tuple[int, ...] = ()  # further inputs that C++ dispatch shows to the observers
    result_paths: tuple[str, ...] = ()  # empty if they are unknown
    followed: tuple[int, ...] | None = None  # the results that are watched for NaNs, once they are chosen
    shown_bytes: int = 0  # of this rank's parts of `shown`
    names_operands: bool = False  # whether the sites of its first launches in a cell have the inputs' names
    names_left: int = 0  # how many of those launches are still to come


def describe(executable: Executable, recorder: Recorder) -> Program | None:
    """Read a compiled program, and write its description to the trace. None if it is known to communicate nothing."""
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
    unseen: tuple[str, ...] = ()
    if len(set(owners)) > 1:
        unseen = custom_calls.unknown_targets(text)
    instructions = _collectives_between_devices(text, devices)
    if not instructions:
        if not unseen:
            return None
        return Program(Kind.PROGRAM, recorder.operation(Operation(executable.name, unseen=unseen)), witnesses)

    meetings: set[frozenset[int]] = set()
    spelled: dict[Groups, str] = {}
    for instruction in instructions:
        if instruction.groups not in spelled:
            own = _meetings(instruction.groups, owners)
            spelled[instruction.groups] = " | ".join(map(ranges.spell, sorted(own, key=sorted)))
            meetings |= own
    members = _connected(_own_rank(devices), meetings)
    operation = _operation(executable, text, instructions, spelled, unseen)
    if len(members) == 1:
        return Program(Kind.LOCAL, recorder.operation(operation), witnesses)

    fingerprint = b""
    if versions.pairs_by_source_location(devices[0].platform):
        fingerprint = executable.fingerprint
    signature = digest(operation.program, fingerprint)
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
        keys=functions.function_of(executable).keys,
    )


def _collectives_between_devices(text: str, devices: list[Any]) -> list[Instruction]:
    """All but those in which each device meets only itself."""
    if not has_collectives(text):
        return []
    slices = [getattr(device, "slice_index", 0) for device in devices]
    found = []
    for instruction in collectives_in(text, len(devices), slices):
        if any(len(set(group)) > 1 for group in instruction.groups):
            found.append(instruction)
    return found


def _witnesses(executable: Executable, text: str) -> Witnesses:
    with tolerate("find a program's donated results", AttributeError):  # they only guide the choice of a witness
        return Witnesses(executable.aliased_results(text))
    return Witnesses()


def _own_rank(devices: list[Any]) -> int:
    for device in devices:
        if device.process_index == device.client.process_index():
            return ranks_of([device])[0]
    return -1


def _meetings(groups: Groups, owners: list[int]) -> set[frozenset[int]]:
    """The sets of ranks that meet, for groups given as positions in the device assignment."""
    meetings = set()
    for group in groups:
        meetings.add(frozenset(owners[position] for position in group if position < len(owners)))
    return meetings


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
    """The trace's description of a program. `spelled` has the ranks that meet, for the groups of each collective."""
    devices = executable.devices()
    ids = tuple(device.id for device in devices)
    agreement = agreement_on(executable, devices[0].platform, instructions)
    parameters = _with_users_names(executable, _parameters(text))
    shardings = _shardings(executable, parameters, len(ids))
    library_function = _library_function(executable)
    collectives = []
    for instruction in instructions[:MOST_COLLECTIVES]:
        collective = Collective(
            instruction.kind,
            instruction.shape[:20_000],
            instruction.reduction,
            spelled[instruction.groups],
            instruction.context,
            _own_frame(instruction, library_function),
            shardings.axes_of(instruction),
            shardings.gathers_whole(instruction),
            instruction.kernel,
        )
        collectives.append(collective)
    outline = 0
    if agreement.outline:
        outline = digest(agreement.outline, ids, [shape for _, shape in parameters])
    return Operation(
        name=_readable_name(executable.name, collectives[0].frame),
        collectives=tuple(collectives),
        program=hash_of(agreement.lines, ids),
        arguments=tuple(f"{public_path(name)}: {shape} on each device" for name, shape in parameters[:_MOST_ARGUMENTS]),
        devices=ids,
        text=pack([public_instruction(line) for line in agreement.lines]),
        locations=pack(locations(text)),
        tuning=agreement.tuning,
        outline=outline,
        is_deserialised=agreement.is_deserialised,
        unseen=unseen,
    )


def _readable_name(name: str, frame: Frame | None) -> str:
    """The user's function in place of pmap's wrapper, and JAX's own functions without their underscores."""
    if name == jax_frames.PMAP_WRAPPER:
        code = _code_in_progress()
        if code and code.co_name != name:
            name = code.co_name
        elif frame and frame.function:  # it was compiled ahead of time
            name = frame.function.rpartition(".")[2]
    return bare_name(name) or name


def _code_in_progress() -> CodeType | None:
    """The code of the function that is being launched."""
    with tolerate("find a program's function", Exception):  # it may be any object of the user's
        if call := jax_frames.jit_call_in_progress():
            return code_of(call.function)
    return None


def _parameters(text: str) -> list[tuple[str, str]]:
    """The entry computation's parameters, with the shape that each has on one device."""
    found = _PARAMETER.findall(text[text.find("\nENTRY ") :])
    parameters = []
    for name_in_hlo, shape, _, users_name in sorted(found, key=lambda match: int(match[2])):
        name = users_name.replace("\\", "") or name_in_hlo
        parameters.append((name, shape))
    return parameters


def _with_users_names(executable: Executable, parameters: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """The parameters, named after the arguments of the call in progress if there is one. Tokens come first."""
    leaves = executable.kept(leaves_in_progress())
    tokens = [(name, shape) for name, shape in parameters if shape == "token[]"]
    shapes = [shape for _, shape in parameters[len(tokens) :]]
    if len(leaves) != len(shapes):
        return parameters
    return tokens + [(leaf.path, shape) for leaf, shape in zip(leaves, shapes)]


def _shardings(executable: Executable, parameters: list[tuple[str, str]], device_count: int) -> Shardings:
    shardings = Shardings(device_count)
    with tolerate("read a program's shardings", Exception):  # the launches are traced without axes then
        results = [(sharding, getattr(value, "shape", ())) for sharding, value in executable.results()]
        for sharding, whole in dict.fromkeys(results):  # a model has thousands of leaves, but few kinds
            if type(sharding).__name__ == "PmapSharding":  # in jax 0.7; it knows no mesh, and only this rank's devices
                return shardings
            shardings.add_result(sharding, whole)
        # From the end, since the tokens of effects come first.
        shapes = [shape for _, shape in reversed(parameters)]
        for sharding, shape in dict.fromkeys(zip(reversed(executable.argument_shardings()), shapes)):
            shardings.add_argument(sharding, arrays_in(shape)[0][1])
    return shardings


def _library_function(executable: Executable) -> str:
    """The program's name, if the function that is being launched is a library's."""
    if executable.name in (jax_frames.PMAP_WRAPPER, *jax_frames.SHARD_MAP_WRAPPERS):
        return ""
    code = _code_in_progress()
    if code is None or frames.is_users(code.co_filename):
        return ""
    return executable.name


def _own_frame(instruction: Instruction, library_function: str) -> Frame | None:
    """The user's line for a collective, unless it may be that of another call.

    A function such as `jnp.sum` keeps the line of its first call. But a library may also jit a wrapper that it
    names after the user's function, whose lines are right.
    """
    stack = frames.describe(instruction.frames)
    if library_function:
        names = {bare_name(frame.function.rpartition(".")[2]) for frame in stack if frame.user}
        if bare_name(library_function) not in names:
            return None
    return innermost_of_user(stack)
