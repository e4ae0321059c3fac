"""Between a rank and its agent, over the agent's stdin.

The rank sends `WatchMe`, then `StartRelay` or `StartRecording`. After that it receives `agent.RankOrder`s, and answers
each with `OrderDone`. A supervised rank also sends `prompt.DebuggerEvent`s, and a recorded one a `Flush`.
"""

from __future__ import annotations

import signal

from allranks.protocol.message import WireMessage
from allranks.trace.entries.startup import Launcher

Address = tuple[str, int]

STACK_SIGNAL = signal.SIGURG  # asks a rank for its stacks; harmless by default, and used by neither MPI nor Slurm
RECORDED_CELL = 1  # a recorded job is one cell


class WatchMe(WireMessage, frozen=True):
    """The rank's process, and the descriptors that its agent has inherited."""

    pid: int
    trace: dict[str, int]  # by file name
    faults: int  # where faulthandler writes at a fatal signal
    dumps: int  # where it writes when the agent asks for stacks
    keeper: int | None  # a socket, on which `GotSigterm` and `RankExited` arrive


class StartRelay(WireMessage, frozen=True):
    """Tells the agent of a supervised rank where to send what it sees."""

    rank: int
    notebook: Address
    key: str
    owned: bool  # allranks started this rank, so the rank ends with the notebook
    remote_profile_to_delete: str
    stdout: int  # the reading end of a pipe
    stderr: int
    launchers_stderr: int  # the agent's own, once it has connected


class OrderDone(WireMessage, frozen=True):
    id: int


class GotSigterm(WireMessage, frozen=True):
    """From the keeper of a container, whose SIGTERM is for process 1 alone."""


class RankExited(WireMessage, frozen=True):
    """From the keeper, the rank's parent, which alone learns how the rank ended."""

    code: int  # the exit status, or minus the number of a signal


class StartRecording(WireMessage, frozen=True):
    """Tells the agent of a recorded rank where to write, and when to judge."""

    out: str  # an absolute path, or a URL
    timeout: float
    abort: bool
    fallback_run: str  # the run's name, if the process never joins a job
    launch: str  # the same for all processes that were started together
    launcher: Launcher | None
    stderr: int | None  # the reading end of a pipe, whose contents the agent passes on to its own stderr
    history: int  # the file in which the rank keeps its numbers at each call
    key_values: int | None = None  # a socket, on which the rank serves JAX's key-value store
    abort_on: tuple[str, ...] = ()  # the causes of findings that end the job, besides the hang that `abort` ends
    is_pool_worker: bool = False  # such as Ray's, which leaves no trace unless it joins a job


class Flush(WireMessage, frozen=True):
    """The process is about to end. Write the trace now, and answer with `agent.Flushed`."""

    is_last: bool = True  # or else it is only about to leave its job of JAX, and so the key-value store
