"""The panel of who held the job up, and where their time differs from that of a peer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from allranks.diagnosis.delays.table import Holdup, SpotComparison
from allranks.diagnosis.delays.wording import headline, reason_of, seconds_text
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.hosts import hosts_of
from allranks.english import joined, listed
from allranks.trace.cell import Cell
from allranks.trace.entries.timing import LEAST_RUN_SECONDS
from allranks.views.delays import remarks_on
from allranks.views.folds import short_label
from allranks.views.panels.parts import Panel, PanelLine, PanelTable
from allranks.views.text import code_of, left_out, place_of

_MAX_HOLDUPS = 4
_MAX_SPOTS = 6
_MAX_RANKS = 6
_LEAST = 0.05  # of the longest time, for a line without a loss


def delays_panel(evidence: Evidence) -> Panel:
    """Compare each notable holdup with a peer, line by line, and only list the others."""
    delays, cell = evidence.delays, evidence.cell
    notable = [holdup for holdup in delays.holdups if holdup.is_notable]
    if not (notable or _has_lasted(cell)):
        return Panel("delays", "Delays")
    hosts = hosts_of(cell, cell.ranks)
    tables = [_comparison(holdup, hosts) for holdup in notable[:_MAX_HOLDUPS]]
    if tables:
        tables[-1].add_to_footer(left_out(len(notable), _MAX_HOLDUPS, "delay"))
    tables.append(_small_ones([holdup for holdup in delays.holdups if not holdup.is_notable]))
    return Panel("delays", "Delays", tables, remarks=[*remarks_on(delays), *delays.unmeasured])


def _has_lasted(cell: Cell) -> bool:
    """Whether its calls span so much time that someone may look for delays. A hang at the start does not count."""
    for seen in cell.ranks.values():
        if len(seen.events) and seen.events["start"][-1] - seen.origin >= LEAST_RUN_SECONDS * 1e9:
            return True
    return False


def _comparison(holdup: Holdup, hosts: Mapping[int, str]) -> PanelTable:
    ranks = tuple(sorted(holdup.ranks))
    longest = max(max(each.seconds, each.peer_seconds, each.lost) for each in holdup.spots)
    spots = [each for each in holdup.spots if each.lost or max(each.seconds, each.peer_seconds) >= _LEAST * longest]
    lines = [_spot_line(holdup, each, longest) for each in spots[:_MAX_SPOTS]]
    usual = "usually" if holdup.is_in_turn else "a peer"
    header = ["lost", short_label(ranks), usual, "", "doing", "where"]
    table = PanelTable(header, lines, headline(holdup, hosts), left_out(len(holdup.spots), len(lines), "line"))
    if holdup.is_in_turn:
        shares = [f"{seconds_text(seconds)} by rank {rank}" for rank, seconds in holdup.ranks.items()]
        table.add_to_footer(f"lost: {listed(shares, _MAX_RANKS)}")
    return table


def _spot_line(holdup: Holdup, compared: SpotComparison, longest: float) -> PanelLine:
    frame = compared.spot.frame
    where = ""
    if frame:
        where = joined("  ", [frame.function, place_of(frame), code_of(frame)])
    lost = seconds_text(compared.lost) if compared.lost else ""
    times = [seconds_text(compared.seconds), seconds_text(compared.peer_seconds)]
    line = PanelLine([lost, *times, "", reason_of(holdup, compared.spot), where], frame=frame)
    line.bar = max(0.0, compared.seconds - compared.lost) / longest, compared.lost / longest
    if compared.lost:
        line.look, line.ranks = "late", list(holdup.ranks)
    return line


def _small_ones(holdups: Sequence[Holdup]) -> PanelTable:
    lines = []
    for holdup in holdups[:_MAX_HOLDUPS]:
        ranks, spot = tuple(sorted(holdup.ranks)), holdup.losses[0].spot
        cells = [seconds_text(holdup.seconds), f"{holdup.share:.1%}", short_label(ranks)]
        lines.append(PanelLine([*cells, reason_of(holdup, spot), place_of(spot.frame)], ranks, spot.frame))
    footer = left_out(len(holdups), _MAX_HOLDUPS, "delay")
    return PanelTable(["lost", "share", "by", "doing", "where"], lines, footer=footer)
