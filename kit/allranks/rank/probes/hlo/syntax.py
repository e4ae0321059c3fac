"""The syntax of HLO text: its instructions, shapes and tables of source locations."""

from __future__ import annotations

import re
from typing import NamedTuple

MAX_FRAMES = 256
FUNCTION_MARK = "in function "  # metadata has no field for a function, so --deep keeps it in `op_type`

_HEAD = re.compile(r" +(ROOT )?%?([\w.-]+) = ")
_OPCODE = re.compile(r" ([a-z][a-z-]*)\(")
_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) [({]")
_CONTINUED = re.compile(r'["}\]].')  # Pallas puts JSON of several lines among an instruction's attributes
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
_ROW = re.compile(r"([0-9]{1,9}) (.*)")
_SOURCE = re.compile(r'source_file="((?:[^"\\]|\\.)*+)" source_line=([0-9]{1,9})')
_FUNCTION = re.compile(rf'op_type="{FUNCTION_MARK}((?:[^"\\]|\\.)*+)"')
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")


class SourceLocation(NamedTuple):
    """A place in Python source."""

    file: str
    line: int
    function: str


class HloLine(NamedTuple):
    """One instruction: `%name = shape opcode(rest`."""

    row: int
    root: bool
    name: str
    shape: str
    opcode: str
    rest: str

    @property
    def attributes(self) -> str:
        """The rest of the line without the metadata, which quotes names that users choose."""
        return self.rest.partition(", metadata={")[0]

    @property
    def operands(self) -> list[str]:
        """The names of the instructions whose results it takes."""
        return re.findall(r"%([\w.-]+)", self.rest.partition(")")[0])

    def names(self, key: str) -> list[str]:
        """The computations that attributes such as `body` refer to. `key` is a regular expression."""
        values = re.findall(rf", (?:{key})=(\{{[^{{}}=]*\}}|%?[\w.-]+)", self.attributes)
        return re.findall(r"[\w.-]+", " ".join(values))


class Module:
    """An HLO module's text, split into computations and their instructions."""

    def __init__(self, text: str) -> None:
        self.rows = text.split("\n")
        self.entry = ""
        self.computations: dict[str, list[HloLine]] = {}
        self._tables: dict[str, dict[int, str]] = {name: {} for name in _TABLES}
        self._locations: dict[int, SourceLocation | None] = {}
        self._stacks: dict[int, tuple[SourceLocation, ...]] = {}
        self._parents: dict[int, tuple[int, int]] = {}
        self._read_rows()
        self.replicas = number(self.rows[0], "replica_count") or 1
        self.partitions = number(self.rows[0], "num_partitions") or 1
        # XLA prints each parent's id one too high. The first frame has no parent, so it shows by how much.
        self._excess = self._frame(1)[1]

    def _read_rows(self) -> None:
        lines: list[HloLine] = []
        table: dict[int, str] = {}
        for index, row in enumerate(self.rows):
            if head := _HEAD.match(row):
                if call := _OPCODE.search(row, head.end()):
                    shape = row[head.end() : call.start()]
                    lines.append(HloLine(index, bool(head[1]), head[2], shape, call[1], row[call.end() :]))
            elif lines and _CONTINUED.match(row):
                lines[-1] = lines[-1]._replace(rest=lines[-1].rest + row)
            elif row in _TABLES:
                table = self._tables[row]
            elif match := _ROW.match(row):
                table[int(match[1])] = match[2]
            elif match := _COMPUTATION.match(row):
                lines = self.computations[match[2]] = []
                if match[1]:
                    self.entry = match[2]

    def frames(self, line: HloLine) -> tuple[SourceLocation, ...]:
        """The Python stack on which an instruction was traced, innermost first."""
        start = number(line.rest, "stack_frame_id")
        if start:
            if start not in self._stacks:
                self._stacks[start] = self._stack(start)
            if self._stacks[start]:
                return self._stacks[start]
        return _inline_location(line)

    def locations(self) -> list[SourceLocation]:
        """All that the module names: in its tables or, where it has none, in its instructions."""
        listed = []
        for key in self._tables["FileLocations"]:
            if location := self._location(key):
                listed.append(location)
        if listed:
            return listed
        for lines in self.computations.values():
            for line in lines:
                listed += _inline_location(line)
        return listed

    def _stack(self, frame: int) -> tuple[SourceLocation, ...]:
        stack = []
        for _ in range(MAX_FRAMES):
            key, parent = self._frame(frame)
            location = self._location(key)
            if location:
                stack.append(location)
            if not 0 < parent - self._excess < frame:
                break
            frame = parent - self._excess
        return tuple(stack)

    def _frame(self, frame: int) -> tuple[int, int]:
        """The ids of a frame's location and of its parent."""
        if frame not in self._parents:
            row = self._tables["StackFrames"].get(frame, "")
            self._parents[frame] = number(row, "file_location_id"), number(row, "parent_frame_id")
        return self._parents[frame]

    def _location(self, key: int) -> SourceLocation | None:
        if key not in self._locations:
            row = self._tables["FileLocations"].get(key, "")
            file = self._tables["FileNames"].get(number(row, "file_name_id"), "")
            function = self._tables["FunctionNames"].get(number(row, "function_name_id"), "")
            self._locations[key] = None
            if file:
                line = number(row, "line")
                self._locations[key] = SourceLocation(_unescaped(file[1:-1]), line, _unescaped(function[1:-1]))
        return self._locations[key]


def number(text: str, key: str) -> int:
    """The value of `key=12`, or 0."""
    match = re.search(rf"[ {{]{key}=([0-9]{{1,9}})", text)
    if match is None:
        return 0
    return int(match[1])


def without_layout(shape: str) -> str:
    return re.sub(r"\{[^{}]*\}|/\*index=[0-9]+\*/", "", shape)


def elements(shape: str) -> list[str]:
    """The members of a tuple shape; none for an array."""
    if not shape.startswith("(") or shape == "()":
        return []
    members = []
    depth, start = 0, 1
    for mark in re.finditer(r"[()]|, ", shape):
        if mark[0] == ", ":
            ends_a_member = depth == 1
        else:
            depth += {"(": 1, ")": -1}[mark[0]]
            ends_a_member = depth == 0
        if ends_a_member:
            members.append(re.sub(r"^/\*index=[0-9]+\*/", "", shape[start : mark.start()]))
            start = mark.end()
    return members


def _inline_location(line: HloLine) -> tuple[SourceLocation, ...]:
    """The one file and line that an instruction names itself, as before jax 0.9 and under --deep."""
    at = line.rest.find('source_file="')
    if at < 0:
        return ()
    source = _SOURCE.match(line.rest, at)
    if not source:
        return ()
    function = ""
    if marked := _FUNCTION.search(line.rest, 0, at):
        function = _unescaped(marked[1])
    return (SourceLocation(_unescaped(source[1]), int(source[2]), function),)


def _unescaped(text: str) -> str:
    """Undo C escapes, in which XLA writes all that is not ASCII."""
    if "\\" not in text:
        return text
    return _ESCAPE.sub(_escaped_byte, text.encode()).decode(errors="replace")


def _escaped_byte(escape: re.Match[bytes]) -> bytes:
    if len(escape[1]) == 3:
        return bytes([int(escape[1], 8)])
    return escape[1]
