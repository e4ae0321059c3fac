"""The lines of a log, each with its number and with the rank that the launcher's label gives it."""

from __future__ import annotations

import bisect
import functools
import re
import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from allranks.ranges import MAX_RANKS
from allranks.readers.logs.text import BLOCK
from allranks.trace.logged import LoggedLine

SAMPLE = 2048  # characters at the end of a piece, which are read for steps even in the middle of a long log
_MAX_LENGTH = 8000
_TAIL = 16_000  # characters
_MAX_HEADLINE = 160
_FEWEST_IN_FLOOD = 100  # keywords in one piece
_HEX_DIGITS = string.hexdigits.encode()

_CLOCK = r"[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+)?(?:Z| ?[+-][0-9]{2}:?[0-9]{2}| UTC)?"
_DATE = r"[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}[T ]|(?:[A-Z][a-z]{2} ){1,2}[0-9]{1,2} "
_TIME = rf"(?:{_DATE})?{_CLOCK}(?: 20[0-9]{{2}}(?![0-9:]))?|[0-9]{{10}}\.[0-9]+"
_TIMESTAMP = rf"(?:\[(?:{_TIME}| ?[0-9]+\.[0-9]+)\]|{_TIME})(?::| [|-])? ?"
_HOST = r"[a-z][\w.-]*[0-9][\w.-]*|[a-z-]+(?:\.[a-z-]+){2,}"  # unlike a word, it has a digit or a domain
_LABELS = (
    rf"(?:P0 |(?:{_HOST}) )?([0-9]{{1,6}}):(?: |$)",  # srun -l, Flux, jsrun; PALS adds the host
    r"\[(?:[Rr]ank ?)?([0-9]{1,6})\](?:<std\w+>)?(?:: ?| |$)",  # MPICH, Intel MPI, torchrun
    r"\[[^\[\],]*,([0-9]{1,6})\](?:\[[^\]]*\])* ?<std\w+>: ?",  # Open MPI
    # These tell writers apart, but hold no rank.
    r"P[0-9]+ [0-9]+:(?: |$)",  # a later part of a heterogeneous Slurm job, which counts from 0 again
    r"\[(?:pod/[^\]]+|default[0-9]+)\]:? ?",  # kubectl, torchrun
    r"\([\w.]* ?pid=[0-9]+[^)]*\) ?",  # Ray
    r"[\w.-]+[-_][0-9]+ \| ?",  # Docker Compose
    r"[a-z][a-z_.-]*[0-9][a-z0-9_.-]*:(?: |$)",  # pdsh and clush, which give the host
)
_QUOTED = r"(?:> ?)*"  # as in a mail or a ticket
_LABEL = rf"(?:\^C)*(?P<label>{'|'.join(_LABELS)})"  # a terminal echoes Ctrl-C before the next line
_PREFIX = re.compile(rf" ?{_QUOTED}(?:{_TIMESTAMP})?(?:{_LABEL})? ?(?:{_TIMESTAMP})?")

LineKind = tuple[str | None, str]  # the label of a writer, and what some of its lines have in common


