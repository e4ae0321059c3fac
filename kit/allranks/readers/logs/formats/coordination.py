"""JAX's coordination service: its barriers, heartbeats and registration.

The writer of these lines is mostly innocent: process 0 hosts the service, and every process repeats its errors.
"""

from __future__ import annotations

import re

from allranks.english import label
from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.lines import Piece, first_match, ranks_of
from allranks.runtimes.known_errors import recognise
from allranks.runtimes.known_errors.starting import COORDINATOR_UNREACHED, JOB_INCOMPLETE, SLICE_INCOMPLETE
from allranks.runtimes.messages import TASK, Role, classify
from allranks.trace.cause import Cause
from allranks.trace.entries.cells import Error
from allranks.trace.logged import LoggedFailure, LoggedLine

SOURCE = "JAX"

_KEYWORDS = (
    "Barrier timed out",
    "heartbeat",
    " incarnation",
    "Unexpected task registered",
    "Terminating process because",
    "Failed to disconnect from coordination",
    "distributed JAX controller",
    "GetKeyValue() timed out",
    "CoordinationService/",
    "agent is set to ERROR",
    "Failed to add port to server",
    "SIGTERM caught at",
)
# By these, a log without any failure is still known as that of a JAX job.
_SIGNS_OF_JAX = (
    "coordination_service",
    "/tensorflow.CoordinationService/",
    "[Gloo] Rank",
    "JAX distributed",
    ":jax._src.",
    "external/xla",
    "external/tsl",
)
_MAX_LISTED = 1024

_LISTED_TASK = re.compile(rf"{TASK}[,.']?(?: \[type\.googleapis.*)?")
_INLINE_TASK = re.compile(rf"(?:\\+n|[ ,])*{TASK}(?=\\|[,'\"]|$| [/\[0-9])")
_ABSENT = re.compile(r"[Tt]imed out task names:")
_UNHEALTHY = re.compile(r"tasks are unhealthy \(stopped sending heartbeats\):")
_BARRIER = re.compile(r"Barrier timed out\.(?: (?:Id|Barrier_id): (.+?)(?:::[0-9]+)?(?:\. |\.?$))?")
_ARRIVED = re.compile(r"reached the barrier: ([0-9]{1,9})/([0-9]{1,9})")
_FIRST = re.compile(rf"first task at the barrier: {TASK}")
_UNEXPECTED = re.compile(rf"Unexpected task registered with task(?:_name)?={TASK}")
_FAILED_REGISTRATION = re.compile(r"(?:RPC: |while calling )/\S*CoordinationService/RegisterTask")
_WAITED_AT_EXIT = re.compile(r"DEADLINE_EXCEEDED|Shutdown barrier")
_NO_COORDINATOR = re.compile(r"Failed to send RPC to coordination service|failed to connect to all addresses")
_GIVES_UP = re.compile(
    r"Terminating process because|agent is set to ERROR"
    r"|^RPC: /\S*CoordinationService/(?:PollForError|Heartbeat|ShutdownTask)"
)

_LOOK_AT_THEM = "The reason is not in these lines. Look at the last output of the missing ranks."
_DEAD = "It was killed, crashed or froze, or its host left the network. Look at its last output, and at sacct or dmesg."
_AT_START = JOB_INCOMPLETE.remedy
_NOT_ALL_JOINED = "jax.distributed.initialize failed, since not all processes joined"
_AT_EXIT = (
    "All processes must exit within the shutdown timeout of each other. Look for work that only some do at the end, "
    "such as saving, and for ranks that leave a loop early."
)
_PEER = (
    "This only follows from a failure elsewhere. Pass the logs of the other processes too, above all that of rank 0."
)


def read(piece: Piece, contents: LogContents) -> None:
    if piece.file not in contents.useful_files and piece.lines_with(_SIGNS_OF_JAX):
        contents.useful_files.add(piece.file)
    for line in piece.lines_with(_KEYWORDS):
        failure = _named_tasks(piece, line) or _own_trouble(piece, line)
        if failure:
            contents.add(failure)
        if echo := _echo(piece, line):
            contents.add(echo)


