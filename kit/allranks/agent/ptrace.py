"""Let the agent's py-spy read its rank where Yama restricts ptrace, and take that permission from nobody.

Yama keeps one ptracer for each process, and a new one replaces the old. MPI libraries name "any process" as they start,
and copy large messages between local ranks on the strength of that. If MPI starts after the agent, its choice includes
the agent. If it has started before, the agent needs nothing more. Linux does not tell who the ptracer is, so we try.
"""

from __future__ import annotations

import ctypes
import subprocess
from pathlib import Path

from allranks.verbose import tolerate

_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_PR_SET_PTRACER = 0x59616D61


def allow_reading_by(agent: int) -> None:
    """Name the process with this id as our ptracer, if it could not read us otherwise."""
    with tolerate("allow the agent to read stacks", AttributeError, OSError):
        ptracer_counts = _SCOPE.exists() and _SCOPE.read_text().strip() == "1"
        if ptracer_counts and not _others_may_read():
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(agent), 0, 0, 0)


def _others_may_read() -> bool:
    """Whether a child can open our memory. That takes the same permission as attaching, and disturbs nothing."""
    child = subprocess.run(["/bin/sh", "-c", "exec 2>/dev/null </proc/$PPID/mem; echo yes"], stdout=subprocess.PIPE)
    return bool(child.stdout)  # a program that ignores SIGCHLD gets no exit status
