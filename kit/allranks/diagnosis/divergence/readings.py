"""Sort what the ranks have read of their variables by question and by name."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from allranks.diagnosis.forks import first_copies
from allranks.diagnosis.grouping import differ
from allranks.trace import privacy
from allranks.trace.cell import Cell
from allranks.trace.entries.variables import Question, Reading

Readings = dict[int, Reading]  # the answers to one question, by rank


@dataclass
class ConditionValue:
    """A variable, or another part of a condition, on the ranks that could read it."""

    name: str
    by_rank: Mapping[int, str]
    moved_on: Sequence[int] = ()  # ranks that may have assigned to it since the condition

    @property
    def differs(self) -> bool:
        return differ(self.by_rank.values())


def readings_of(cell: Cell, ranks: Iterable[int]) -> dict[Question, Readings]:
    """The answers that these ranks have given. Those on a function's scalars count as one, whatever their line."""
    answers: dict[Question, Readings] = defaultdict(dict)
    paths = first_copies(cell.tables.sources)
    for rank in ranks:
        if variables := cell.ranks[rank].variables:
            for reading in variables.readings:
                question = reading.question
                question = msgspec.structs.replace(question, file=paths.get(question.file, question.file))
                if not question.expression:
                    question = Question(question.file, question.function)
                answers[question][rank] = reading
    return dict(answers)


def by_name(readings: Readings, texts_of: Callable[[Reading], Mapping[str, str]]) -> list[ConditionValue]:
    """Set the ranks' texts for each name side by side. `texts_of` picks them from a reading."""
    texts: dict[str, dict[int, str]] = defaultdict(dict)
    for rank, reading in readings.items():
        for name, text in texts_of(reading).items():
            texts[name][rank] = text
    return [ConditionValue(name, _rounded(privacy.without_marks(by_rank))) for name, by_rank in texts.items()]


def _rounded(texts: dict[int, str]) -> dict[int, str]:
    """Shorten floats to six digits, unless that would hide a difference."""
    short = dict(texts)
    for rank, text in texts.items():
        if "." in text:
            with contextlib.suppress(ValueError):
                short[rank] = repr(float(f"{float(text):.6g}"))
    if len(set(short.values())) == len(set(texts.values())):
        return short
    return texts