def failed_start(line: LoggedLine, error: Error) -> LoggedFailure | None:
    """Read an exception by which a process gave up on forming its job."""
    known = recognise(error.message, raised_as=error.type, frames=error.frames)
    if known is COORDINATOR_UNREACHED:
        summary = "{ranks} could not reach the coordinator in jax.distributed.initialize"
        return LoggedFailure(Role.ECHO, Cause.ABSENT, summary, [line], ranks_of(line.rank))
    if known is JOB_INCOMPLETE:
        return LoggedFailure(Role.ECHO, Cause.ABSENT, _NOT_ALL_JOINED, [line], vague=True)
    if known is SLICE_INCOMPLETE:
        return LoggedFailure(Role.ECHO, Cause.ABSENT, "not all hosts of the TPU slice connected", [line])
    return None


def _named_tasks(piece: Piece, line: LoggedLine) -> LoggedFailure | None:
    if barrier := _BARRIER.search(line.text):
        return _barrier(piece, line, barrier[1] or "")
    silent = "{ranks} stopped sending heartbeats"
    named = ranks_of(*classify(line.text).ranks)
    if named and "heartbeat timeout" in line.text:
        return LoggedFailure(Role.LOSS, Cause.CRASH, silent, [line], named, _DEAD)
    if unhealthy := _UNHEALTHY.search(line.text):
        ranks, lines = _task_list(piece, line, unhealthy.end())
        return LoggedFailure(Role.LOSS, Cause.CRASH, silent, lines, ranks, _DEAD)
    # This is no origin: the first process with that id may have died, which is why it was restarted.
    if named and "different incarnation" in line.text:
        summary = "a second process joined as {ranks}"
        return LoggedFailure(Role.LOSS, Cause.MISMATCH, summary, [line], named)
    if named and "local_topology" in line.text:
        summary = "{ranks} did not start JAX's backend in time"
        return LoggedFailure(Role.LOSS, Cause.BLOCKED, summary, [line], named, _LOOK_AT_THEM)
    if "request from a newer incarnation" in line.text:
        return LoggedFailure(Role.LOSS, Cause.MISMATCH, "two processes joined with the same id", [line])
    if unexpected := _UNEXPECTED.search(line.text):
        summary = f"a process joined with id {unexpected[1]}, which is beyond the coordinator's num_processes"
        ranks = ranks_of(unexpected[1] if line.rank is None else line.rank)
        return LoggedFailure(Role.ORIGIN, Cause.MISMATCH, summary, [line], ranks, _AT_START)
    return None


def _own_trouble(piece: Piece, line: LoggedLine) -> LoggedFailure | None:
    if "SIGTERM caught at" in line.text:  # JAX takes it for a notice of preemption, and goes on
        return LoggedFailure(Role.ENDING, Cause.NONE, "the job got SIGTERM, as it does when it is preempted", [line])
    if "Failed to add port to server" not in line.text:
        return None
    if any("profiler" in later.text for later in piece.following(line, 2)):  # a job runs well without that server
        return None
    summary = "{ranks} could not open the coordinator's port"
    return LoggedFailure(Role.ORIGIN, Cause.ERROR, summary, [line], ranks_of(line.rank))


