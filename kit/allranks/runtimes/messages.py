"""What runtimes print or raise when something is wrong, and what that says about whose fault it is.

Agents, the diagnosis of traces and the log reader all ask `classify`, so that a message means the same to each.
To teach them a new one, add a row to `_TABLE`. What an error means for the user, and its remedy, is in `known_errors`.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allranks.runtimes.known_errors import recognise


class Role(enum.IntEnum):
    """The part that a failure plays in the end of a job. Causes come before their effects."""

    ORIGIN = enum.auto()  # nothing on another rank leads to it: an exception, lack of memory
    LOSS = enum.auto()  # a rank fails, has gone or is missing, for a reason that other evidence may give
    ECHO = enum.auto()  # the writer waited for a peer, or lost it
    ENDING = enum.auto()  # the job was ended from outside
    WARNING = enum.auto()  # the process may go on, and healthy jobs may write it too


class _Seen(enum.Flag):
    """Where a pattern counts."""

    PRINTED = enum.auto()
    RAISED_BY_JAX = enum.auto()
    RAISED_BY_OTHERS = enum.auto()
    RAISED = RAISED_BY_JAX | RAISED_BY_OTHERS


class _Words(NamedTuple):
    """A row of the table."""

    role: Role
    seen: _Seen
    pattern: str


_TABLE = (
    # A peer has gone, or did not come.
    _Words(Role.ECHO, _Seen.PRINTED | _Seen.RAISED, r"Barrier timed out|heartbeat timeout|stopped sending heartbeats"),
    _Words(Role.ECHO, _Seen.PRINTED, r"Terminating process because|Termination timeout"),
    _Words(Role.ECHO, _Seen.PRINTED, r"Connection (?:closed|reset) by (?:remote )?peer"),
    # Libraries wrap these in exceptions of their own, so they count under any type.
    _Words(Role.ECHO, _Seen.RAISED, r"Gloo .*failed|gloo/\S*\.(?:cc|h)\b"),
    _Words(Role.ECHO, _Seen.RAISED, r"[NR]CCL (?:operation|communicator|[Ee]rror|fail)|\bnccl\w+ failed"),
    _Words(Role.ECHO, _Seen.RAISED, r"Barrier failed|sending heartbeats|GetKeyValue\(\) timed out"),
    _Words(Role.ECHO, _Seen.RAISED, r"(?:different|newer) incarnation|halted unexpectedly|SLICE_FAILURE_"),
    # A download may fail in these words too, so they count only under the types that JAX raises.
    _Words(Role.ECHO, _Seen.RAISED_BY_JAX, r"Gloo|gloo/|DEADLINE_EXCEEDED|[Cc]oordination ?[Ss]ervice"),
    _Words(Role.ECHO, _Seen.RAISED_BY_JAX, r"^[A-Z_]+: .*Connection (?:closed|reset|refused|timed out)"),
    _Words(Role.ECHO, _Seen.RAISED_BY_JAX, r"^[A-Z_]+: .*(?:Socket closed|failed to connect)"),
    # MPI fails in these words whether the caller or a peer is at fault.
    _Words(Role.LOSS, _Seen.RAISED, r"Other MPI error|MPI_ERR_(?:OTHER|INTERN|PROC_|TRUNCATE)|Message truncated"),
    # The last words of a process that a runtime ends.
    _Words(Role.LOSS, _Seen.PRINTED, r"^F[0-9]{4} |: F \S+:[0-9]+\]|Check failed|Assertion .{0,300}failed"),
    _Words(Role.LOSS, _Seen.PRINTED, r"terminate called| what\(\):|Fatal Python error|Caught signal"),
    _Words(Role.LOSS, _Seen.PRINTED, r"double free|\(\): invalid pointer"),
    _Words(Role.LOSS, _Seen.PRINTED, r"Abort\([0-9]+\)|MPI_ABORT|Fatal error in|MPI_ERR_[A-Z]"),
    _Words(Role.LOSS, _Seen.PRINTED, r"Attempting to use an MPI routine|function was called \w+ MPI_\w+ was invoked"),
    _Words(Role.LOSS, _Seen.PRINTED, r"Failed to add port|Address already in use"),
    _Words(Role.LOSS, _Seen.PRINTED, r"different incarnation|Unexpected task registered"),
    # Trouble below JAX: in XLA, a GPU library or the TPU runtime. Each of these holds one of `_KEYWORDS`.
    _Words(Role.WARNING, _Seen.PRINTED, r"has been waiting for .{0,4000}may be stuck|[Tt]hread is unstuck"),
    _Words(Role.WARNING, _Seen.PRINTED, r"Termination timeout (?:for|of)\b|\.cc:.*failed to finish in [0-9]"),
    _Words(Role.WARNING, _Seen.PRINTED, r"\b[NR]CCL (?:WARN|[Ee]rror|failure|operation .{0,400}failed)"),
    _Words(Role.WARNING, _Seen.PRINTED, r"\bnccl(?:UnhandledCuda|System|Internal|Remote)Error"),
    _Words(Role.WARNING, _Seen.PRINTED, r"\bncclInvalid(?:Usage|Argument)"),
    _Words(Role.WARNING, _Seen.PRINTED, r"\b(?:CUDA|ROCM|HIP|HSA_STATUS)_ERROR|\bhipError[A-Z]"),
    _Words(Role.WARNING, _Seen.PRINTED, r"\b(?:CUDA|ROC[Mm]|HIP) (?:runtime )?(?:error|failure)\b"),
    _Words(Role.WARNING, _Seen.PRINTED, r"(?:Memory access fault|HW Exception) by GPU node"),
    _Words(Role.WARNING, _Seen.PRINTED, r"Halt is unexpected|halted unexpectedly|Megascale detects a hang"),
    _Words(Role.WARNING, _Seen.PRINTED, r"Megascale hang detected|workers have halted with an unrecoverable error"),
    _Words(Role.WARNING, _Seen.PRINTED, r"tasks are unhealthy"),
)

# Healthy jobs print these: on a host without a GPU, where the allocator retries with less, and where NCCL falls back
# to another network.
_HARMLESS = re.compile(
    r"cuInit|hipInit|NO_DEVICE|NoDevice|failed to allocate .{0,80} from device|[NR]CCL INFO"
    r"|CCL WARN (?:NET/Plugin|Failed to open libibverbs|NET/IB : (?:No device|Unable to open)|NET/OFI .*initializ)"
)

STUCK = "may be stuck"
_WITHDRAWAL = "hread is unstuck"  # "Thread is" or "This thread is"

# By these, a long log can be searched quickly for trouble below JAX.
WAIT_KEYWORDS = (STUCK, _WITHDRAWAL, "Termination timeout", "failed to finish in")
GPU_KEYWORDS = ("CUDA", "ROC", "HIP", "hipError", "HSA_", "GPU node")
_KEYWORDS = (*WAIT_KEYWORDS, *GPU_KEYWORDS, "CCL", "nccl", "unexpected", "Megascale", "halted", "are unhealthy")

# An exception that is no origin holds one of these. The second kind counts only after XLA's status.
PEER_KEYWORDS = (
    "Gloo", "gloo/", "CCL ", "nccl", "Duplicate GPU", "interface found", "Call to ibv_",
    "Barrier ", "_complete barrier", "heartbeat timeout", "sending heartbeats", "oordination", "GetKeyValue",
    "Connect() ", "to all addresses", "DEADLINE_EXCEEDED", "incarnation", "local topologies", "_topology",
    "halted unexpectedly", "SLICE_FAILURE_", "SliceBuilder", "TPU initialization", "address: grpc:",
    "MPI error", "MPI_ERR_", "Message truncated", "many communicators",
)  # fmt: skip
CONNECTION_KEYWORDS = ("Connection ", "Socket closed", "failed to connect")

# A task of JAX's coordination service is a `process_id`. Today it is a bare number, and earlier it had a path.
TASK = r"(?:/job:\w+/replica:[0-9]+/task:)?([0-9]{1,9})\b"
_ACCUSATIONS = (
    re.compile(rf"Task {TASK} heartbeat timeout"),
    re.compile(rf"(?<![0-9]){TASK} unexpectedly tried to connect with a different incarnation"),
    re.compile(r"timed out with key: \S*local_topology[:/](?:\w+[:/])?([0-9]{1,9})\b"),
)

_NO_MEMORY = re.compile(r"bad_alloc|[Oo]ut of memory|OUT_OF_MEMORY|Cannot allocate memory")
_XLA_STATUS = re.compile(r"[A-Z_]{4,}: ")
_BOILERPLATE = re.compile(r"^F[0-9]{4} .*?\] |(?<=detected fatal errors\.) This most likely .* absl::Status:")

# What tells one of XLA's warnings from another.
_ID = re.compile(r"\[id=(-?[0-9]+)\]")
_SUBJECT = re.compile(r"waiting for `([^`]*)`|(RendezvousKey\{[^{}]*\})")
_THREAD = re.compile(r"\b[IWEF][0-9]{4} [0-9:.]+ +([0-9]+) ")


def _any_row(role: Role, seen: _Seen) -> re.Pattern[str]:
    patterns = [row.pattern for row in _TABLE if row.role is role and seen in row.seen]
    return re.compile("|".join(patterns), re.DOTALL)


_ECHOES = {seen: _any_row(Role.ECHO, seen) for seen in _Seen}
_LOSSES = {seen: _any_row(Role.LOSS, seen) for seen in _Seen}
_TROUBLE = _any_row(Role.WARNING, _Seen.PRINTED)


@dataclass(frozen=True, slots=True)
class Meaning:
    """What a line or an exception says."""

    text: str
    role: Role | None  # None for a line that is no message of a runtime
    is_below_jax: bool = False  # XLA, a GPU library or the TPU runtime tells of trouble, in whichever role

    @property
    def ranks(self) -> frozenset[int]:
        """The ranks that it names as silent, late or started twice. Its writer is mostly another."""
        for accusation in _ACCUSATIONS:
            if numbers := accusation.findall(self.text):
                return frozenset(map(int, numbers))
        return frozenset()

    @property
    def is_fatal(self) -> bool:
        """Whether a process ends with these words."""
        return self.role in (Role.ORIGIN, Role.LOSS, Role.ECHO)

    @property
    def is_echo(self) -> bool:
        """Whether its writer only lost a peer, or waited for one in vain."""
        return self.role is Role.ECHO

    @property
    def lacks_memory(self) -> bool:
        return bool(_NO_MEMORY.search(self.text))


def classify(text: str, *, raised_as: str = "") -> Meaning:
    """Say what a printed line means or, given the name of its type in `raised_as`, the message of an exception."""
    if raised_as:
        seen = _Seen.RAISED_BY_OTHERS
        if _is_from_jax(raised_as, text):
            seen = _Seen.RAISED_BY_JAX
        return Meaning(text, _role_of_exception(raised_as, text, seen))

    role = _fatal_role(text, _Seen.PRINTED)
    if tells_of_trouble(text):
        return Meaning(text, role or Role.WARNING, is_below_jax=True)
    return Meaning(text, role)


def _role_of_exception(exception_type: str, message: str, seen: _Seen) -> Role:
    known = recognise(message, raised_as=exception_type)
    if known and known.is_echo:
        return Role.ECHO
    if known and known.sounds_like_echo:
        return Role.LOSS if tells_of_trouble(message) else Role.ORIGIN
    return _fatal_role(message, seen) or Role.ORIGIN


def _is_from_jax(exception_type: str, message: str) -> bool:
    if exception_type.endswith("ValueError"):  # JAX's C++ dispatch raises XLA's errors as this
        return bool(_XLA_STATUS.match(message))
    return exception_type.endswith("RuntimeError") or "StackTrace" in exception_type


def _fatal_role(text: str, seen: _Seen) -> Role | None:
    if _ECHOES[seen].search(text):
        return Role.ECHO
    if _LOSSES[seen].search(text):
        return Role.LOSS
    return None


def tells_of_trouble(line: str) -> bool:
    """Whether a printed line `is_below_jax`, which is quicker to tell than its role."""
    if not any(word in line for word in _KEYWORDS):
        return False
    return bool(_TROUBLE.search(line)) and not _HARMLESS.search(line)


def shorten(line: str) -> str:
    """Drop the time, the process id and JAX's general advice, so that the lines of several ranks fold."""
    return _BOILERPLATE.sub("", line)


