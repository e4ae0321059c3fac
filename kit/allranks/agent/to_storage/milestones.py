"""Follow how far a recorded rank has come, by its status journal."""

from __future__ import annotations

from allranks.agent.entries import entries_in
from allranks.trace.changes import Change
from allranks.trace.entries.base import Entry
from allranks.trace.entries.cells import End, Return
from allranks.trace.entries.process import MPI_FINALIZE, Death, Exit, Identity
from allranks.trace.entries.startup import MPI_INIT, Alone, Backend, Join

_MILESTONES = (Identity, Join, Backend, Return, Exit, Death, End)


class Milestones:
    """What the agent needs to know of its rank's start-up and exit, without loading the trace."""

    def __init__(self) -> None:
        self.identity: Identity | None = None
        self.joins: dict[str, Join] = {}
        self.alone: Alone | None = None  # set once it runs JAX without the others of its launch
        self.has_raised = False
        self.is_exiting = False
        self.has_reached_mpi_finalize = False
        self.has_ended = False
        self.is_in_last_barrier = False
        self.has_left_job = False  # it has passed that barrier
        self.has_ended_itself = False  # with an error, as by os._exit or MPI_Abort

    def read(self, changes: list[Change]) -> bool:
        """Take in the latest changes of the rank's files. Returns whether it has come further."""
        reached = list(entries_in(changes, *_MILESTONES))
        for entry in reached:
            self._add(entry)
        return bool(reached)

    def _add(self, entry: Entry) -> None:
        match entry:
            case Identity():
                self.identity = entry
            case Join():
                self.joins[entry.call] = entry.after(self.joins.get(entry.call))
            case Backend():
                self.alone = entry.alone
            case Return():
                self.has_raised = entry.error is not None
            case Exit():
                self.is_exiting = True
                self.has_reached_mpi_finalize |= entry.step == MPI_FINALIZE
                self.has_left_job |= self.is_in_last_barrier and not entry.is_last_barrier
                self.is_in_last_barrier = entry.is_last_barrier
            case Death():
                self.has_ended_itself |= entry.by_call
            case End():
                self.has_ended = True

    @property
    def has_begun_to_join(self) -> bool:
        return bool(self.joins or self.identity)

    @property
    def is_joining(self) -> bool:
        return any(join.state == "entered" for join in self.joins.values())

    @property
    def is_lone_world(self) -> bool:
        """Whether MPI takes the process for the only one, though an MPI launcher has started several."""
        join = self.joins.get(MPI_INIT)
        if join is None or join.launcher is None or self.identity:
            return False
        return join.size == 1 and join.launcher.is_mpi
