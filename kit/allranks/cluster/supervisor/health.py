"""What a cell leaves behind on the ranks, and what must be done about it before the next."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.supervisor import recovery
from allranks.diagnosis.state.activity import lost_its_peer
from allranks.english import subject
from allranks.errors import AllranksError
from allranks.protocol.agent import Sync
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.cells import Problem
from allranks.trace.records import Kind, State

_MANY_COMMUNICATORS = 1500


class Health:
    """Remembers failed cells, says whether the ranks can run another, and prepares them for it."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._failed_cells: list[int] = []  # since all ranks were last seen to be free
        self._in_step = set(ranks.everyone)  # those whose compilation caches are known to be alike
        self._lost_communicators = 0
        self._disconnected = False

    def record(self, cell: Cell, cause: str, *, locations_matter: bool) -> None:
        """Take note of how a cell has ended. `locations_matter` if programs pair only by their source lines."""
        failed = cause != "none" or bool(cell.cut)
        if failed:
            self._record_failure(cell)
        may_be_uneven = failed or bool(cell.idle)
        if locations_matter and may_be_uneven:
            self._record_caches(cell, cause)

    def _record_failure(self, cell: Cell) -> None:
        self._failed_cells.append(cell.number)
        if self._lost_communicators >= _MANY_COMMUNICATORS:
            self._advise_a_restart(cell)
        if any(_has_lost_gloo(seen) for seen in cell.ranks.values()):
            self._disconnected = True

    def _record_caches(self, cell: Cell, cause: str) -> None:
        """Narrow down the ranks whose compilation caches are known to be alike."""
        whole = self._ranks.agents.cell(cell.number, past_cut=True).ranks.values()
        compiled = {_compilations(seen) for seen in whole}
        have_diverged = cause == "program" or len(compiled) > 1
        if have_diverged or any(_caches_unknown(seen) for seen in whole):
            self._in_step.clear()
        elif compiled != {b""}:
            self._in_step &= cell.ranks.keys()

    def prepare(self, members: list[int]) -> bool:
        """Raises if a cell cannot run on these ranks. Returns whether they must first clear JAX's caches."""
        if trouble := self.trouble(members):
            raise AllranksError(trouble)
        if self._failed_cells and not self.trouble():
            self._renew_communicators()
        clear = len(members) > 1 and not self._in_step.issuperset(members)
        if clear:
            self._in_step = set(members)
        return clear

    def _renew_communicators(self) -> None:
        """Replace what the failed cells have spoilt. They are read only now, since stuck ranks have gone on in them."""
        if self._ranks.options.runtime == "mpi":
            self._lost_communicators += recovery.renew_communicators(self._ranks, self._failed_cells)
        self._failed_cells = []

    def _advise_a_restart(self, cell: Cell) -> None:
        text = (
            f"Failed cells have used up as many as {self._lost_communicators:,} of MPI's communicators, "
            "and MPICH has only about 2,000. Run `%ranks restart` soon."
        )
        self._ranks.agents.note(min(cell.ranks), Problem(text, cell.number))

    def trouble(self, members: Iterable[int] | None = None) -> str:
        """Why a cell could not run on these ranks now; empty if it could."""
        ranks = self._ranks
        if members is None:
            members = ranks.everyone
        wanted = set(members)
        others = ""
        if ranks.free:
            others = " Other ranks still answer `%ranks pull` and `%%allranks --ranks`."
        if dead := ranks.agents.dead & wanted:
            return f"{subject(dead, 'is', 'are').capitalize()} dead: run `%ranks restart`.{others}"
        if silent := ranks.agents.silent & wanted:
            return f"{subject(silent, 'does', 'do').capitalize()} not answer: run `%ranks restart`.{others}"
        if self._failed_cells:
            ranks.agents.order(wanted, Sync())
            if stuck := recovery.stuck_ranks(ranks, self._failed_cells) & wanted:
                remedy = "`%ranks restart`"
                if ranks.size > 1 and recovery.is_possible(ranks):
                    remedy = f"`%ranks recover` to keep your variables, or {remedy}"
                return f"{subject(stuck, 'is', 'are').capitalize()} still stuck: run {remedy}."
        if self._disconnected and len(wanted) > 1:
            return "The ranks have lost their connections: run `%ranks recover` to keep your variables."
        return ""

    def was_refused(self, cell: Cell) -> bool:
        """Whether the guard refused any call of this cell."""
        if not cell.guard:
            return False
        # MPI ranks refuse a call by themselves, and may all have ended before the cell could be cut.
        ranks = self._ranks.agents.cell(cell.number, past_cut=True).ranks.values()
        return any((seen.events["state"] == State.REFUSED).any() for seen in ranks)

    def recover(self) -> str:
        """Free the ranks that are stuck. Returns what was kept and what was lost."""
        if not self.trouble():
            return "No rank is stuck, so nothing was changed."
        account = recovery.recover(self._ranks, self._failed_cells)
        self._renew_communicators()
        self._disconnected = False
        return account


def _has_lost_gloo(seen: RankCell) -> bool:
    if seen.error is None:
        return False
    return lost_its_peer(seen) and "gloo" in seen.error.message.lower()


def _caches_unknown(seen: RankCell) -> bool:
    """Whether the trace cannot say what a rank has compiled. A program's shapes show only once it is launched."""
    if seen.overwritten:
        return True
    if not len(seen.events) or seen.events["kind"][-1] not in (Kind.TRACE, Kind.COMPILE):
        return False
    if seen.stopped:
        return True
    return seen.error is not None and seen.error.type == "KeyboardInterrupt"


def _compilations(seen: RankCell) -> bytes:
    """Which functions a rank traced and compiled, from which lines, and which programs came of it."""
    kinds = seen.events["kind"]
    events = seen.events[(kinds == Kind.TRACE) | (kinds == Kind.COMPILE)]
    if not len(events):
        return b""
    programs = np.unique(seen.events["operation"][kinds == Kind.COLLECTIVE])
    return b"".join([events["operation"].tobytes(), events["site"].tobytes(), programs.tobytes()])
