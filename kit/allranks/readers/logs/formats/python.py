"""Python's tracebacks and fatal errors. They name no rank: only a launcher's label does."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.dumps import Dump, Occasion
from allranks.readers.logs.floods import Remainder
from allranks.readers.logs.formats import coordination, endings, tracebacks
from allranks.readers.logs.formats.threads import users_frame_at_fault
from allranks.readers.logs.formats.tracebacks import (
    EXCEPTION_KEYWORDS,
    FATAL,
    HEADING,
    LOGGER,
    MAX_LINES,
    Chain,
    Traceback,
)
from allranks.readers.logs.lines import LineMatch, Piece, ranks_of, shortened
from allranks.runtimes.messages import CONNECTION_KEYWORDS, PEER_KEYWORDS, Role, classify
from allranks.trace.cause import Cause
from allranks.trace.entries.base import Frame
from allranks.trace.entries.process import Thread
from allranks.trace.logged import LoggedFailure, LoggedLine

SOURCE = "Python"

_HYDRA = "Error executing job with overrides"  # Hydra leaves out the outer frames, and then exits
_NEVER_FATAL = ("Jax plugin configuration error", "Exception ignored ", "--- Logging error ---")
_NO_SCRIPT = re.compile(r"\bpython[0-9.]*: (can't open file .*|No module named .*)")
_GOES_ON = re.compile(r"\b(?:retrying|will retry|ignor(?:ed|ing)|falling back|skipping|continuing)\b", re.IGNORECASE)
_OF_A_FAILURE = re.compile(r"fail|error|exception|could not|retry", re.IGNORECASE)
# Python prints the first kind without a traceback, and people paste the second without one.
_FATAL_ALONE = re.compile(r"^(?:Syntax|Indentation|Tab)Error$|\.(?:Xla|Jax)RuntimeError$")
_MODULE = re.compile(r"^.*\.(?!Exception$)")  # MPI.Exception is no plain one
_TIMED_OUT = re.compile(r"DEADLINE_EXCEEDED|[Tt]imed out")
_BROKEN_COLLECTIVE = re.compile(r"Gloo|[NR]CCL ")  # a program may catch this, but cannot go on as it was
# JAX's own checks that the ranks agree. The rank that raises need not be the odd one.
_DISAGREEMENTS = {
    "sync_global_devices name mismatch": (Cause.MISMATCH, "the ranks called sync_global_devices with different names"),
    "passed to device_put is not the same": (Cause.VALUES, "the ranks passed different values to device_put"),
}

_SHORTEST_FLOOD = 1 << 16  # characters
_SIGNS_OF_FLOOD, _FEWEST_SIGNS = ('File "', *EXCEPTION_KEYWORDS), 200
_NOT_ROUTINE = (*_DISAGREEMENTS, FATAL, _HYDRA, "KeyboardInterrupt", "ChildFailed", "SignalException")
_OF_XLA = re.compile(r"Error: [A-Z_]+:")

_PEER_ADVICE = "This only follows from a failure elsewhere. Look for a process that went silent or was killed before."


def read(piece: Piece, contents: LogContents) -> None:
    contents.flood.end()
    _read_whole(piece, contents)


def _read_whole(piece: Piece, contents: LogContents) -> None:
    _read_all_held(contents)
    for line in piece.lines_with([FATAL]):
        _add_fatal_error(piece, line, contents)
    for line in tracebacks.starts(piece):
        _add_chains(piece, line, contents)
    for line in piece.lines_with(EXCEPTION_KEYWORDS):
        _add_exception_alone(piece, line, contents)
    for no_script, line in _missing_scripts(piece):
        contents.add(endings.not_started([line], f"Python says: {no_script[1]}"))
    contents.forget_exception_lines(before=piece)


def is_flooded(piece: Piece) -> bool:
    """Whether the piece is full of exceptions, and all of them are of a kind that a program may catch and go on."""
    if len(piece.text) < _SHORTEST_FLOOD or sum(map(piece.count, _SIGNS_OF_FLOOD)) < _FEWEST_SIGNS:
        return False
    return not any(map(piece.holds, _NOT_ROUTINE)) and not _missing_scripts(piece)


def skim(piece: Piece, contents: LogContents, *, others: Sequence[LoggedFailure]) -> None:
    """Read a piece that `is_flooded`, as `floods` explains.

    An exception that reaches the top of the program, or tells of peers, counts as caught only by what follows. Among
    those the first with a new frame, type or message about peers matters too, and so do those at the end of the log.

    `others` are the failures that other formats have found in the piece. Any caught exception may be the reason for
    one of those, unless it only tells of a lost peer itself.
    """
    flood = contents.flood
    top_frames, peer_words = tracebacks.last_top_frames(piece), _words_about_peers(piece)
    exceptions = tracebacks.last_exceptions(piece, peer_words)
    if others and _may_have_own_exceptions(piece, exceptions.values(), others):
        read(piece, contents)
        return
    last_lines = top_frames | tracebacks.last_headings(piece) | exceptions
    may_be_fatal = bool(top_frames or peer_words)
    if may_be_fatal:
        traits = tracebacks.distinct_frames(piece) | {kind for _, kind in last_lines}
        if flood.meets_new(traits) or piece.is_near_the_end:
            _read_whole(piece, contents)
            return
    if piece.first_number == 1:  # where the program's opening lines end
        last_lines[None, "first"] = piece.lines_with([HEADING, *_SIGNS_OF_FLOOD])[0].number
    flood.hold(piece, last_lines, may_be_fatal=may_be_fatal)
    if piece.first_number == 1 or piece.is_last:
        _read_all_held(contents)
    elif flood.is_full:
        _read_remainder(flood.release(), contents)


def _may_have_own_exceptions(piece: Piece, numbers: Iterable[int], others: Sequence[LoggedFailure]) -> bool:
    """Whether these lines, which stand for all that look like exceptions, tell of more than lost peers and `others`."""
    of_others = {failure.line.number for failure in others}
    has_echoes = False
    for number in numbers:
        exception = tracebacks.exception_alone(piece, piece.line_numbered(number))
        if exception and _is_echo(exception):
            has_echoes = True
        elif exception or number not in of_others:
            return True
    return not has_echoes  # then the tracebacks end in types that have no telling name


def end_file(contents: LogContents) -> list[LoggedFailure]:
    """If the steps have ended in a flood, add the exceptions there that may not be caught. Returns all there are."""
    found = LogContents()
    while contents.flood.around_last_step:
        piece = contents.flood.around_last_step.popleft()
        if not contents.steps.went_on_after(piece.last_line):
            for start in tracebacks.starts(piece):
                _add_chains(piece, start, found)
    if not found.failures:
        return []
    known = {failure.line.place for failure in contents.failures}
    for failure in found.failures:
        if not failure.caught and failure.line.place not in known:
            contents.add(failure)
    return found.failures


def _words_about_peers(piece: Piece) -> list[str]:
    of_connections = list(filter(piece.holds, CONNECTION_KEYWORDS))
    words = list(filter(piece.holds, PEER_KEYWORDS))
    if of_connections and _OF_XLA.search(piece.text):
        words += of_connections
    return words


def _read_all_held(contents: LogContents) -> None:
    while contents.flood.is_holding:
        _read_remainder(contents.flood.release(), contents)


def _read_remainder(remainder: Remainder, contents: LogContents) -> None:
    lines, piece, previous, may_be_fatal = remainder
    if may_be_fatal and contents.steps.after((piece.lead_in or piece).first_line, of_any_writer=True):
        contents.flood.around_last_step.append(piece)
    starts = set()
    for line in lines:
        earlier = (previous or piece).earlier(line, MAX_LINES)  # a piece knows the lines of the next too
        if start := tracebacks.start_of_chain(line, earlier, contents.exception_lines):
            starts.add(start)
    for start in sorted(starts):
        if previous and start.number < piece.first_number:
            _add_chains(previous, start, contents)
        else:
            _add_chains(piece, start, contents)
    for line in lines:
        if any(keyword in line.text for keyword in EXCEPTION_KEYWORDS):
            _add_exception_alone(piece, line, contents)
    contents.forget_exception_lines(before=piece)


def _missing_scripts(piece: Piece) -> list[LineMatch]:
    found = []
    for line in piece.lines_with((": can't open file ", ": No module named ")):
        if no_script := _NO_SCRIPT.search(line.whole):  # `python3:` looks like the label of a host
            found.append(LineMatch(no_script, line))
    return found


def _add_fatal_error(piece: Piece, line: LoggedLine, contents: LogContents) -> None:
    for signal, name in endings.SIGNALS.items():
        if FATAL + name not in line.text:
            continue
        failure = endings.signalled([line], ranks_of(line.rank), signal)
        if failure.own_doing and (own := users_frame_at_fault(piece, line)):
            failure.site, failure.frame_line = own
            failure.advice = f"The fault is in native code that was called from {failure.site}."
        contents.add(failure)


def _add_chains(piece: Piece, start: LoggedLine, contents: LogContents) -> None:
    if start.place not in contents.exception_lines:
        for chain in tracebacks.read_chains(piece, start, contents.exception_lines):
            _add_chain(piece, chain, contents)


def _add_chain(piece: Piece, chain: Chain, contents: LogContents) -> None:
    start = chain[0].start
    if dump := _dump_in(chain):
        contents.add_dumps([dump])
    before = _text_before(piece, start)
    if _is_harmless(before, chain[-1]):
        contents.useful_files.add(start.file)
        return
    after = _text_of(next(piece.following(chain[-1].line, 1), None))
    contents.add(_failure(chain, caught=_was_caught(start, chain[-1], before=before, after=after)))


def _dump_in(chain: Chain) -> Dump | None:
    """Return where the process was, if Ctrl-C or the loss of a peer ended a wait there."""
    for traceback in chain:
        is_interrupt = traceback.type == "KeyboardInterrupt"
        if traceback.frames and (is_interrupt or _is_echo(traceback)):
            occasion = Occasion.INTERRUPT if is_interrupt else Occasion.LOST_PEER
            thread = Thread("", True, _whole_stack(traceback, chain[-1]))
            return Dump(traceback.start, occasion, thread, is_mixed=traceback.is_mixed)
    return None


def _whole_stack(caught: Traceback, last: Traceback) -> tuple[Frame, ...]:
    """A traceback begins where its exception was caught. That of the last in its chain has the callers."""
    frames, later = caught.error.frames, last.error.frames
    functions = [(frame.file, frame.function) for frame in later]
    catcher = frames[-1].file, frames[-1].function
    if caught is last or catcher not in functions:
        return frames
    return frames + later[functions.index(catcher) + 1 :]


def _add_exception_alone(piece: Piece, line: LoggedLine, contents: LogContents) -> None:
    if line.place in contents.exception_lines:
        return
    if alone := tracebacks.exception_alone(piece, line):
        is_fatal = _FATAL_ALONE.search(alone.type) and not LOGGER.match(line.text)
        contents.add(_failure([alone], caught=not is_fatal))


def _text_before(piece: Piece, line: LoggedLine) -> str:
    before = piece.preceding(line)
    if before is None and piece.lead_in:
        before = piece.lead_in.preceding(line)
    return _text_of(before)


def _text_of(line: LoggedLine | None) -> str:
    return line.text if line else ""


def _is_harmless(before: str, traceback: Traceback) -> bool:
    """Whether the line before announces a traceback that never ends a program.

    Without labels, that line may be another process's, so the traceback itself must fit too.
    """
    if traceback.reached_top or _is_echo(traceback):
        return False
    return any(words in before for words in _NEVER_FATAL)


def _was_caught(start: LoggedLine, traceback: Traceback, *, before: str, after: str) -> bool:
    """Whether the program printed the traceback itself, by its frames and by the lines around it."""
    if _HYDRA in before:
        return False
    # Many a harmless warning ends in "falling back", so the line before must speak of a failure too.
    if _GOES_ON.search(before) and _OF_A_FAILURE.search(before):
        return True
    if _GOES_ON.search(after) and "exit status" not in after:  # gcloud goes on, the worker does not
        return True
    return HEADING in start.text and not traceback.reached_top


def _is_echo(traceback: Traceback) -> bool:
    """Whether a peer may be at fault. Unlike a trace, a log cannot clear it where MPI leaves that open."""
    return _may_tell_of_peers(traceback.message) and _role_of(traceback.type, traceback.message) is not Role.ORIGIN


@functools.lru_cache(maxsize=256)
def _may_tell_of_peers(message: str) -> bool:
    """This spares most exceptions the search through all known errors."""
    return any(keyword in message for keyword in (*PEER_KEYWORDS, *CONNECTION_KEYWORDS))


@functools.lru_cache(maxsize=256)  # all ranks may raise the same
def _role_of(exception_type: str, message: str) -> Role | None:
    return classify(message, raised_as=exception_type).role


def _failure(chain: Chain, *, caught: bool) -> LoggedFailure:
    first, last = chain[0], chain[-1]
    if last.type == "KeyboardInterrupt":
        return replace(endings.interrupted([last.line]), error=last.error)
    # A `finally` may wait for peers after an error of its own, and a handler may wrap the loss of a peer.
    shown = last
    if _is_echo(first) or _is_echo(last):
        shown = first
    failure = _meaning_of(shown, caught=caught)
    failure.error = shown.error
    own_frames = [logged for logged in shown.frames if logged.frame.user]
    if own_frames:
        failure.frame_line = own_frames[-1].line
        if failure.role is Role.ORIGIN and not shown.is_mixed:
            failure.site = own_frames[-1].frame
    return failure


def _meaning_of(traceback: Traceback, *, caught: bool) -> LoggedFailure:
    lines, message = [traceback.line], traceback.message
    name = _MODULE.sub("", traceback.type)
    what = shortened(f"{name}: {message}".removesuffix(": "))
    if name == "ChildFailedError":  # torchrun's own, after the line that says how the process ended
        return replace(endings.left("a process under torchrun failed", lines, frozenset()), vague=True)
    if name == "SignalException":  # torchrun's too, when it is told to stop
        return endings.interrupted(lines)
    if _may_tell_of_peers(message) and (failure := coordination.failed_start(traceback.line, traceback.error)):
        return replace(failure, caught=caught)
    if _is_echo(traceback):
        cause = Cause.BLOCKED if _TIMED_OUT.search(message) else Cause.RUNTIME
        summary = f"a process lost its peers: {what}"
        caught = caught and not _BROKEN_COLLECTIVE.search(message)
        return LoggedFailure(Role.ECHO, cause, summary, lines, advice=_PEER_ADVICE, caught=caught, vague=True)
    for words, (cause, summary) in _DISAGREEMENTS.items():
        if words in message:
            return LoggedFailure(Role.ORIGIN, cause, summary, lines)
    ranks = ranks_of(traceback.line.rank)
    return LoggedFailure(Role.ORIGIN, Cause.ERROR, f"{{ranks}} raised {what}", lines, ranks, caught=caught)
