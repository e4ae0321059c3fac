"""Rewrite HLO text so that each collective stands between two calls of `native/markers.c`.

The data passes through both calls. Nothing less keeps them in place: the CPU runtime orders its work by the
buffers that it reads and writes, and ignores control dependencies.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from allranks.rank.probes.hlo.collectives import KINDS, Instruction, collective_lines
from allranks.rank.probes.hlo.syntax import FUNCTION_MARK, HloLine, Module, elements
from allranks.trace.entries.base import Frame

ENTER = "allranks_enter"
LEAVE = "allranks_leave"

_ARRAY = re.compile(r"[a-z]+(?P<bits>[0-9]+)\w*\[(?P<lengths>[0-9,]*)\](\{.*\})?")
_PACKED = re.compile(r"E\(([0-9]+)\)")
_FRAME_ID = re.compile(r" ?stack_frame_id=[0-9]+")
_MINUS_ZERO = re.compile(r"(?<=[ ({])-0(?=[ ,)}])")
_METADATA = re.compile(r', metadata=\{(?:[^"{}]|"(?:[^"\\]|\\.)*+"|\{[^{}]*\})*+\}')


class MarkerLabel(NamedTuple):
    """The ids that a collective's markers write into the trace, and the user's line that it keeps."""

    operation: int
    site: int
    frame: Frame | None


def with_markers(text: str, identify: Callable[[Instruction], MarkerLabel]) -> str | None:
    """The module's text with markers, whose ids `identify` gives. None if it has no collectives.

    Raises ValueError where the result might not compute the same.
    """
    module = Module(text)
    found = {line.row: instruction for line, instruction in collective_lines(module, module.partitions)}
    if not found:
        return None
    if "{...}" in text:
        raise ValueError("its text leaves out large constants")
    rows = list(module.rows)
    for lines in module.computations.values():
        shapes = {line.name: line.shape for line in lines}
        for line in lines:
            # XLA renumbers the frames of a rewritten module but keeps its old table, which would give wrong lines.
            rows[line.row] = _FRAME_ID.sub("", rows[line.row])
            if line.opcode == "constant":  # the parser takes -0 for an integer, and loses its sign
                literal, separator, rest = rows[line.row].partition(", metadata={")
                rows[line.row] = _MINUS_ZERO.sub("-0.0", literal) + separator + rest
            if line.row in found:
                rows[line.row] = _between_markers(line, shapes, identify(found[line.row]))
    return "\n".join(rows)


def constants(text: str) -> list[str]:
    """All literals, to check that XLA's parser has read them back as they were."""
    literals = []
    for lines in Module(text).computations.values():
        for line in lines:
            if line.opcode == "constant":
                literals.append(re.split(r"\), [a-z_]+=", line.rest, maxsplit=1)[0].rstrip(")"))
    return sorted(literals)


def _between_markers(line: HloLine, shapes: dict[str, str], label: MarkerLabel) -> str:
    if line.opcode not in KINDS:
        raise ValueError(f"its {line.opcode} is asynchronous")
    attributes = _METADATA.sub("", line.rest.partition(")")[2]) + _located_at(label.frame)
    operands = [(name, shapes.get(name, "")) for name in line.operands]
    ids = f"operation = {label.operation} : i64, site = {label.site} : i64"
    # The last instruction takes over the name, so that all users of the collective come after it.
    stem, result = f"{line.name}.marked", f"%{line.name} = {line.shape}"
    if line.root:
        result = f"ROOT {result}"
    rows = [f"%{stem}.device = u32[] partition-id()"]
    *passed, ticket = _marker(rows, ENTER, f"{stem}.enter", operands, f"{stem}.device", ids)
    rows.append(f"%{stem} = {line.shape} {line.opcode}({_listed(passed)}){attributes}")
    if members := elements(line.shape):
        results = list(zip(_unpack(rows, stem, members), members))
        *passed, _ = _marker(rows, LEAVE, f"{stem}.leave", results, ticket, ids)
        rows.append(f"{result} tuple({_listed(passed)})")
    else:
        _marker(rows, LEAVE, f"{stem}.leave", [(stem, line.shape)], ticket, ids)
        rows.append(f"{result} get-tuple-element(%{stem}.leave), index=0")
    return "\n".join(f"  {row}" for row in rows)


def _located_at(frame: Frame | None) -> str:
    if frame is None:
        return ""
    file, function = _escaped(frame.file), _escaped(frame.function)
    return f', metadata={{op_type="{FUNCTION_MARK}{function}" source_file="{file}" source_line={frame.line}}}'


def _escaped(text: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in text.encode(errors="replace"))


def _marker(rows: list[str], target: str, name: str, data: list[tuple[str, str]], extra: str, ids: str) -> list[str]:
    """Add a call that copies `data`, and return the names of the copies and of the record's serial number.

    `data` has names and shapes. `extra` names one more operand: the device, or the serial number to close.
    """
    operands, shapes, sizes = [], [], []
    for operand, shape in data:
        operands.append(operand)
        shapes.append(shape)
        sizes.append(str(_size_in_bytes(shape)))
    shapes.append("u64[]")
    rows.append(
        f"%{name} = ({', '.join(shapes)}) custom-call({_listed([*operands, extra])}), "
        f'custom_call_target="{target}", custom_call_has_side_effect=true, api_version=API_VERSION_TYPED_FFI, '
        f"backend_config={{{ids}, sizes = array<i64: {', '.join(sizes)}>}}"
    )
    return _unpack(rows, name, shapes)


def _unpack(rows: list[str], name: str, shapes: list[str]) -> list[str]:
    """Add an instruction for each member of a tuple, and return their names."""
    members = []
    for index, shape in enumerate(shapes):
        members.append(f"{name}.at{index}")
        rows.append(f"%{name}.at{index} = {shape} get-tuple-element(%{name}), index={index}")
    return members


def _listed(names: list[str]) -> str:
    return ", ".join(f"%{name}" for name in names)


def _size_in_bytes(shape: str) -> int:
    if not shape:
        raise ValueError("it has a collective over an unknown operand")
    array = _ARRAY.fullmatch(shape.replace("pred[", "u8["))
    is_tiled = "T(" in shape
    if array is None or is_tiled:
        raise ValueError(f"it has a collective over {shape}")
    bits = max(8, int(array["bits"]))  # a smaller type takes a whole byte, unless its layout packs it
    if packed := _PACKED.search(shape):
        bits = int(packed[1])
    count = math.prod(int(length) for length in array["lengths"].split(",") if length)
    return (bits * count + 7) // 8
