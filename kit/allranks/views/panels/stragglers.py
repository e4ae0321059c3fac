"""The panel of the ranks for which the others waited."""

from __future__ import annotations

from collections.abc import Mapping

from allranks.views.panels.parts import Panel, PanelLine, PanelTable
from allranks.views.spans import duration
from allranks.views.text import left_out

_MAX_STRAGGLERS = 6


def stragglers_panel(waited_for: Mapping[int, float]) -> Panel:
    """List the ranks for which the others waited longest. `waited_for` has the seconds, by rank."""
    late = [rank for rank, seconds in waited_for.items() if seconds > 0]
    late.sort(key=lambda rank: waited_for[rank], reverse=True)
    lines = []
    for rank in late[:_MAX_STRAGGLERS]:
        seconds = waited_for[rank]
        lines.append(PanelLine([f"rank {rank}", duration(seconds)], [rank], share=seconds / waited_for[late[0]]))
    table = PanelTable(["rank", "others waited for it"], lines, footer=left_out(len(late), len(lines), "rank"))
    return Panel("stragglers", "Stragglers", [table])
