"""Between a rank and its agent, over the agent's stdin.

The rank sends `WatchMe`, then `StartRelay` or `StartRecording`. After that a notebook's rank receives
`agent.RankOrder`s and sends `prompt.DebuggerEvent`s, and a recorded rank sends a `Flush` before it exits.
"""

from __future__ import annotations

from allranks.protocol.message import Message
from allranks.trace.entries import Launcher

Address = tuple[str, int]


class WatchMe(Message, frozen=True):
    """The rank's process, and the descriptors that its agent has inherited."""

    pid: int
    trace: dict[str, int]  # by file name
    faults: int  # where faulthandler writes at a fatal signal
    dumps: int  # where it writes when the agent asks for stacks


class StartRelay(Message, frozen=True):
    rank: int
    notebook: Address
    key: str
    owned: bool  # allranks started this rank, so the rank ends with the notebook
    remote_profile_to_delete: str
    stdout: int  # the reading end of a pipe
    stderr: int
    keeper: int | None  # a socket, on which `RankExited` arrives


class OrderDone(Message, frozen=True):
    id: int


class RankExited(Message, frozen=True):
    """From the keeper, the rank's parent, which alone learns how the rank ended."""

    code: int  # the exit status, or minus the number of a signal


class StartRecording(Message, frozen=True):
    out: str
    timeout: float
    abort: bool
    fallback_run: str  # the run's name, if the process never joins a job
    launch: str  # the same for all processes that were started together
    launcher: Launcher | None
    stderr: int | None  # the reading end of a pipe, whose contents the agent passes on to its own stderr
    keeper: int | None


class Flush(Message, frozen=True):
    """The process is about to end. Write the trace now, and answer with `Flushed`."""


class Flushed(Message, frozen=True):
    pass
