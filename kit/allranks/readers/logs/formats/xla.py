"""XLA's warnings that a thread may be stuck, its watchdogs and checks, and the errors of CUDA and ROCm."""

from __future__ import annotations

import re
from collections.abc import Iterator

from allranks.english import label
from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.formats import endings, fallback
from allranks.readers.logs.lines import Piece, ranks_of
from allranks.runtimes.messages import GPU_KEYWORDS, STUCK, WAIT_KEYWORDS, Role, is_withdrawal, tells_of_trouble
from allranks.trace.cause import Cause
from allranks.trace.logged import LoggedFailure, LoggedLine

SOURCE = "XLA"

# A message may start anywhere, since threads write into each other's lines and into progress bars.
_MESSAGE_START = re.compile(r"(?=[IWEF][0-9]{4} [0-9]{2}:[0-9]{2}:|[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9:.]{8,18}: [IWEF] )")
_ONLY_A_WARNING = re.compile(r"^[IW](?:[0-9]{4})? |^WARNING|^INFO|Warning: ")
_SEVERITY = re.compile(r"([IWEF])(?:[0-9]{4})? ")
_MAX_WRAPS = 3
_NO_MEMORY = re.compile(r"Execution of replica [0-9]+ failed: (?:RESOURCE_EXHAUSTED|Resource exhausted)")
_FAILED_CHECK = re.compile(r"\bF(?:[0-9]{4})? .*\] (?:Check failed|Non-OK-status): (?!.*(?:oordination|DEADLINE_))")
_KEY = re.compile(r"RendezvousKey\{run_id=[^{}]*\}")
_DEVICES = re.compile(r"global_devices=\[([0-9, ]{1,2000})\], num_local_participants=([0-9]{1,9})")
_ORDINAL = re.compile(r"participant for device ordinal ([0-9]{1,9})")

_WAIT_ADVICE = (
    "Those that write this are waiting. Look at the device or process that does not: it may compile, load data, run "
    "another program or have gone. On CPUs, `allranks record --deep` shows where each one is."
)
_IF_COPIED = " XLA withdraws this warning if the wait ends, so a log that was copied too early looks the same."
_GPU_ADVICE = "Look at that GPU with nvidia-smi or rocm-smi, and for Xid errors in its host's dmesg."


def read(piece: Piece, contents: LogContents) -> None:
    waits_and_checks = piece.lines_with((*WAIT_KEYWORDS, "] Check failed: ", "] Non-OK-status: "))
    for line in sorted({*waits_and_checks, *piece.lines_without_repeats(GPU_KEYWORDS)}):
        if _FAILED_CHECK.search(line.text) and not tells_of_trouble(line.text):
            contents.add(endings.failed_check(line))
        for part in _MESSAGE_START.split(line.text):
            message = line._replace(text=part.strip())
            if tells_of_trouble(message.text):
                _add(piece, message, contents)
    for line in piece.lines_with(["Execution of replica "]):
        if _NO_MEMORY.search(line.text):
            # XLA logs this and then raises it, and a program that searches for its batch size catches it.
            summary = "{ranks} ran out of device memory"
            contents.add(LoggedFailure(Role.ORIGIN, Cause.ERROR, summary, [line], ranks_of(line.rank), caught=True))


def _add(piece: Piece, line: LoggedLine, contents: LogContents) -> None:
    if STUCK in line.text or is_withdrawal(line.text):
        contents.add_warning(line)
    elif any(keyword in line.text for keyword in WAIT_KEYWORDS):
        summary = "XLA gave up waiting, and ended the process"
        contents.add(LoggedFailure(Role.ECHO, Cause.RUNTIME, summary, [line], advice=_WAIT_ADVICE))
    elif "CCL" in line.text:
        return  # for the format of NCCL
    elif fallback.tells_of_fallback(line.text):
        return  # the job goes on
    elif _ONLY_A_WARNING.search(line.text) or _continues_a_warning(piece, line):
        contents.add(LoggedFailure(Role.WARNING, Cause.NONE, "the GPU runtime gave a warning", [line]))
    else:
        summary = "the GPU runtime reports an error in {ranks}"
        contents.add(LoggedFailure(Role.LOSS, Cause.RUNTIME, summary, [line], ranks_of(line.rank), _GPU_ADVICE))


def _continues_a_warning(piece: Piece, line: LoggedLine) -> bool:
    """Whether the line is a later part of a warning that has several lines, or that a terminal has wrapped."""
    for _ in range(_MAX_WRAPS):
        if _SEVERITY.match(line.text):
            return False
        before = piece.preceding(line)
        if before is None or before.text[-1:] in ("", "."):
            return False
        if severity := _SEVERITY.match(before.text):
            return severity[1] == "W"
        line = before
    return False


def standing_warnings(contents: LogContents) -> Iterator[LoggedFailure]:
    """Yield a failure for each writer whose warnings XLA had not withdrawn when the log ended."""
    for warnings in contents.warnings.values():
        # A rendezvous ends for all of its threads, even if the log stops before each has said so.
        ended = _KEY.findall(warnings.last_withdrawal)
        lines = list(warnings.standing.values())
        for key in ended:
            lines = [line for line in lines if key not in line.text]
        if not lines:
            continue
        summary = "XLA reports a stuck collective"
        if missing := _missing_devices(lines):
            summary += f": {label(missing, 'device')} never arrived"
        yield LoggedFailure(Role.ECHO, Cause.RUNTIME, summary, lines[:4], advice=_WAIT_ADVICE + _IF_COPIED)


def _missing_devices(lines: list[LoggedLine]) -> set[int]:
    """Return the devices that did not warn. Older versions name each, globally if one process has them all."""
    devices = _DEVICES.search(lines[0].text)
    key = _KEY.search(lines[0].text)
    if not devices or not key:
        return set()
    members = {int(number[:9]) for number in re.findall("[0-9]+", devices[1])}
    waiting: set[int] = set()
    for line in lines:
        if key[0] in line.text:
            waiting.update(map(int, _ORDINAL.findall(line.text)))
    if len(members) != int(devices[2]) or not waiting <= members:
        return set()
    if 2 * len(waiting) < len(members):  # more likely, the other warnings are cut off
        return set()
    return members - waiting
