"""The warnings of NCCL and RCCL. The number in brackets on such a line is a GPU's, and not a rank."""

from __future__ import annotations

import re

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.formats import endings
from allranks.readers.logs.lines import Piece, ranks_of, shortened
from allranks.runtimes.messages import Role, tells_of_trouble
from allranks.trace.cause import Cause
from allranks.trace.logged import LoggedFailure, LoggedLine

SOURCE = "NCCL"

_KEYWORDS = ("CCL WARN", "CCL op", "CCL err", "CCL Err", "CCL fail", "Error: nccl", "ncclInvalid", "ncclRemoteError")

_WARNING = re.compile(r"(?:([\w.-]+):[0-9]+:[0-9]+ .*?)?[NR]CCL WARN (.*)")
_PEER = re.compile(r"(?:by remote peer|from peer|[Cc]onnect to|recv from|send to) ([\w.:%-]+)<")
_LOST = re.compile(r"remote (?:peer|process)|ncclRemoteError|Connection (?:closed|reset|refused)|Broken pipe")
_LOCAL = re.compile(
    r"(?:Cuda|HIP) failure|Failed to CUDA|Duplicate GPU|Multiple Ranks are using the same GPU"
    r"|shared memory segment|No space left|unhandled cuda error|Unable to load [NR]CCL"
)
_REASON = re.compile(r"CCL operation .{0,400}? failed: ([^.;(]+)")

_ADVICE = "NCCL_DEBUG=INFO makes NCCL say more. `allranks doctor` tests whether collectives work at all."


def read(piece: Piece, contents: LogContents) -> None:
    if not piece.holds("CCL ") and not piece.holds("nccl"):
        return
    if "CCL INFO" in piece.text:
        contents.useful_files.add(piece.file)
    for line in piece.lines_without_repeats(_KEYWORDS):
        if tells_of_trouble(line.text):
            contents.add(_failure(line))


def _failure(line: LoggedLine) -> LoggedFailure:
    advice = endings.PEER_OR_NETWORK
    if peer := _PEER.search(line.text):
        return LoggedFailure(Role.ECHO, Cause.RUNTIME, f"NCCL lost its connection to {peer[1]}", [line], advice=advice)
    if _LOST.search(line.text):
        return LoggedFailure(Role.ECHO, Cause.RUNTIME, "NCCL lost a peer", [line], advice=advice, vague=True)
    warning = _WARNING.search(line.text)
    if not warning:
        return _failed_operation(line)
    where = ""
    if warning[1]:
        where = f" on {warning[1]}"
    elif line.label.startswith("[") and "<" not in line.label:
        line = line._replace(rank=None)  # the host is cut off, and so the GPU's number looks like a label
    if _LOCAL.search(warning[2]):
        summary = f"NCCL failed in {{ranks}}{where}: {shortened(warning[2])}"
        return LoggedFailure(Role.LOSS, Cause.RUNTIME, summary, [line], ranks_of(line.rank), _ADVICE)
    return LoggedFailure(
        Role.WARNING, Cause.RUNTIME, f"NCCL warns{where}: {shortened(warning[2])}", [line], advice=_ADVICE
    )


def _failed_operation(line: LoggedLine) -> LoggedFailure:
    """Read the line in which XLA gives NCCL's error, and then its last warning."""
    because = ""
    if reason := _REASON.search(line.text):
        because = f": {shortened(reason[1].strip())}"
    if _LOCAL.search(line.text):
        summary = f"NCCL failed in {{ranks}}{because}"
        return LoggedFailure(Role.LOSS, Cause.RUNTIME, summary, [line], ranks_of(line.rank), _ADVICE)
    summary = f"an operation of NCCL failed{because}"
    return LoggedFailure(Role.ECHO, Cause.RUNTIME, summary, [line], advice=_ADVICE, vague=True)