def is_withdrawal(line: str) -> bool:
    """Whether XLA takes back a warning that a thread may be stuck, as it does once the wait ends."""
    return _WITHDRAWAL in line


def standing(lines: Sequence[str]) -> list[str]:
    """Return the lines that tell of trouble below JAX and that no later line withdraws, in order."""
    messages = StandingMessages()
    for line in lines:
        if classify(line).is_below_jax:
            messages.add(line)
    return messages.standing


class StandingMessages:
    """The messages of one process that XLA has not withdrawn. Each thread warns and withdraws on its own."""

    def __init__(self) -> None:
        self.standing: list[str] = []
        self.withdrawn = 0

    def add(self, line: str) -> None:
        if not is_withdrawal(line):
            self.standing.append(line)
            return
        self.withdrawn += 1
        self.withdraw(line)

    def withdraw(self, withdrawal: str) -> bool:
        """Remove the warning that the line withdraws, and return whether there was one."""
        if self._remove_warning(withdrawal, (_THREAD, _ID, _SUBJECT)):
            return True
        if not _SUBJECT.search(withdrawal):
            return False
        # A rendezvous ends for all of its threads, so its name is enough if the thread's own warning is lost.
        return self._remove_warning(withdrawal, (_SUBJECT,))

    def _remove_warning(self, withdrawal: str, fields: Sequence[re.Pattern[str]]) -> bool:
        """Remove the latest warning that agrees with the withdrawal on these fields. Return whether there was one."""
        for index in reversed(range(len(self.standing))):
            message = self.standing[index]
            if STUCK in message and _agree(withdrawal, message, fields):
                del self.standing[index]
                return True
        return False


def _agree(withdrawal: str, warning: str, fields: Sequence[re.Pattern[str]]) -> bool:
    """Compare only the fields that both lines state, since versions of XLA differ in what a withdrawal repeats."""
    for field in fields:
        in_withdrawal, in_warning = field.search(withdrawal), field.search(warning)
        if in_withdrawal is None or in_warning is None:
            continue
        if in_withdrawal.groups() != in_warning.groups():
            return False
    return True