def _barrier(piece: Piece, line: LoggedLine, name: str) -> LoggedFailure:
    message = [line, *piece.following(line, 4)]
    ranks: frozenset[int] = frozenset()
    lines = [line]
    if absent := first_match(_ABSENT, message):
        message = message[: message.index(absent.line) + 1]
        ranks, listed = _task_list(piece, absent.line, absent.match.end())
        lines = sorted({line, *listed})

    place, cause, advice = "a barrier", Cause.BLOCKED, _LOOK_AT_THEM
    is_shutdown = name.startswith(("Shutdown", "PjRT_Client_Shutdown"))
    if "Wait_for_all_tasks_to_register" in name or name == "PjRT_Client_Connect":
        place, cause, advice = "jax.distributed.initialize", Cause.ABSENT, _AT_START
    elif is_shutdown:
        place, advice = "the shutdown barrier", _AT_EXIT
    elif name:
        place = f"the barrier {name!r}"
    role = Role.LOSS if ranks else Role.ECHO
    failure = LoggedFailure(role, cause, f"{{ranks}} did not reach {place} in time", lines, ranks, advice)
    failure.at_exit = is_shutdown

    counted = first_match(_ARRIVED, message)
    if not counted:
        return failure
    arrived, size = map(int, counted.match.groups())
    failure.lines = sorted({*lines, counted.line})
    failure.culprits = frozenset(rank for rank in ranks if rank < size)
    if len(ranks) < size - arrived:
        failure.advice += f" The log lists only {len(ranks)} of the {size - arrived} that were missing."
    if not is_shutdown:
        return failure

    early = f"{arrived} of {size} ranks"
    first = first_match(_FIRST, message)
    if first and arrived == 1:
        failure.leaver = int(first.match[1])
        early = f"rank {failure.leaver}"
    if 2 * arrived < size:
        # These few may have left too early, with the others still in a collective.
        late = label(ranks) if ranks else "the others"
        failure.summary = f"{early} exited, and {late} did not follow in time"
        failure.advice = f"The log does not say whether the one side was early or the other late. {_AT_EXIT}"
        failure.culprits = frozenset()
    return failure


def _task_list(piece: Piece, heading: LoggedLine, end: int) -> tuple[frozenset[int], list[LoggedLine]]:
    """Return the tasks that are listed after a heading, on its own line or one per line, and the lines to quote."""
    tasks = []
    while task := _INLINE_TASK.match(heading.text, end):
        tasks.append(task[1])
        end = task.end()
    lines = [heading]
    if tasks:
        return ranks_of(*tasks), lines

    strays = 0
    for line in piece.following(heading, _MAX_LISTED):
        if task := _LISTED_TASK.fullmatch(line.text):
            tasks.append(task[1])
            lines.append(line)
            continue
        if not line.text or line.text.startswith(("[type.", "The tasks have")):
            break
        # Without labels, another process may have written into the list.
        strays += 1
        if line.label or strays > 2:
            break
    return ranks_of(*tasks), lines[:5]


def _echo(piece: Piece, line: LoggedLine) -> LoggedFailure | None:
    """Read what a process writes when it gives up on the others."""
    text = line.text
    if _FAILED_REGISTRATION.search(text) or "Failed to connect to distributed JAX controller" in text:
        return LoggedFailure(Role.ECHO, Cause.ABSENT, _NOT_ALL_JOINED, [line], advice=_AT_START)
    if "Failed to disconnect from coordination" in text and _WAITED_AT_EXIT.search(text):
        summary = "a process waited at exit for others that did not finish"
        return LoggedFailure(Role.ECHO, Cause.BLOCKED, summary, [line], advice=_AT_EXIT)
    if "GetKeyValue() timed out" in text:
        summary = "a process waited in vain for a key that another should have set"
        return LoggedFailure(Role.ECHO, Cause.BLOCKED, summary, [line], advice=_PEER)
    if not _GIVES_UP.search(text):
        return None
    registering = [later for later in piece.following(line, 3) if "/RegisterTask" in later.text]
    if registering and (echo := _echo(piece, registering[0])):
        echo.lines.insert(0, line)
        return echo
    if _NO_COORDINATOR.search(text):
        summary = "the coordinator, which runs in rank 0, has gone or cannot be reached"
        return LoggedFailure(Role.ECHO, Cause.CRASH, summary, [line], advice=_PEER)
    summary = "JAX ended a process because another one failed"
    return LoggedFailure(Role.ECHO, Cause.CRASH, summary, [line], advice=_PEER, vague=True)
