"""Questions about the conditions at which ranks diverged, and their answers."""

from __future__ import annotations

import msgspec

from allranks.trace.entries.base import CellNumber, Entry, Line, Part, Time


class Question(Part, frozen=True):
    """Asks a rank for the values that a condition reads. Without an expression: for the function's scalars."""

    file: str
    function: str
    line: Line = 0
    expression: str = ""
    is_iterable: bool = False  # that of a `for`, so that its length is what decides


class Reading(Part, frozen=True):
    """A rank's answer to a question, as text. What could not be read is left out."""

    question: Question
    line: Line = 0  # where the rank stands in that function; 0 once it has left
    outcome: str = ""  # of the whole expression: True, False or a length
    values: dict[str, str] = msgspec.field(default_factory=dict)  # of the parts that the expression names
    attributes: dict[str, str] = msgspec.field(default_factory=dict)  # of the objects among those


class Variables(Entry, tag="variables", frozen=True):
    """A rank's answers. A recorded rank may give several: the last counts, and one that was asked for goes first."""

    cell: CellNumber
    readings: tuple[Reading, ...]
    unasked: bool = False  # they are to all questions that could come, since the job may end before any does
    call: Time = 0  # the values were copied at the last call that had begun by then; 0 if they were read live
    read_at: Time = 0  # of live answers to questions
