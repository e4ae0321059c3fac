"""Where NaNs and infinities arose."""

from __future__ import annotations

from typing import ClassVar

from allranks.trace.entries.base import CellNumber, Entry, Frame, Part, Time


class Nan(Entry, tag="nan", frozen=True):
    """Under --nans: a launch whose results hold a new NaN or infinity, and what its replay found."""

    REPLAYING: ClassVar[str] = "replaying"
    MEANT: ClassVar[str] = "meant"  # the program asked for all of them, and goes on
    DONE: ClassVar[str] = "done"

    cell: CellNumber
    time: Time
    function: str
    number: int  # among this function's launches in the cell, from 1; 0 for a function of JAX's that makes several
    kind: str  # NaN or infinity
    frames: tuple[Frame, ...] = ()  # of the launch
    state: str = "done"
    is_here: bool = False  # it arose in this rank's shards; where that is unknown, their results hold it
    # Its source, if the replay found one: an argument, or an operation.
    argument: str = ""
    is_leftover: bool = False  # that argument was computed before this cell
    operation: str = ""
    within: str = ""  # the function of JAX's that the operation is part of
    origin: Frame | None = None
    operands: tuple[str, ...] = ()
    passes: tuple[str, ...] = ()  # of the enclosing loops
    is_in_gradient: bool = False
    obstacle: str = ""  # why the replay could not go on, or not enter the operation


class NanMessage(Entry, tag="nan_message", frozen=True):
    """Under --nans: the first MPI call in a rank's cell whose data holds a NaN."""

    cell: CellNumber
    call: str  # such as Allreduce
    data: str  # such as f64[2]
    frames: tuple[Frame, ...] = ()
    number: int = 0  # among the rank's sending calls of mpi4py in this cell, from 1
    nans: int = 0
    size: int = 0  # how many floats the data holds
    first: int = 0  # the position of the first NaN among those
    is_received: bool = False  # it came out of the call, and did not go in
    sent_infinity: bool = False  # to a reduction, out of which the NaN came


class HostInput(Part, frozen=True):
    """A rank's part of a sharded input, which it has built from its own data."""

    index: int  # among the program's used inputs
    holds: str = ""  # NaN or infinity; empty if all is finite
    held_before: bool = False  # so did that of the launch before, whose result was finite


class NanResult(Entry, tag="nan_result", frozen=True):
    """A small replicated result that was finite, and is no longer. A later entry for its site and path replaces this.

    Launches are numbered among those of their function in the cell.
    """

    cell: CellNumber
    operation: int
    site: int
    path: str  # such as result[1]['loss']
    order: int = 0  # of the first launch, among all of the rank's that are watched
    kind: str = "NaN"  # or infinity, at the first launch
    first: int = 0
    last: int = 0  # the latest launch that was read
    last_finite: int = 0
    finite_value: str = ""
    has_gap: bool = False  # the results between `last_finite` and `first` could not be read
    is_direct: bool = False  # the user's line calls the jitted function itself, and so gets these very results
    inputs: tuple[HostInput, ...] = ()  # of the first launch, as far as they were read
    stays: bool = False  # it has lasted too long for an overflow under loss scaling
    has_recovered: bool = False  # this only withdraws the earlier entries
