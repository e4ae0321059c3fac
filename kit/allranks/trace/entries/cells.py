"""The course of one cell or script on a rank."""

from __future__ import annotations

from allranks import ranges
from allranks.trace.entries.base import CellNumber, Entry, Frame, Part, Time


class Error(Part, frozen=True):
    type: str
    message: str = ""
    frames: tuple[Frame, ...] = ()
    traceback: str = ""
    remark: str = ""  # a sentence on what the rank has found out, and the message leaves open


class Begin(Entry, tag="begin", frozen=True):
    cell: CellNumber
    time: Time
    name: str = ""
    ranks: str = ""  # those that run the cell; empty for all
    guard: bool = False
    timeout: float | None = None
    recorded: bool = False  # by `allranks record`
    is_script: bool = False  # under `allranks run`
    no_values: bool = False
    nans: bool = False
    numbers: bool = False

    def __post_init__(self) -> None:
        if self.ranks:
            ranges.parse(self.ranks)


class Return(Entry, tag="return", frozen=True):
    """The cell's code is over, though its asynchronous work may not be."""

    cell: CellNumber
    time: Time
    error: Error | None = None
    stopped: bool = False  # by a refusal; `error` is then an exception that was being handled
    exit_at: Frame | None = None  # the call of sys.exit or os._exit by which it ended, with status 0


class End(Entry, tag="end", frozen=True):
    cell: CellNumber
    time: Time


class Cut(Entry, tag="cut", frozen=True):
    """The moment of the verdict. What the rank did afterwards is our doing, and no evidence."""

    cell: CellNumber
    time: Time
    reason: str  # finding, timeout or interrupt


class Problem(Entry, tag="problem", frozen=True):
    """Something that the trace lacks, to be told with the verdict."""

    text: str
    cell: CellNumber | None = None  # by default it holds for all later cells too
    gap: bool = False  # a divergence may have gone unseen


class Aftermath(Entry, tag="aftermath", frozen=True):
    """The state in which a stopped cell left the ranks, as the last sentence of its verdict."""

    cell: CellNumber
    text: str
