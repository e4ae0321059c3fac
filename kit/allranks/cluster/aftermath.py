"""Find out in which state a stopped cell left the ranks, for the last sentences of its verdict."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.supervisor.health import Health
from allranks.cluster.variables.skew import Skew, find_skew
from allranks.errors import AllranksError
from allranks.protocol.engine import CellResult
from allranks.trace.cell import Cell
from allranks.verbose import logger


@dataclass
class StateOfRanks:
    text: str = ""  # empty where there is nothing to say
    skew: Skew = field(default_factory=Skew)


def state_after(ranks: Ranks, health: Health, cell: Cell, replies: Mapping[int, CellResult]) -> StateOfRanks:
    """Say whether the ranks are stuck, and else whether their variables are still in step."""
    if trouble := health.trouble():
        return StateOfRanks(trouble)
    was_refused = health.was_refused(cell)
    was_stopped = was_refused or bool(cell.cut)
    stacks = {rank: reply.stopped_at for rank, reply in replies.items()}
    if not was_stopped and not any(stacks.values()):
        return StateOfRanks()

    opening = "It was stopped before launch. " if was_refused else ""
    not_compared = StateOfRanks(f"{opening}All ranks are free, and keep their variables, which were not compared.")
    if len(replies) < ranks.size:
        return not_compared if was_stopped else StateOfRanks()
    try:
        skew = find_skew(ranks, cell, stacks, at_a_call=was_refused or not cell.cut)
    except AllranksError as error:
        logger.debug("could not find the variables that are out of step: %s", error)
        return not_compared

    if skew:
        return StateOfRanks(opening + skew.text(), skew)
    if was_refused:
        return StateOfRanks("It was stopped before launch: all ranks and their variables are intact.", skew)
    if cell.cut:
        return StateOfRanks("All ranks and their variables are intact.", skew)
    return StateOfRanks("", skew)
