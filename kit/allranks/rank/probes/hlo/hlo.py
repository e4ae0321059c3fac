"""The collectives of a compiled program, read from its optimised HLO text. jaxlib has no accessors for them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from allranks.rank.probes.hlo import hlo_calls, hlo_groups
from allranks.rank.probes.hlo.hlo_neighbours import Neighbours
from allranks.rank.probes.hlo.hlo_text import Line, Location, Module, elements, number, without_layout

KINDS = (
    "all-reduce", "all-gather", "all-to-all", "ragged-all-to-all", "reduce-scatter", "collective-permute",
    "collective-broadcast", "collective-reduce",
)  # fmt: skip
MAX_DEPTH = 100
MAX_VISITS = 200_000  # a computation may be called from many places, so a short text can unfold without bound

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
    groups: hlo_groups.Groups  # positions in the device assignment; source and target for a permute
    context: str = ""  # the enclosing loops and branches, innermost first
    frames: tuple[Location, ...] = ()  # innermost first
    channel: int = 0
    is_opaque: bool = False  # the text does not say which devices meet, so `groups` has them all
    kernel: str = ""  # the target of a custom call
    code: bytes = b""  # of that kernel


def has_collectives(text: str) -> bool:
    """A quick test that never misses one. A name that quotes an instruction can fool it."""
    if _PAIRED in text or _BETWEEN_SLICES in text or hlo_calls.has_kernels(text):
        return True
    return any(f" {kind}(" in text or f" {kind}-start(" in text for kind in KINDS if kind in text)


def collectives(text: str, device_count: int, slices: Sequence[int] = ()) -> list[Instruction]:
    """In schedule order. Raises ValueError for text that is not a module.

    `slices` has the TPU slice of each device. By default, one slice follows another.
    """
    return [instruction for _, instruction in collectives_of(Module(text), device_count, slices)]


def collectives_of(module: Module, device_count: int, slices: Sequence[int] = ()) -> list[tuple[Line, Instruction]]:
    if not module.entry:
        raise ValueError("the HLO text has no ENTRY computation")
    return list(_Walk(module, slices or [0] * device_count).through(module.entry, ()))


def locations(text: str) -> list[str]:
    spelled = (f"{file}:{line} {function}".rstrip() for file, line, function in Module(text).locations())
    return list(dict.fromkeys(spelled))


class _Walk:
    """Goes through a module in schedule order, into every computation that leads to a collective."""

    def __init__(self, module: Module, slices: Sequence[int]) -> None:
        self.module, self.slices = module, slices
        self.visits = 0
        self.steps: dict[str, list[tuple[Line, str, str]]] = {}
        self.reductions: dict[str, str] = {}
        self.neighbours: dict[str, Neighbours] = {}
        self.described: dict[int, Instruction] = {}

    def through(self, computation: str, context: tuple[str, ...]) -> Iterator[tuple[Line, Instruction]]:
        for line, callee, words in self._steps(computation, len(context)):
            self.visits += 1
            if self.visits > MAX_VISITS:
                raise ValueError(f"the HLO module unfolds to more than {MAX_VISITS} collectives and calls")
            if callee:
                yield from self.through(callee, (words, *context))
            else:
                if line.row not in self.described:
                    self.described[line.row] = self._describe(line, computation)
                yield line, replace(self.described[line.row], context=", ".join(filter(None, context)))

    def _steps(self, computation: str, depth: int) -> list[tuple[Line, str, str]]:
        """Its collectives, and the calls that lead to any, each with its callee and the words for it."""
        if depth > MAX_DEPTH:
            raise ValueError(f"the HLO computations call each other more than {MAX_DEPTH} deep")
        if computation not in self.steps:
            steps = []
            for line in self.module.computations.get(computation, ()):
                if _kind(line):
                    steps.append((line, "", ""))
                else:
                    steps += [(line, name, words) for name, words in _callees(line) if self._steps(name, depth + 1)]
            self.steps[computation] = steps
        return self.steps[computation]

    def _describe(self, line: Line, computation: str) -> Instruction:
        kind, reduction = _kind(line), ""
        if reducers := line.names("to_apply"):
            reduction = self._reduction(reducers[0])
        elif match := _TRANSFER_REDUCTION.search(line.attributes):
            reduction = match[1].lower()
        kernel = hlo_calls.target(line)
        is_opaque = bool(kernel) or _BETWEEN_SLICES in line.attributes
        return Instruction(
            line.name,
            kind,
            _result(line),
            reduction,
            (tuple(range(len(self.slices))),) if is_opaque else self._groups(kind, line.attributes),
            frames=self.module.frames(line) or self._frames_nearby(line, computation),
            channel=number(line.attributes, "channel_id"),
            is_opaque=is_opaque,
            kernel=kernel,
            code=hlo_calls.kernel_code(line) if kernel else b"",
        )

    def _groups(self, kind: str, attributes: str) -> hlo_groups.Groups:
        replicas, partitions, device_count = self.module.replicas, self.module.partitions, len(self.slices)
        if replicas == 1 < partitions < device_count and device_count % partitions == 0:
            return hlo_groups.in_each_slice(kind, attributes, partitions, self.slices)
        return hlo_groups.groups(kind, attributes, replicas, partitions, device_count)

    def _frames_nearby(self, line: Line, computation: str) -> tuple[Location, ...]:
        if computation not in self.neighbours:
            self.neighbours[computation] = Neighbours(self.module, computation)
        neighbours = self.neighbours[computation]
        if line.names("to_apply"):
            return neighbours.frames_of_operand(line)
        frames = neighbours.frames_of_user(line)
        if not frames and neighbours.has_several_results:  # the call's own line would not say which one it is
            return neighbours.frames_of_operand(line)
        return frames

    def _reduction(self, computation: str) -> str:
        if computation not in self.reductions:
            # XLA widens narrow floats by converting around the operation.
            lines = self.module.computations.get(computation, ())
            work = [line.opcode for line in lines if line.opcode not in ("parameter", "convert")]
            self.reductions[computation] = _REDUCTIONS.get(work[0], "custom") if len(work) == 1 else "custom"
        return self.reductions[computation]


def _kind(line: Line) -> str:
    if match := _OPCODE.fullmatch(line.opcode):
        return match[1]
    if hlo_calls.communicates(line):
        return line.opcode
    if line.opcode == "recv" and (match := _TRANSFER.search(line.attributes)):
        return "collective-permute" if match[1] == "ONE_TO_ONE" else match[1].lower().replace("_", "-")
    return line.opcode if line.opcode in ("send", "recv") and _PAIRED in line.rest else ""


def _result(line: Line) -> str:
    shape = without_layout(line.shape)
    if line.opcode in ("send", "recv"):
        return next(iter(elements(shape)), shape)
    # A start gives its operands, then its result. That of an all-reduce gives the result alone, unless XLA has wrapped
    # it like any other instruction, in which case the operands are a tuple.
    if line.opcode.endswith("-start") and (line.opcode != "all-reduce-start" or shape.startswith("((")):
        parts = elements(shape)
        if len(parts) > 1:
            return parts[1]
    return shape


def _callees(line: Line) -> list[tuple[str, str]]:
    if line.opcode == "while":
        steps = re.search(r'"known_trip_count":\{"n":"([0-9]{1,19})"', line.rest)
        loop = "a loop"
        if steps:
            loop += " of 1 step" if steps[1] == "1" else f" of {steps[1]} steps"
        conditions = [(name, f"in the condition of {loop}") for name in line.names("condition")]
        return conditions + [(name, f"in {loop}") for name in line.names("body")]
    if line.opcode == "conditional":
        # As in lax.cond, the false branch is number 0.
        branches = line.names("branch_computations|false_computation") + line.names("true_computation")
        return [(name, f"in branch {index}") for index, name in enumerate(branches)]
    if line.opcode in ("call", "call-start"):
        return [(name, "") for name in line.names("to_apply")]
    if line.opcode in ("fusion", "custom-call") or line.opcode.endswith("-start"):
        return [(name, "") for name in line.names("calls|called_computations")]
    return []
