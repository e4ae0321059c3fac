"""The collectives of a group side by side: in order around the divergence, and by shape over the whole cell."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from allranks.diagnosis.pairing.alignment import Alignment
from allranks.english import counted, joined
from allranks.trace.cell import Call
from allranks.views.columns import Column, columns_of, group_name, mix, shapes
from allranks.views.folds import short_label
from allranks.views.panels.parts import PanelLine, PanelTable
from allranks.views.spans import call_key, status
from allranks.views.text import left_out, place_of

_MAX_COLUMNS = 5
_MAX_PERIOD = 16
_BEFORE, _AFTER = 24, 8  # rows around the divergence
_MAX_SHAPES = 30
_MAX_NAMES = 3  # of the operands in a row that stands for many calls


class _RowBlock(NamedTuple):
    """Consecutive rows of a grid: a stretch of `period` rows that comes some `times` in a row."""

    first: int
    period: int
    times: int

    @property
    def last(self) -> int:
        return self.first + self.period * self.times - 1


class Grid:
    """One row per position, and one column for each set of ranks that made the same calls."""

    def __init__(self, alignment: Alignment, culprits: frozenset[int], divergence: int | None) -> None:
        """`divergence` is the position at which the ranks diverge in this group, if they do."""
        self.alignment = alignment
        self._culprits = culprits
        every = columns_of(alignment)
        # However many culprits differ, the commonest column stays, to compare them with.
        usual = max(every, key=lambda column: len(column.ranks))
        every.sort(key=lambda column: (column is not usual, culprits.isdisjoint(column.ranks), -len(column.ranks)))
        self.columns = sorted(every[:_MAX_COLUMNS], key=lambda column: column.ranks[0])
        self._omissions = [left_out(len(every), _MAX_COLUMNS, "column")]
        if self._has_unread_calls():
            self._omissions.append("— may be a call that was not read")
        self.positions = np.unique(np.concatenate([column.field("seq") for column in self.columns]))
        self.divergence: int | None = None  # a row
        if divergence and divergence in self.positions:
            self.divergence = int(np.searchsorted(self.positions, divergence))

        signatures = np.array(self._spread(("signature",)))
        self._differs = np.any(signatures != signatures[0], axis=0)

    def _has_unread_calls(self) -> bool:
        for column in self.columns:
            seen = self.alignment.cell.ranks.get(column.shown)
            if seen and seen.unread:
                return True
        return False

    def in_order(self) -> PanelTable:
        """Make a diff around the divergence, or else of the end. Each stretch that repeats is shown once."""
        codes = mix(self._spread())
        stop = len(codes)
        if self.divergence is None:
            blocks = _last_blocks(codes, _BEFORE)
        else:
            blocks = _last_blocks(codes[: self.divergence], _BEFORE)
            stop = min(stop, self.divergence + 1 + _AFTER)
            for row in range(self.divergence, stop):
                blocks.append(_RowBlock(row, 1, 1))
        lines = []
        if blocks and blocks[0].first:
            lines.append(self._remark(counted(blocks[0].first, "earlier collective")))
        for block in blocks:
            lines += self._lines_of(block)
        if stop < len(codes):
            lines.append(self._remark(counted(len(codes) - stop, "later collective")))
        return self._table(["position", ""], lines)

    def _lines_of(self, block: _RowBlock) -> list[PanelLine]:
        """Make one line for each row of the block's period. The first says how often they all repeat."""
        start, end = int(self.positions[block.first]), int(self.positions[block.last])
        lead = [str(start), ""]
        if block.times > 1:
            lead = [f"{start}-{end}", f"x {block.times:,}"]
        lines = []
        for row in range(block.first, block.first + block.period):
            positions = range(int(self.positions[row]), end + 1, block.period)
            accounts = [self._account(column, positions) for column in self.columns]
            last_repeat = row + block.period * (block.times - 1)
            line = self._line(last_repeat, lead, accounts, (start, end))
            if block.times > 1 and not line.look:
                line.look = "repeated"
            lines.append(line)
            lead = ["", ""]
        return lines

    def by_shape(self) -> PanelTable:
        """List each distinct row once: the divergence first, then others that differ."""
        codes = mix(self._spread(("signature", "element", "site", "count")))
        if self.divergence is not None:
            codes[self.divergence] = 0
        _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
        lasts = len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]
        lines = []
        for index in np.lexsort((firsts, ~self._differs[firsts], firsts != self.divergence))[:_MAX_SHAPES]:
            row = int(firsts[index])
            stretch = int(self.positions[row]), int(self.positions[lasts[index]])
            cells = [_shapes_or_dash(call) for call in self._calls(row)]
            lines.append(self._line(row, [str(stretch[0]), f"{counts[index]:,}"], cells, stretch))
        return self._table(["first at", "times"], lines, left_out(len(firsts), _MAX_SHAPES, "row"))

    def _spread(self, *names: tuple[str, ...]) -> list[np.ndarray]:
        """Return each column's codes over all rows, with 0 where it has no call."""
        spread = []
        for column in self.columns:
            codes = np.zeros(len(self.positions), np.uint64)
            codes[np.searchsorted(self.positions, column.field("seq"))] = column.codes(*names)
            spread.append(codes)
        return spread

    def _calls(self, row: int) -> list[Call | None]:
        return [self._call(column, int(self.positions[row])) for column in self.columns]

    def _call(self, column: Column, position: int) -> Call | None:
        if column.track is None:
            return None
        found = column.track.row_at(position)
        if found is None:
            return None
        return self.alignment.cell.call(column.shown, column.track.events[found])

    def _account(self, column: Column, positions: range) -> str:
        """Describe a column's calls at these positions, which differ at most in their operands."""
        call = self._call(column, positions[0])
        if call is None:
            return "—"
        names = self._operand_names(column, positions) or [call.name]
        if len(names) > _MAX_NAMES:
            names[_MAX_NAMES:] = ["…"]
        account = joined("  ", [call.describe(), " | ".join(names), place_of(call.frame)])
        if state := status(call):
            account += f"\n{state}"
        return account

    def _operand_names(self, column: Column, positions: range) -> list[str]:
        """List the distinct names of those calls at these positions that recorded their operands."""
        assert column.track
        sites = column.track.column("site", positions.start, positions.stop)[:: positions.step]
        _, firsts = np.unique(sites, return_index=True)
        names = []
        for index in sorted(firsts.tolist()):
            call = self._call(column, positions[index])
            if call and call.site.operands:
                names.append(call.name)
        return list(dict.fromkeys(names))

    def _line(self, row: int, lead: list[str], cells: list[str], stretch: tuple[int, int]) -> PanelLine:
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
        keys = [call_key(first)]
        for _, call in made:
            keys.append(call_key(call))
        keys = list(dict.fromkeys(keys))
        line = PanelLine([sign, *lead, *cells], frame=first.frame, keys=keys, positions=stretch, call=first)
        if look:
            line.look, line.ranks = look, column.ranks
        if len(cells) > 1:
            line.calls = calls
        return line

    def _remark(self, text: str) -> PanelLine:
        return PanelLine(["", "⋮", "", text], look="muted")

    def _table(self, lead: list[str], lines: list[PanelLine], footer: str = "") -> PanelTable:
        return PanelTable(
            header=["", *lead, *(short_label(column.ranks, 40) for column in self.columns)],
            lines=lines,
            caption=f"group {group_name(self.alignment)}",
            footer=joined(", ", [footer, *self._omissions]),
            lane=f"{self.alignment.group:x}",
            columns=[column.ranks for column in self.columns],
        )


def _shapes_or_dash(call: Call | None) -> str:
    if call is None:
        return "—"
    return shapes(call)


def _last_blocks(codes: np.ndarray, lines: int) -> list[_RowBlock]:
    """Split the end of `codes` into blocks, going back until they fill this many lines."""
    blocks = []
    while len(codes) and lines > 0:
        block = _longest_repeat(codes)
        blocks.append(block)
        codes = codes[: block.first]
        lines -= block.period
    return blocks[::-1]


def _longest_repeat(codes: np.ndarray) -> _RowBlock:
    """Find the longest block that ends with the last code. If nothing repeats there, it is that code alone."""
    longest = _RowBlock(len(codes) - 1, 1, 1)
    for period in range(1, min(_MAX_PERIOD, len(codes) // 2) + 1):
        if codes[-1] != codes[-1 - period]:
            continue
        breaks = np.flatnonzero(codes[period:] != codes[:-period])
        periodic_from = int(breaks.max(initial=-1)) + 1
        times = (len(codes) - periodic_from) // period
        first = len(codes) - period * times
        if times > 1 and first < longest.first:
            longest = _RowBlock(first, period, times)
    return longest
