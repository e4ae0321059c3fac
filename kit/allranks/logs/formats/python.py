"""Python's tracebacks and fatal errors. They name no rank: only a launcher's label does."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field, replace

from allranks.diagnosis.faults import Cause
from allranks.logs.contents import LogContents
from allranks.logs.failures import Failure, Role, ranks_of, shortened
from allranks.logs.formats import endings
from allranks.logs.lines import Line, Piece
from allranks.trace.entries import Frame

SOURCE = "Python"

_HEADING = "Traceback (most recent call last)"  # rich and IPython put no colon after it
_FATAL = "Fatal Python error: "
_HYDRA = "Error executing job with overrides"  # Hydra leaves out the outer frames, and then exits
_NEVER_FATAL = ("Jax plugin configuration error", "Exception ignored ", "--- Logging error ---")
_ALONE = ("Error: ", "Exception: ")
_NO_SCRIPT = re.compile(r"\bpython[0-9.]*: (can't open file .*|No module named .*)")
_MAX_LINES = 1000
_MAX_STRAYS = 50  # lines without a frame, after which a traceback counts as broken off

_LOGGER = re.compile(r"^(?:ERROR|CRITICAL|E[0-9]{4}) [^\]]*\] ")  # some put this before each line of a traceback
_FRAME = re.compile(r'File "([^"]+)", line ([0-9]{1,9})(?:, in (\S+))?')
_RICH_FRAME = re.compile(r"^│ (\S+\.py):([0-9]{1,9}) in ([^\s│]+)?")
# Indentation is often lost, so only its name tells an exception from the lines around it.
_EXCEPTION = re.compile(
    r"((?:[\w<>]+\.)*(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt|Exit|Warning)|\w+\.\w*error)(?::(.*))?"
)
_OTHER_EXCEPTION = re.compile(r"((?:[\w<>]+\.)+_?[A-Z]\w+|(?:[A-Z][a-z]+){2,})(?::(.*))?")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_GOES_ON = re.compile(r"\b(?:retrying|will retry|ignor(?:ed|ing)|falling back|skipping|continuing)\b", re.IGNORECASE)
_OF_A_FAILURE = re.compile(r"fail|error|exception|could not|retry", re.IGNORECASE)
# Python prints the first kind without a traceback, and people paste the second without one.
_FATAL_ALONE = re.compile(r"^(?:Syntax|Indentation|Tab)Error$|\.(?:Xla|Jax)RuntimeError$")
_LIBRARY = re.compile(r"(?:site|dist)-packages|/lib/python[0-9]|^<|\.pyx$")
# Libraries wrap these messages in exceptions of their own, so they count under any type.
_LOST_PEER = re.compile(
    r"Gloo .*failed|gloo/|[NR]CCL (?:operation|communicator|[Ee]rror|fail)|\bnccl\w+ failed"
    r"|Barrier (?:timed out|failed)|heartbeat timeout|sending heartbeats|(?:different|newer) incarnation"
    r"|GetKeyValue\(\) timed out|halted unexpectedly|SLICE_FAILURE_"
    r"|Other MPI error|MPI_ERR_(?:OTHER|INTERN|PROC_|TRUNCATE)|Message truncated"
)
# A download may fail in these words too, so they count only under the types that JAX raises.
_NO_ANSWER = re.compile(
    r"DEADLINE_EXCEEDED|[Cc]oordination ?[Ss]ervice"
    r"|^[A-Z_]+: .*(?:Gloo|Connection (?:closed|reset|refused|timed out)|Socket closed|failed to connect)"
)
_FROM_JAX = re.compile(r"RuntimeError|ValueError|StackTrace")
_BROKEN_COLLECTIVE = re.compile(r"Gloo|[NR]CCL ")  # a program may catch this, but cannot go on as it was
# JAX's own checks that the ranks agree. The rank that raises need not be the odd one.
_DISAGREEMENTS = {
    "sync_global_devices name mismatch": (
        Cause.MISMATCH,
        "the ranks called sync_global_devices with different names",
        "They are at different barriers, or the name holds a value of each rank's own. `allranks record` shows which.",
    ),
    "passed to device_put is not the same on each process": (
        Cause.VALUES,
        "the ranks passed different values to device_put",
        "Give all ranks the same value, or join their parts with jax.make_array_from_process_local_data.",
    ),
}

_ADVICE = "Fix this error first. What the other ranks wrote afterwards follows from it."
_PEER_ADVICE = "This only follows from a failure elsewhere. Look for a process that went silent or was killed before."


@dataclass
class _Traceback:
    line: Line  # that of the exception
    type: str
    message: str
    frames: list[tuple[Frame, Line]] = field(default_factory=list)  # outermost first
    mixed: bool = False  # another process wrote its own traceback into it

    @property
    def is_echo(self) -> bool:
        return bool(
            _LOST_PEER.search(self.message) or (_FROM_JAX.search(self.type) and _NO_ANSWER.search(self.message))
        )

    @property
    def reached_top(self) -> bool:
        """A traceback begins where the exception was caught, so one that ends a program begins at the top."""
        return not self.frames or self.frames[0][0].function in ("<module>", "_run_module_as_main", "")


def read(piece: Piece, contents: LogContents) -> None:
    taken = contents.exception_lines
    for line in _starts(piece):
        if _FATAL in line.text:
            _add_fatal_error(line, contents)
        elif (line.file, line.number) not in taken and (chain := _chain(piece, line, taken)):
            before = piece.preceding(line)
            if before and any(words in before.text for words in _NEVER_FATAL):
                contents.useful_files.add(line.file)
            else:
                contents.add(_failure(chain, caught=_was_caught(piece, line, chain[-1])))
    for line in piece.lines_with(_ALONE):
        exception = _EXCEPTION.fullmatch(_LOGGER.sub("", line.text))
        if exception and exception[1] != "Error" and (line.file, line.number) not in taken:
            alone = _Traceback(line, exception[1], _message(piece, line, exception))
            is_fatal = _FATAL_ALONE.search(alone.type) and not _LOGGER.match(line.text)
            contents.add(_failure([alone], caught=not is_fatal))
    for line in piece.lines_with((": can't open file ", ": No module named ")):
        if no_script := _NO_SCRIPT.search(line.whole):  # `python3:` looks like the label of a host
            contents.add(endings.not_started([line], f"Python says: {no_script[1]}"))


def _starts(piece: Piece) -> list[Line]:
    """A log whose start is cut off may begin inside a traceback."""
    lines = piece.lines_with((_HEADING, _FATAL))
    if piece.first_number == 1:
        frames = [line for line in piece.lines_with(['File "']) if line.number <= 4 and _FRAME.match(line.text)]
        if frames and not any(line < frames[0] for line in lines):
            lines.insert(0, frames[0])
    return lines


def _add_fatal_error(line: Line, contents: LogContents) -> None:
    for signal, name in endings.SIGNALS.items():
        if _FATAL + name in line.text:
            contents.add(endings.signalled([line], ranks_of(line.rank), signal))


def _chain(piece: Piece, start: Line, taken: set[tuple[int, int]]) -> list[_Traceback]:
    """Read a traceback, and those of the exceptions that were raised while it was handled."""
    chain = []
    while traceback := _traceback(piece, start, taken):
        chain.append(traceback)
        taken.add((traceback.line.file, traceback.line.number))
        link = None
        for line in piece.following(traceback.line, 20):
            if _HEADING in line.text:
                break
            link = link or any(words in line.text for words in _CHAINED)
        else:
            break
        if not link:
            break
        start = line
        taken.add((line.file, line.number))
    return chain


def _traceback(piece: Piece, start: Line, taken: set[tuple[int, int]]) -> _Traceback | None:
    prefix = _LOGGER.sub("", start.text).partition(_HEADING)[0].strip()  # a label that `lines` does not know
    if _EXCEPTION.fullmatch(prefix):  # IPython's heading
        prefix = ""
    frames: list[tuple[Frame, Line]] = []
    mixed = False
    since_frame = 0
    for line in itertools.chain([start], piece.following(start, _MAX_LINES)):
        text = _LOGGER.sub("", line.text).removeprefix(prefix).strip("| ")  # an exception group has a margin
        since_frame += 1
        if frame := _FRAME.search(line.text) or _RICH_FRAME.match(line.text):
            frames.append((Frame(frame[1], int(frame[2]), frame[3] or "", user=not _LIBRARY.search(frame[1])), line))
            since_frame = 0
        elif _HEADING in text:
            mixed = mixed or line != start
        elif since_frame > _MAX_STRAYS:
            return None
        elif (line.file, line.number) not in taken:
            exception = _EXCEPTION.fullmatch(text)
            if not exception and frames and since_frame > 1:  # the line after a frame is its code
                exception = _OTHER_EXCEPTION.fullmatch(text)
            if exception:
                return _Traceback(line, exception[1], _message(piece, line, exception), frames, mixed)
    return None


def _message(piece: Piece, line: Line, exception: re.Match[str]) -> str:
    """A message that ends in a colon goes on in the next line."""
    message = (exception[2] or "").strip()
    for later in piece.following(line, 3) if message.endswith(":") else ():
        message = f"{message} {later.text}".strip()
        if not later.text.endswith(":"):
            break
    return message


def _was_caught(piece: Piece, start: Line, traceback: _Traceback) -> bool:
    before = piece.preceding(start)
    if before and _HYDRA in before.text:
        return False
    # Many a harmless warning ends in "falling back", so the line before must speak of a failure too.
    if before and _GOES_ON.search(before.text) and _OF_A_FAILURE.search(before.text):
        return True
    after = next(piece.following(traceback.line, 1), None)
    if after and _GOES_ON.search(after.text) and "exit status" not in after.text:  # gcloud goes on, the worker does not
        return True
    return _HEADING in start.text and not traceback.reached_top


def _failure(chain: list[_Traceback], *, caught: bool) -> Failure:
    first, last = chain[0], chain[-1]
    # A `finally` may wait for peers after an error of its own, and a handler may wrap the loss of a peer.
    shown = first if first.is_echo or last.is_echo else last
    name = shown.type.rpartition(".")[2]
    what = shortened(f"{name}: {shown.message}".removesuffix(": "))
    if last.type == "KeyboardInterrupt":
        return endings.interrupted([last.line])
    if name == "ChildFailedError":  # torchrun's own, after the line that says how the process ended
        return replace(endings.left("a process under torchrun failed", [shown.line], frozenset()), vague=True)
    if shown.is_echo:
        cause = Cause.BLOCKED if re.search("DEADLINE_EXCEEDED|[Tt]imed out", shown.message) else Cause.RUNTIME
        summary = f"a process lost its peers: {what}"
        caught = caught and not _BROKEN_COLLECTIVE.search(shown.message)
        return Failure(Role.ECHO, cause, summary, [shown.line], advice=_PEER_ADVICE, caught=caught, vague=True)

    ranks = ranks_of(shown.line.rank)
    failure = Failure(Role.ORIGIN, Cause.ERROR, f"{{ranks}} raised {what}", [shown.line], ranks, _ADVICE, caught=caught)
    for words, (cause, summary, advice) in _DISAGREEMENTS.items():
        if words in shown.message:
            failure = Failure(Role.ORIGIN, cause, summary, [shown.line], advice=advice)
    own_frames = [(frame, line) for frame, line in shown.frames if frame.user]
    if own_frames and not shown.mixed:
        failure.site, frame_line = own_frames[-1]
        failure.lines.append(frame_line)
    return failure