class Piece:
    """Whole lines of one file, few enough to search at once. A message may go on in `next_text`."""

    def __init__(
        self, text: str, next_text: str, *, file: int, first_number: int, rank: int | None, lead_in: Piece | None = None
    ) -> None:
        self.text = text
        self.file = file
        self.first_number = first_number
        self.lead_in = lead_in
        self._next_text = next_text
        self._rank = rank  # of lines without a label
        self._parsed: dict[int, LoggedLine] = {}

    @property
    def is_last(self) -> bool:
        return not self._next_text

    @property
    def is_near_the_end(self) -> bool:
        return len(self._next_text) < BLOCK // 2

    @property
    def first_line(self) -> LoggedLine:
        return self._line(0)

    @property
    def last_line(self) -> LoggedLine:
        return self._line(len(self._texts) - 1)

    def lines_with(self, keywords: Iterable[str]) -> list[LoggedLine]:
        """Return the lines that hold any of the keywords. Most pieces have none, which is quick to see."""
        starts = set()
        for keyword in filter(self._may_hold, keywords):
            start = self.text.find(keyword)
            while start >= 0:
                starts.add(start)
                start = self.text.find(keyword, start + 1)
        return self.lines_at(sorted(starts))

    def lines_without_repeats(self, keywords: Iterable[str]) -> list[LoggedLine]:
        """Like `lines_with`, for a runtime's messages, in which no number names a culprit.

        In the middle of a flood, this gives only each writer's first and last of those that differ just in numbers.
        But it gives all in the `SAMPLE`, since the first after the last step is what a verdict quotes.
        """
        keywords = list(filter(self.holds, keywords))
        has_begun = self.lead_in is not None and any(map(self.lead_in.holds, keywords))
        if not has_begun or self.is_near_the_end or sum(map(self.count, keywords)) < _FEWEST_IN_FLOOD:
            return self.lines_with(keywords)
        indices = set()
        for keyword in keywords:
            indices |= {index for index, text in enumerate(self._texts) if keyword in text}
        first: dict[LineKind, int] = {}
        last: dict[LineKind, int] = {}
        for index in sorted(indices):
            text = self._texts[index]
            prefix = _prefix(text)
            kind = prefix["label"], without_numbers(text[prefix.end() :])
            first.setdefault(kind, index)
            last[kind] = index
        before_sample = len(self._texts) - 1 - self.text.count("\n", -SAMPLE)
        in_sample = [index for index in indices if index >= before_sample]
        return [self._line(index) for index in sorted({*first.values(), *last.values(), *in_sample})]

    def last_lines(self, keywords: Iterable[str], kind_of: Callable[[str], str]) -> dict[LineKind, int]:
        """Of the lines that hold any of the keywords, return the number of each writer's last of each kind.

        There may be millions, so `kind_of` gets only the text, and only once for equal lines.
        """
        numbers: dict[str, int] = {}
        for keyword in filter(self.holds, keywords):
            numbers |= {text: number for number, text in enumerate(self._texts, self.first_number) if keyword in text}
        last: dict[LineKind, int] = {}
        for text in sorted(numbers, key=numbers.__getitem__):
            prefix = _prefix(text)
            last[prefix["label"], kind_of(text[prefix.end() :])] = numbers[text]
        return last

    def line_numbered(self, number: int) -> LoggedLine:
        return self._line(number - self.first_number)

    def holds(self, words: str) -> bool:
        return self._may_hold(words) and words in self.text

    def count(self, words: str) -> int:
        return self.text.count(words) if self._may_hold(words) else 0

    def lines_at(self, offsets: Iterable[int]) -> list[LoggedLine]:
        """Return the lines in which these ascending offsets lie, each once."""
        indices = {}
        index = previous = 0
        for offset in offsets:
            index += self.text.count("\n", previous, offset)
            previous = offset
            indices[index] = self._line(index)
        return list(indices.values())

    def first_lines(self, limit: int) -> Iterator[LoggedLine]:
        return map(self._line, range(min(limit, self.text.count("\n"))))

    def following(self, line: LoggedLine, limit: int) -> Iterator[LoggedLine]:
        """Yield up to `limit` lines that the same writer wrote next."""
        indices = self._indices_by_label[line.label]
        start = bisect.bisect_right(indices, line.number - self.first_number)
        return (self._line(indices[position]) for position in range(start, min(start + limit, len(indices))))

    def earlier(self, line: LoggedLine, limit: int) -> Iterator[LoggedLine]:
        """Yield up to `limit` lines that the same writer wrote before in this piece, the nearest first."""
        indices = self._indices_by_label[line.label]
        end = bisect.bisect_left(indices, line.number - self.first_number)
        return (self._line(indices[position]) for position in reversed(range(max(0, end - limit), end)))

    def preceding(self, line: LoggedLine) -> LoggedLine | None:
        """Return the line that the same writer wrote before, if it is in this piece."""
        return next(self.earlier(line, 1), None)

    def tail(self) -> Piece:
        """Its last lines, which are the `lead_in` of the next piece."""
        start = self.text.rfind("\n", 0, -_TAIL) + 1
        number = self.first_number + self.text.count("\n", 0, start)
        return Piece(self.text[start:], "", file=self.file, first_number=number, rank=self._rank)

    def before(self, line: LoggedLine, limit: int) -> Iterator[LoggedLine]:
        """Yield up to `limit` lines of any writer before this one, the nearest first."""
        index = line.number - self.first_number
        return map(self._line, reversed(range(max(0, index - limit), index)))

    def last_of(self, rank: int, before: LoggedLine) -> LoggedLine | None:
        """Return the last line with any text that the rank wrote before another line, if it is in this piece."""
        indices = self._indices_by_rank.get(rank, [])
        end = bisect.bisect_left(indices, before.number - self.first_number)
        for index in reversed(indices[:end]):
            line = self._line(index)
            if line.text:
                return line
        return None

    @functools.cached_property
    def _indices_by_rank(self) -> dict[int | None, list[int]]:
        return {self._line(indices[0]).rank: indices for label, indices in self._indices_by_label.items() if label}

    @functools.cached_property
    def _indices_by_label(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, text in enumerate(self._texts + self._next_texts):
            indices[_label(_prefix(text))].append(index)
        return indices

    def _may_hold(self, words: str) -> bool:
        """Hundreds of keywords are looked for. One pass over the text rules out nearly all of them."""
        at_even_offset, at_odd_offset = _pairs_in_words(words)
        return at_even_offset <= self._pairs or at_odd_offset <= self._pairs

    @functools.cached_property
    def _pairs(self) -> frozenset[int]:
        return _pairs_of_bytes(self.text.encode())

    @functools.cached_property
    def _texts(self) -> list[str]:
        """The lines that begin in this piece."""
        *texts, rest = self.text.split("\n")
        if rest:
            texts.append(rest + self._next_text.partition("\n")[0])
        return texts

    @functools.cached_property
    def _next_texts(self) -> list[str]:
        """Those that follow them."""
        texts = self._next_text.split("\n")
        return texts if self.text.endswith("\n") else texts[1:]

    def _line(self, index: int) -> LoggedLine:
        if index not in self._parsed:
            own = len(self._texts)
            text = self._texts[index] if index < own else self._next_texts[index - own]
            self._parsed[index] = self._parse(text, self.first_number + index)
        return self._parsed[index]

    def _parse(self, text: str, number: int) -> LoggedLine:
        prefix = _prefix(text)
        rest = text[prefix.end() :].strip()[-_MAX_LENGTH:]
        digits = prefix[2] or prefix[3] or prefix[4]  # those of the labels that hold a rank
        rank = self._rank
        if digits and int(digits) < MAX_RANKS:
            rank = int(digits)
        return LoggedLine(self.file, number, _label(prefix), rank, rest, text)


def ranks_of(*numbers: str | int | None) -> frozenset[int]:
    """Return those of the numbers that are given and can be ranks."""
    ranks = set()
    for number in numbers:
        if number is not None and int(number) < MAX_RANKS:
            ranks.add(int(number))
    return frozenset(ranks)


def without_numbers(text: str) -> str:
    """Return what a line has in common with those that differ from it only in times, addresses and the like."""
    return text.encode().translate(None, _HEX_DIGITS).decode()  # several times as fast as on text


def shortened(text: str) -> str:
    """Cut a text down to what fits into the first line of a verdict."""
    if len(text) <= _MAX_HEADLINE:
        return text
    return text[:_MAX_HEADLINE].rstrip() + " ..."


class LineMatch(NamedTuple):
    match: re.Match[str]
    line: LoggedLine


def first_match(pattern: re.Pattern[str], lines: Iterable[LoggedLine]) -> LineMatch | None:
    for line in lines:
        if match := pattern.search(line.text):
            return LineMatch(match, line)
    return None


def _pairs_of_bytes(data: bytes) -> frozenset[int]:
    """Read the bytes two at a time, and return the pairs that occur."""
    occurs = np.zeros(1 << 16, bool)
    occurs.put(np.frombuffer(data, np.uint16, len(data) // 2), True)
    return frozenset(np.flatnonzero(occurs).tolist())


@functools.lru_cache(maxsize=1024)
def _pairs_in_words(words: str) -> tuple[frozenset[int], frozenset[int]]:
    data = words.encode()
    return _pairs_of_bytes(data), _pairs_of_bytes(data[1:])


def _prefix(text: str) -> re.Match[str]:
    prefix = _PREFIX.match(text)
    assert prefix  # all of its parts are optional
    return prefix


def _label(prefix: re.Match[str]) -> str:
    return (prefix["label"] or "").strip()
