"""The collectives of a group side by side: in order around the divergence, and by shape over the whole cell."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from allranks.diagnosis.findings import Finding
from allranks.diagnosis.pairing.alignment import Alignment
from allranks.trace.cell import Call
from allranks.views.columns import Column, columns_of, group_name, mix, shapes
from allranks.views.folds import short_label
from allranks.views.panels import Line, PanelTable, left_out
from allranks.views.spans import call_key, status
from allranks.views.text import counted

_MAX_COLUMNS = 5
_MAX_PERIOD = 16
_BEFORE, _AFTER = 24, 8  # rows around the divergence
_MAX_SHAPES = 30
_MAX_NAMES = 3  # of the operands in a row that stands for many calls


class Grid:
    """One row per position, and one column for each set of ranks that made the same calls."""

    def __init__(self, alignment: Alignment, finding: Finding | None, divergence: int | None) -> None:
        self.alignment = alignment
        culprits = frozenset(finding.culprits if finding else ())
        self._culprits = culprits
        every = columns_of(alignment)
        # However many culprits differ, the commonest column stays, to compare them with.
        usual = max(every, key=lambda column: len(column.ranks))
        every.sort(key=lambda column: (column is not usual, culprits.isdisjoint(column.ranks), -len(column.ranks)))
        self.columns = sorted(every[:_MAX_COLUMNS], key=lambda column: column.ranks[0])
        self._omissions = [left_out(len(every), _MAX_COLUMNS, "column")]
        shown = (alignment.cell.ranks.get(column.shown) for column in self.columns)
        if any(seen and seen.unread for seen in shown):
            self._omissions.append("— may be a call that was not read")
        self.positions = np.unique(np.concatenate([column.field("seq") for column in self.columns]))
        found = np.flatnonzero(self.positions == (divergence or 0))
        self.divergence = int(found[0]) if divergence and len(found) else None  # a row

        signatures = self._spread(("signature",))
        self._differs = np.any([codes != signatures[0] for codes in signatures], axis=0)

    def in_order(self) -> PanelTable:
        """A diff, in which each stretch that repeats is shown once."""
        codes, at = mix(self._spread()), self.divergence
        blocks = _last_blocks(codes, len(codes) if at is None else at, _BEFORE)
        if at is not None:
            blocks += [(row, 1, 1) for row in range(at, min(len(codes), at + 1 + _AFTER))]
        lines = []
        for first, period, times in blocks:
            stretch = int(self.positions[first]), int(self.positions[first + period * times - 1])
            for row in range(first, first + period):
                positions = range(int(self.positions[row]), stretch[1] + 1, period)
                accounts = [self._account(column, positions) for column in self.columns]
                lead = [f"{stretch[0]}-{stretch[1]}", f"x {times:,}"] if times > 1 else [str(stretch[0]), ""]
                line = self._line(row, lead if row == first else ["", ""], accounts, stretch)
                line.look = line.look or ("repeated" if times > 1 else "")
                lines.append(line)
        if blocks and (earlier := blocks[0][0]):
            lines.insert(0, self._remark(counted(earlier, "earlier collective")))
        if at is not None and (later := len(codes) - at - 1 - _AFTER) > 0:
            lines.append(self._remark(counted(later, "later collective")))
        return self._table(["position", ""], lines)

    def by_shape(self) -> PanelTable:
        """Each distinct row once: the divergence first, then others that differ."""
        codes = mix(self._spread(("signature", "element", "site", "count")))
        if self.divergence is not None:
            codes[self.divergence] = 0
        _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
        lasts = len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]
        lines = []
        for index in np.lexsort((firsts, ~self._differs[firsts], firsts != self.divergence))[:_MAX_SHAPES]:
            row = int(firsts[index])
            stretch = int(self.positions[row]), int(self.positions[lasts[index]])
            cells = [shapes(call) if call else "—" for call in self._calls(row)]
            lines.append(self._line(row, [str(stretch[0]), f"{counts[index]:,}"], cells, stretch))
        return self._table(["first at", "times"], lines, left_out(len(firsts), _MAX_SHAPES, "row"))

    def _spread(self, *names: tuple[str, ...]) -> list[np.ndarray]:
        """Each column's codes over all rows, with 0 where it has no call."""
        spread = [np.zeros(len(self.positions), np.uint64) for _ in self.columns]
        for codes, column in zip(spread, self.columns):
            codes[np.searchsorted(self.positions, column.field("seq"))] = column.codes(*names)
        return spread

    def _calls(self, row: int) -> list[Call | None]:
        return [self._call(column, int(self.positions[row])) for column in self.columns]

    def _call(self, column: Column, position: int) -> Call | None:
        found = column.track.row_at(position) if column.track else None
        if column.track is None or found is None:
            return None
        return self.alignment.cell.call(column.shown, column.track.events[found])

    def _account(self, column: Column, positions: range) -> str:
        """Describe a column's calls at these positions, which differ at most in their operands."""
        call = self._call(column, positions[0])
        if call is None or column.track is None:
            return "—"
        sites = column.track.column("site", positions.start, positions.stop)[:: positions.step]
        firsts = np.sort(np.unique(sites, return_index=True)[1])
        calls = filter(None, (self._call(column, positions[index]) for index in firsts.tolist()))
        names = list(dict.fromkeys(each.name for each in calls if each.site.operands)) or [call.name]
        if len(names) > _MAX_NAMES:
            names[_MAX_NAMES:] = ["…"]
        account = "  ".join(filter(None, [call.describe(), " | ".join(names), str(call.frame or "")]))
        return f"{account}\n{status(call)}" if status(call) else account

    def _line(self, row: int, lead: list[str], cells: list[str], stretch: tuple[int, int]) -> Line:
        look, sign = "", ""
        if row == self.divergence:
            look, sign = "divergence", "▶"
        elif self._differs[row]:
            look, sign = "differs", "≠"
        if not look and len(set(cells)) == 1:
            cells = cells[:1]
        calls = self._calls(row)
        # A click beside the columns means the call to look at first: a culprit's, if one made any.
        made = [(column, call) for column, call in zip(self.columns, calls) if call]
        column, first = min(made, key=lambda pair: self._culprits.isdisjoint(pair[0].ranks))
        return Line(
            cells=[sign, *lead, *cells],
            ranks=column.ranks if look else (),
            frame=first.frame,
            keys=list(dict.fromkeys(call_key(call) for call in (first, *filter(None, calls)))),
            positions=stretch,
            look=look,
            calls=calls if len(cells) > 1 else (),
        )

    def _remark(self, text: str) -> Line:
        return Line(["", "⋮", "", text], look="muted")

    def _table(self, lead: list[str], lines: list[Line], footer: str = "") -> PanelTable:
        return PanelTable(
            header=["", *lead, *(short_label(column.ranks, 40) for column in self.columns)],
            lines=lines,
            caption=f"group {group_name(self.alignment)}",
            footer=", ".join(filter(None, [footer, *self._omissions])),
            lane=f"{self.alignment.group:x}",
            columns=[column.ranks for column in self.columns],
        )


def _last_blocks(codes: np.ndarray, stop: int, rows: int) -> list[tuple[int, int, int]]:
    """Going back from `stop`, stretches as (first, period, times), until they fill some rows."""
    blocks = []
    while stop and rows > 0:
        period, times = max(_repeats(codes[:stop]), key=lambda repeat: repeat[0] * repeat[1], default=(1, 1))
        stop, rows = stop - period * times, rows - period
        blocks.append((stop, period, times))
    return blocks[::-1]


def _repeats(codes: np.ndarray) -> Iterator[tuple[int, int]]:
    """The periods with which the end of `codes` repeats, and how often."""
    for period in range(1, min(_MAX_PERIOD, len(codes) // 2) + 1):
        if codes[-1] == codes[-1 - period]:
            breaks = np.flatnonzero(codes[period:] != codes[:-period])
            times = (len(codes) - (int(breaks[-1]) + 1 if len(breaks) else 0)) // period
            if times > 1:
                yield period, times
