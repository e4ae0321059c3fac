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
from allranks.trace.entries import Problem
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
        failed = cause != "none" or bool(cell.cut)
        if failed:
            self._failed_cells.append(cell.number)
            if self._lost_communicators >= _MANY_COMMUNICATORS:
                self._advise_a_restart(cell)
            errors = (seen.error for seen in cell.ranks.values() if lost_its_peer(seen))
            self._disconnected |= any(error and "gloo" in error.message.lower() for error in errors)
        if locations_matter and (failed or cell.idle):
            whole = self._ranks.agents.cell(cell.number, past_cut=True)
            compiled = {_compilations(seen) for seen in whole.ranks.values()}
            if cause == "program" or len(compiled) > 1 or any(map(_caches_unknown, whole.ranks.values())):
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
        """The cells are read only now, since ranks that were stuck have gone on in them."""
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
        wanted = set(ranks.everyone if members is None else members)
        others = " Other ranks still answer `%ranks pull` and `%%allranks --ranks`." if ranks.free else ""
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
        # MPI ranks refuse a call by themselves, and may all have ended before the cell could be cut.
        ranks = self._ranks.agents.cell(cell.number, past_cut=True).ranks.values()
        return cell.guard and any((seen.events["state"] == State.REFUSED).any() for seen in ranks)

    def recover(self) -> str:
        if not self.trouble():
            return "No rank is stuck, so nothing was changed."
        account = recovery.recover(self._ranks, self._failed_cells)
        self._renew_communicators()
        self._disconnected = False
        return account


def _caches_unknown(seen: RankCell) -> bool:
    """Until a program is launched, the trace does not say for which shapes it was compiled."""
    interrupted = seen.stopped or (seen.error and seen.error.type == "KeyboardInterrupt")
    compiling = len(seen.events) and seen.events["kind"][-1] in (Kind.TRACE, Kind.COMPILE)
    return bool(seen.overwritten or (interrupted and compiling))


def _compilations(seen: RankCell) -> bytes:
    """Which functions a rank traced and compiled, from which lines, and which programs came of it."""
    kinds = seen.events["kind"]
    events = seen.events[(kinds == Kind.TRACE) | (kinds == Kind.COMPILE)]
    programs = np.unique(seen.events["operation"][kinds == Kind.COLLECTIVE])
    return b"".join(part.tobytes() for part in (events["operation"], events["site"], programs)) if len(events) else b""
