"""A process: who it is, how it is set up, where it stands, and how it ends."""

from __future__ import annotations

from allranks.trace.entries.base import Entry, Frame, Part, Time


class Identity(Entry, tag="identity", frozen=True):
    rank: int
    size: int
    time: Time
    host: str = ""
    pid: int = 0
    run: str = ""


THREADS, HOOKS, JAX_SHUTDOWN, MPI_FINALIZE = "threads", "hooks", "jax.distributed.shutdown", "MPI_Finalize"
TEARDOWN = "teardown"  # after the exit hooks; noted only under `run`, for a rank that died there or did not end


class Exit(Entry, tag="exit", frozen=True):
    """The step that a process has reached on its way out."""

    time: Time
    step: str = ""  # one of the above; empty once it is back in the script
    frames: tuple[Frame, ...] = ()
    limit: float | None = None  # the seconds after which the step gives up

    @property
    def is_last_barrier(self) -> bool:
        """Whether the step waits for all other ranks."""
        return self.step in (JAX_SHUTDOWN, MPI_FINALIZE)


class MainThread(Entry, tag="main_thread", frozen=True):
    """The thread that runs a recorded process's code from now on. An earlier `Return` and `End` no longer hold."""

    time: Time
    thread: int


class Stop(Entry, tag="stop", frozen=True):
    """The trace ends here, though the process goes on."""

    time: Time
    reason: str


PAIRING = "pairing"  # the setting that says whether launches meet by their "order" or by their "program"
RAS_PORT = "nccl_ras_port"  # the setting from which an agent learns where to ask NCCL; it may differ between ranks


class Settings(Entry, tag="settings", frozen=True):
    """Versions, flags and allow-listed environment variables. Later entries update earlier ones."""

    values: dict[str, str]


class Plan(Entry, tag="plan", frozen=True):
    """The sites of the mpi4jax calls in one program, in order."""

    sites: tuple[int, ...]


class Thread(Part, frozen=True):
    name: str
    main: bool
    frames: tuple[Frame, ...]  # innermost first


class Stack(Entry, tag="stack", frozen=True):
    time: Time
    threads: tuple[Thread, ...] = ()
    native: tuple[str, ...] = ()  # functions of the communication layer that some thread is in
    cores: float | None = None  # the CPU time that the process was using, per second


class ProcessState(Entry, tag="condition", frozen=True):
    """The process was stopped, could not be reached, or runs again."""

    time: Time
    state: str  # running, stopped or unreachable


class Death(Entry, tag="death", frozen=True):
    time: Time
    how: str = ""
    frames: tuple[Frame, ...] = ()
    by_call: bool = False  # the program ended itself, in the call at `frames`
    out_of_memory: bool = False  # just then, the kernel killed a process of its control group for lack of memory
    was_heard: bool = False  # its agent could read its error output, so that last words would be a `Message`

    @property
    def is_abort(self) -> bool:
        return self.how in ("aborted", "killed by SIGABRT")

    @property
    def is_fault(self) -> bool:
        """Whether the process is known to have ended badly."""
        return self.how not in ("", "exited with status 0")


class Message(Entry, tag="message", frozen=True):
    """A warning or error that XLA, MPI or a GPU library wrote to stderr."""

    time: Time
    text: str
    shared: bool = False  # read from a file to which other ranks may write too
