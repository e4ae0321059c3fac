"""The notebook's requests to an engine, and their replies. Those about variables are in `variables`.

They are pickled, so they may hold arrays and users' own values.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

import msgspec

from allranks.protocol.checks import Checks
from allranks.protocol.file_uses import FileWatch
from allranks.protocol.message import WireMessage
from allranks.protocol.rank import Address
from allranks.protocol.testing import PytestStep
from allranks.trace.entries.base import Frame
from allranks.trace.entries.cells import Begin

if TYPE_CHECKING:
    import numpy as np  # noqa: F401 (it is named in quotes)

LINK_VARIABLE = "ALLRANKS_LINK"  # where a rank that is no engine gets its requests: the host, the port and the key

Reply = TypeVar("Reply")

Index = tuple[tuple[int, int], ...]  # a shard's start and stop on each axis


class EngineRequest(WireMessage, Generic[Reply], frozen=True):
    """Sent by `Ranks.call`. The engine's method that is marked `@answers(TheRequest)` returns the `Reply`."""


class RequestFailed(WireMessage, frozen=True):
    """In place of any reply. The notebook raises the text as an `AllranksError`."""

    text: str


# Becoming a rank


class Gpus(msgspec.Struct, frozen=True):
    """What a process sees of its host's GPUs."""

    variables: tuple[tuple[str, str], ...]  # such as CUDA_VISIBLE_DEVICES, with their values
    files: tuple[str, ...]  # the device files that it may use


class EngineInfo(WireMessage, frozen=True):
    """What the notebook needs in order to number the ranks and share out the GPUs."""

    host: str
    pid: int
    fixed: tuple[int, int] | None  # the rank and size, if JAX or MPI has set them already
    launcher_rank: int  # from the launcher's environment variables, or 0
    gpus: Gpus
    address: str
    free_port: int  # for JAX's coordinator, in case this engine must run it
    public_key: str  # for `credentials.seal`


class DescribeEngine(EngineRequest[EngineInfo], frozen=True):
    runtime: str
    notebook_host: str


class BecomeRank(EngineRequest[str], frozen=True):
    """Become a rank. The reply describes its devices, such as "1 CPU device"."""

    rank: int
    size: int
    runtime: str
    devices: int | None
    late_start: bool  # JAX starts only when the user's code comes to it
    gpus: tuple[int, ...]  # its share of those that it sees
    owned: bool  # started by allranks, and not attached
    key: str  # the cluster's, which travels sealed for this engine
    notebook: Address
    arbiter: Address
    board: str  # the guard's shared memory, or nothing
    coordinator: str
    has_our_certificate: bool  # the hub's coordinator has, so its clients need one too
    display_marker: str
    folder: str
    remote_profile_to_delete: str  # the name of the folder that ipyparallel makes on an ssh host
    verbose: bool


class CheckAgent(EngineRequest[None], frozen=True):
    """Fails with the agent's last words, if it has ended."""

    rank: int


class Leave(EngineRequest[None], frozen=True):
    """Remove all hooks, and keep running."""


# Cells


class Delay(msgspec.Struct, frozen=True):
    """One time that a rank was made late."""

    seconds: float
    moment: str  # such as "after the call"
    frame: Frame | None


class CellResult(WireMessage, frozen=True):
    locations_matter: bool  # the backend pairs only programs that were compiled from the same source lines
    stopped_at: tuple[Frame, ...] = ()  # the user's frames, outermost first; none if the cell ran to its end
    delays: tuple[Delay, ...] | None = None  # from the rank that a seed made late


class RunCell(EngineRequest[CellResult], frozen=True):
    begin: Begin  # the rank fills in the time and the checks
    checks: Checks
    source: str
    clear_caches: bool
    pytest_step: PytestStep | None = None  # to take in place of any source


class Script(msgspec.Struct, frozen=True):
    """What `allranks run` runs."""

    argv: list[str]  # as they follow `python`, or `python -m`
    file: str  # as the rank's stacks will name it
    is_module: bool = False
    root: str = ""  # of a module: the folder of its outermost package, or else its file
    runtime_was_given: bool = True
    files: FileWatch | None = None  # under `allranks diff`


class RunScript(EngineRequest[CellResult], frozen=True):
    """The reply comes after the script's exit hooks."""

    begin: Begin
    checks: Checks
    script: Script
    seed: int | None  # of its delays


class EndProcess(EngineRequest[None], frozen=True):
    """Go on with Python's exit. There is no reply."""

    together: bool  # all ranks do, so they can meet in JAX's and MPI's last barriers


class GetShard(EngineRequest["np.ndarray | None"], frozen=True):
    """A shard of a replicated array, named as in the trace."""

    path: str
    bounds: str


class GetRefusedInput(EngineRequest["np.ndarray | None"], frozen=True):
    position: int
    index: int
    shard: str


class RunMagics(EngineRequest[None], frozen=True):
    """Line magics that bring the rank in line with the notebook."""

    lines: tuple[str, ...]


class SetSurroundings(EngineRequest[None], frozen=True):
    """What `%env` and `%cd` have changed in the notebook's kernel."""

    variables: dict[str, str]
    folder: str | None


class HasFailed(EngineRequest[bool], frozen=True):
    """Whether the rank holds the frames in which this cell failed or was refused."""

    cell: int


class PostMortem(EngineRequest[None], frozen=True):
    """Run the debugger in those frames. The reply comes when it is left."""


# Recovery


class ForgetRendezvous(EngineRequest[None], frozen=True):
    """Delete the addresses that gloo left with JAX's coordinator."""


class Moved(WireMessage, frozen=True):
    kept: int  # arrays
    lost: dict[str, str]  # the reason, by path


class RebuildBackend(EngineRequest[Moved], frozen=True):
    """Start a new CPU backend, and move the variables to it."""

    salt: str


class ListCommunicators(EngineRequest[list[int]], frozen=True):
    pass


class RenewCommunicators(EngineRequest[None], frozen=True):
    groups: list[int]  # whose traffic moves to fresh ones
    voting: list[int]  # on which only votes of the guard are unanswered


class ReplayCollective(EngineRequest[None], frozen=True):
    """Make, on zeros, the MPI collective in which other ranks hang."""

    group: int
    name: str
    count: int
    root: int
    dtype: str
    reduction: str
