"""How a process joins its job, and starts its backends and children."""

from __future__ import annotations

import re

import msgspec

from allranks.trace.entries.base import Entry, Frame, Part, Time


class Launcher(Part, frozen=True):
    """What the variables of mpiexec, srun or a platform say about a process."""

    name: str
    rank: int
    size: int  # 0 if it is not told, which is only so if it is not exact
    is_mpi: bool = False  # it offers its processes a way to form one MPI world
    is_exact: bool = True  # it numbers each process; else it may number pods, each of which can hold several


JAX_INIT, MPI_INIT = "jax.distributed.initialize", "MPI_Init"
UNKNOWN_POINT = -1  # as `Join.start_point`
_LOOPBACK = re.compile(r"(localhost|127\.[0-9.]+|\[::1\]):")


class Join(Entry, tag="join", frozen=True):
    """A recorded process's call that connects it to the others. It is written again whenever more is known."""

    time: Time  # when the call began
    call: str  # JAX_INIT or MPI_INIT
    frames: tuple[Frame, ...] = ()
    host: str = ""
    launcher: Launcher | None = None
    rank: int | None = None  # as passed to JAX, or as MPI answered
    size: int | None = None
    coordinator: str = ""
    limit: float | None = None  # the seconds after which the call gives up
    state: str = "entered"  # or done, or failed
    formed_size: int | None = None  # of a job that has formed at the same coordinator, without this process
    untraced: bool = False  # the process has joined, but its calls of this runtime are not recorded
    # Set if the process had joined before `allranks.record()` was called, at `frames`. Ranks share this number if
    # they had come equally far in their program by then.
    start_point: int | None = None
    may_lack_calls: bool = False  # it may have communicated by then

    @property
    def is_on_loopback(self) -> bool:
        """Whether the coordinator's address leads each host to itself."""
        return _LOOPBACK.match(self.coordinator) is not None

    def after(self, earlier: Join | None) -> Join:
        """What holds once this entry follows another. The agent adds `formed_size` to a copy, which may be stale."""
        if earlier is None or not self.formed_size:
            return self
        if earlier.state == "done":
            return earlier
        return msgspec.structs.replace(earlier, formed_size=self.formed_size)


class Alone(Part, frozen=True):
    """What shows whether a process that runs JAX by itself was meant to join the others of its launch."""

    launcher: Launcher
    arguments: str = ""  # concealed
    environment: str = ""  # concealed: the arguments, the working directory, and the variables that no launcher sets
    looks_for_cluster: bool = False  # the program, and no option, decides whether `initialize` is called
    # The first line of each kind in the user's modules, whether or not it has run:
    initialize: Frame | None = None
    condition: Frame | None = None  # on which that call depends
    about_processes: Frame | None = None  # such as process_count
    about_all_devices: Frame | None = None  # such as a mesh
    own_task: Frame | None = None  # it may get work of its own: by its number, from a queue or by chance


class Backend(Entry, tag="backend", frozen=True):
    """A script's start of JAX's backends. It is written again for each platform that JAX tries, and at the end."""

    time: Time  # when it began
    frames: tuple[Frame, ...] = ()
    platform: str = ""  # the one being tried, or in the end the default
    state: str = "entered"  # or done, or failed
    has_peers: bool = False  # it has devices of other processes
    is_cpu_wanted: bool = False
    unused: str = ""  # GPU or TPU, if the host has one and JAX has fallen back to CPUs
    reason: str = ""  # JAX's, for that
    alone: Alone | None = None


class Child(Entry, tag="child", frozen=True):
    """A process that a member of a JAX job has spawned, or a forked one that joins a job."""

    time: Time
    started_at: Frame | None = None
    initialize: Frame | None = None  # its call, if it is known to make one
    process_id: int | None = None  # known only of a forked one, as is the coordinator
    coordinator: str = ""

    @property
    def is_forked(self) -> bool:
        return self.process_id is not None
