"""The panel of what was communicated."""

from __future__ import annotations

import itertools

from allranks.trace.cell import Cell
from allranks.views.comms import comms_table
from allranks.views.html import rows_to_keep
from allranks.views.panels.parts import Panel, PanelLine, PanelTable
from allranks.views.text import left_out

_MAX_TRANSFERS = 30


def communication_panel(cell: Cell) -> Panel:
    """List what `%ranks comms` prints, without the code, which a click shows."""
    table = comms_table(cell)
    kept = [heading != "code" for heading in table.header]
    lines = []
    for index in rows_to_keep(len(table.rows), table.marked, _MAX_TRANSFERS):
        line = PanelLine(list(itertools.compress(table.rows[index], kept)), frame=table.frames[index])
        if index in table.marked:
            line.look = "differs"
        lines.append(line)
    header = list(itertools.compress(table.header, kept))
    footer = left_out(len(table.rows), len(lines), "row")
    return Panel("communication", "Communication", [PanelTable(header, lines, table.caption, footer)])
