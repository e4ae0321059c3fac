"""Completions and help from a rank. These come at a keystroke, so a rank that cannot answer just gives none."""

from __future__ import annotations

from collections.abc import Iterable

from allranks.cluster.links.ranks import Ranks
from allranks.errors import AllranksError
from allranks.protocol.engine import EngineRequest, Reply
from allranks.protocol.variables import Complete, Completion, Describe
from allranks.verbose import tolerate

_SECONDS = 5.0


def completions(ranks: Ranks, among: Iterable[int], code: str) -> list[Completion]:
    """Complete the end of this code, on one of the ranks `among`."""
    return _ask_one(ranks, among, Complete(code, _SECONDS)) or []


def description(ranks: Ranks, among: Iterable[int], name: str, detail: int) -> dict[str, str] | None:
    """Get IPython's help on a name, by MIME type, from one of the ranks `among`."""
    return _ask_one(ranks, among, Describe(name, detail, _SECONDS))


def _ask_one(ranks: Ranks, among: Iterable[int], request: EngineRequest[Reply]) -> Reply | None:
    able = set(ranks.free).intersection(among)
    if able:
        rank = min(able)
        future = ranks.call_rank(rank, request)
        ranks.running[rank] = future  # if it hangs, it is not asked again
        with tolerate(f"get a rank's answer to {type(request).__name__}", AllranksError):
            return ranks.gather({rank: future}, _SECONDS + 1)[rank]
    return None
