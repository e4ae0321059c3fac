"""What is checked while a cell, a script or a test runs."""

from __future__ import annotations

import math

import msgspec

from allranks.errors import AllranksError
from allranks.trace.entries.cells import Begin


class Rerun(msgspec.Struct, frozen=True, kw_only=True):
    """What `allranks diff` wants of one of its runs, besides the numbers."""

    measures_rounding: bool = False  # one run of a pair is enough for that
    is_nudged: bool = False  # round otherwise throughout, to see how far that carries
    last_calls: dict[int, int] = {}  # by rank: the sketched launch after which the script ends
    last_mpi_call: int | None = None  # the same among the calls of MPI, in a run on one rank
    result: int | None = None  # of the last launch, to be followed back through its program
    drifts: tuple[float, ...] = ()  # by which that launch's inputs differ between the runs, relative to their norms


class Checks(msgspec.Struct, frozen=True, kw_only=True):
    """The user's choices. They travel as one value, from a front end's flags to each rank's recorder."""

    guard: bool = True  # hold each collective until the ranks have agreed on it
    values: bool = True  # compare the data that ranks must agree on
    nans: bool = False  # stop at the first new NaN or infinity
    numbers: bool = False  # store sketches, by which two runs can be compared
    deep: bool = False  # mark each collective inside programs
    timeout: float | None = None  # how many seconds a rank may wait; None for no limit
    rerun: Rerun | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None and not is_duration(self.timeout):
            raise AllranksError(f"The timeout must be a positive number of seconds, not {self.timeout!r}.")

    def stored_in(self, begin: Begin) -> Begin:
        """Return the first entry of a cell's trace, with these checks in the fields that the format has for them."""
        return msgspec.structs.replace(
            begin,
            guard=self.guard,
            timeout=self.timeout,
            no_values=not self.values,
            nans=self.nans,
            numbers=self.numbers,
        )


def is_duration(seconds: object) -> bool:
    """Whether this is a positive and finite number."""
    return isinstance(seconds, int | float) and 0 < seconds < math.inf
