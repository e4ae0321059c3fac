"""The collectives of a compiled program, read from its optimised HLO text. jaxlib has no accessors for them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from allranks.rank.probes.hlo import custom_calls
from allranks.rank.probes.hlo.groups import Groups, groups_in_each_slice, groups_of
from allranks.rank.probes.hlo.syntax import HloLine, Module, SourceLocation, elements, number, without_layout

KINDS = (
    "all-reduce", "all-gather", "all-to-all", "ragged-all-to-all", "reduce-scatter", "collective-permute",
    "collective-broadcast", "collective-reduce",
)  # fmt: skip
MAX_DEPTH = 100
MAX_VISITS = 200_000  # a computation may be called from many places, so a short text can unfold without bound
_MOST_STEPS_TO_A_USER = 8

_OPCODE = re.compile(rf"({'|'.join(KINDS)})(?:-start)?")
_PAIRED = "_xla_send_recv_source_target_pairs"  # marks a send or recv between devices, not with the host
# Between TPU slices, a collective is a send to the host and a recv, which has the result and stands for both.
_BETWEEN_SLICES = "_xla_megascale_transfer_type"
_TRANSFER = re.compile(rf'{_BETWEEN_SLICES}="(\w+)"')
_TRANSFER_REDUCTION = re.compile(r'_xla_megascale_reduce_operation="(\w+)"')
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min", "multiply": "product", "and": "and", "or": "or"}


@dataclass(frozen=True)
class Instruction:
    """One collective, once for each chain of calls that leads to it."""

    name: str
    kind: str
    shape: str  # of the result, without layout
    reduction: str
    groups: Groups  # positions in the device assignment; source and target for a permute
    context: str = ""  # the enclosing loops and branches, innermost first
    frames: tuple[SourceLocation, ...] = ()  # innermost first
    channel: int = 0
    is_opaque: bool = False  # the text does not say which devices meet, so `groups` has them all
    kernel: str = ""  # the target of a custom call
    code: bytes = b""  # of that kernel


def has_collectives(text: str) -> bool:
    """A quick test that never misses one. A name that quotes an instruction can fool it."""
    if _PAIRED in text or _BETWEEN_SLICES in text or custom_calls.has_kernels(text):
        return True
    for kind in KINDS:
        if kind not in text:
            continue
        if f" {kind}(" in text or f" {kind}-start(" in text:
            return True
    return False


def collectives_in(text: str, device_count: int, slices: Sequence[int] = ()) -> list[Instruction]:
    """The collectives of a program for this many devices, in schedule order.

    `slices` has the TPU slice of each device. By default, one slice follows another.
    Raises ValueError for text that is not a module.
    """
    return [instruction for _, instruction in collective_lines(Module(text), device_count, slices)]


def collective_lines(
    module: Module, device_count: int, slices: Sequence[int] = ()
) -> list[tuple[HloLine, Instruction]]:
    """Like `collectives_in`, but gives each with its line of the module."""
    if not module.entry:
        raise ValueError("the HLO text has no ENTRY computation")
    if not slices:
        slices = [0] * device_count
    return list(_Walk(module, slices).through(module.entry, ()))


def locations(text: str) -> list[str]:
    """Each source location that the program names, once, such as `train.py:7 step`."""
    tables = text.partition("\n%")[0]  # they come before the computations, and are far shorter
    named = Module(tables).locations() or Module(text).locations()
    spelled = (f"{file}:{line} {function}".rstrip() for file, line, function in named)
    return list(dict.fromkeys(spelled))


class _Visit(NamedTuple):
    """A collective, or a call of another computation."""

    line: HloLine
    callee: str = ""
    words: str = ""  # for the user, such as "in branch 1"


class _Walk:
    """Goes through a module in schedule order, into every computation that leads to a collective."""

    def __init__(self, module: Module, slices: Sequence[int]) -> None:
        self.module, self.slices = module, slices
        self.visits = 0
        self.steps: dict[str, list[_Visit]] = {}
        self.reductions: dict[str, str] = {}
        self.neighbours: dict[str, _Neighbours] = {}
        self.described: dict[int, Instruction] = {}

    def through(self, computation: str, context: tuple[str, ...]) -> Iterator[tuple[HloLine, Instruction]]:
        """`context` has the words for the calls that lead here, innermost first."""
        for line, callee, words in self._steps(computation, len(context)):
            self.visits += 1
            if self.visits > MAX_VISITS:
                raise ValueError(f"the HLO module unfolds to more than {MAX_VISITS} collectives and calls")
            if callee:
                yield from self.through(callee, (words, *context))
                continue
            if line.row not in self.described:
                self.described[line.row] = self._describe(line, computation)
            yield line, replace(self.described[line.row], context=", ".join(filter(None, context)))

    def _steps(self, computation: str, depth: int) -> list[_Visit]:
        """Its collectives, and the calls that lead to any."""
        if depth > MAX_DEPTH:
            raise ValueError(f"the HLO computations call each other more than {MAX_DEPTH} deep")
        if computation in self.steps:
            return self.steps[computation]
        steps = []
        for line in self.module.computations.get(computation, ()):
            if _kind(line):
                steps.append(_Visit(line))
                continue
            for call in _calls(line):
                if self._steps(call.callee, depth + 1):
                    steps.append(call)
        self.steps[computation] = steps
        return steps

    def _describe(self, line: HloLine, computation: str) -> Instruction:
        kind, reduction = _kind(line), ""
        if reducers := line.names("to_apply"):
            reduction = self._reduction(reducers[0])
        elif match := _TRANSFER_REDUCTION.search(line.attributes):
            reduction = match[1].lower()
        kernel, code = custom_calls.target(line), b""
        if kernel:
            code = custom_calls.kernel_code(line)
        is_opaque = bool(kernel) or _BETWEEN_SLICES in line.attributes
        if is_opaque:
            groups: Groups = (tuple(range(len(self.slices))),)
        else:
            groups = self._groups(kind, line.attributes)
        return Instruction(
            name=line.name,
            kind=kind,
            shape=_result(line),
            reduction=reduction,
            groups=groups,
            frames=self._frames(line, computation),
            channel=number(line.attributes, "channel_id"),
            is_opaque=is_opaque,
            kernel=kernel,
            code=code,
        )

    def _groups(self, kind: str, attributes: str) -> Groups:
        replicas, partitions = self.module.replicas, self.module.partitions
        device_count = len(self.slices)
        describes_one_slice = replicas == 1 < partitions < device_count and device_count % partitions == 0
        if describes_one_slice:
            return groups_in_each_slice(kind, attributes, partitions, self.slices)
        return groups_of(kind, attributes, replicas, partitions, device_count)

    def _frames(self, line: HloLine, computation: str) -> tuple[SourceLocation, ...]:
        if frames := self.module.frames(line):
            return frames
        if computation not in self.neighbours:
            self.neighbours[computation] = _Neighbours(self.module, computation)
        return self.neighbours[computation].frames_for(line)

    def _reduction(self, computation: str) -> str:
        if computation not in self.reductions:
            # XLA widens narrow floats by converting around the operation.
            lines = self.module.computations.get(computation, ())
            work = [line.opcode for line in lines if line.opcode not in ("parameter", "convert")]
            self.reductions[computation] = "custom"
            if len(work) == 1:
                self.reductions[computation] = _REDUCTIONS.get(work[0], "custom")
        return self.reductions[computation]


class _Neighbours:
    """Lends source lines to the collectives of one computation that have none.

    Those are the ones that XLA has moved, and the gathers of arguments or results.
    """

    def __init__(self, module: Module, computation: str) -> None:
        self._module = module
        self._by_name = {line.name: line for line in module.computations[computation]}
        self._first_user: dict[str, HloLine] = {}
        self._has_several_results = False
        for line in self._by_name.values():
            for name in line.operands:
                self._first_user.setdefault(name, line)
            if line.root and line.opcode == "tuple":
                self._has_several_results = True

    def frames_for(self, line: HloLine) -> tuple[SourceLocation, ...]:
        if line.names("to_apply"):  # a reduction completes the sum that its operand has begun
            return self._frames_of_operand(line)
        if frames := self._frames_of_user(line):  # the data is moved because a later line needs it
            return frames
        if self._has_several_results:  # the call's own line would not say which one it is
            return self._frames_of_operand(line)
        return ()

    def _frames_of_operand(self, line: HloLine) -> tuple[SourceLocation, ...]:
        operands = line.operands
        if not operands or operands[0] not in self._by_name:
            return ()
        return self._module.frames(self._by_name[operands[0]])

    def _frames_of_user(self, line: HloLine) -> tuple[SourceLocation, ...]:
        """Follow the result to an instruction with frames. Copies and the like may stand in between."""
        for _ in range(_MOST_STEPS_TO_A_USER):
            if line.name not in self._first_user:
                break
            line = self._first_user[line.name]
            if frames := self._module.frames(line):
                return frames
        return ()


def _kind(line: HloLine) -> str:
    """Which collective it is. Empty for any other instruction."""
    if match := _OPCODE.fullmatch(line.opcode):
        return match[1]
    if custom_calls.communicates(line):
        return line.opcode
    if line.opcode not in ("send", "recv"):
        return ""
    if line.opcode == "recv" and (transfer := _TRANSFER.search(line.attributes)):
        if transfer[1] == "ONE_TO_ONE":
            return "collective-permute"
        return transfer[1].lower().replace("_", "-")
    if _PAIRED in line.rest:
        return line.opcode
    return ""


def _result(line: HloLine) -> str:
    """The shape of the data that a collective gives."""
    shape = without_layout(line.shape)
    if line.opcode in ("send", "recv"):
        return next(iter(elements(shape)), shape)
    if not line.opcode.endswith("-start"):
        return shape
    # A start gives its operands, then its result. That of an all-reduce gives the result alone, unless XLA has wrapped
    # it like any other instruction, in which case the operands are a tuple.
    if line.opcode == "all-reduce-start" and not shape.startswith("(("):
        return shape
    members = elements(shape)
    if len(members) > 1:
        return members[1]
    return shape


def _calls(line: HloLine) -> Iterator[_Visit]:
    """A step for each computation that this instruction runs."""
    if line.opcode == "while":
        loop = _words_for_loop(line)
        for name in line.names("condition"):
            yield _Visit(line, name, f"in the condition of {loop}")
        for name in line.names("body"):
            yield _Visit(line, name, f"in {loop}")
    elif line.opcode == "conditional":
        # As in lax.cond, the false branch is number 0.
        branches = line.names("branch_computations|false_computation") + line.names("true_computation")
        for index, name in enumerate(branches):
            yield _Visit(line, name, f"in branch {index}")
    elif line.opcode in ("call", "call-start"):
        for name in line.names("to_apply"):
            yield _Visit(line, name)
    elif line.opcode in ("fusion", "custom-call") or line.opcode.endswith("-start"):
        for name in line.names("calls|called_computations"):
            yield _Visit(line, name)


def _words_for_loop(line: HloLine) -> str:
    steps = re.search(r'"known_trip_count":\{"n":"([0-9]{1,19})"', line.rest)
    if steps is None:
        return "a loop"
    if steps[1] == "1":
        return "a loop of 1 step"
    return f"a loop of {steps[1]} steps"
