"""Check that a process can be read from outside, and say what to do if it cannot."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import psutil

from allranks.agent.stacks import find_py_spy
from allranks.errors import AllranksError

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_AS_ROOT = '`sudo env "PATH=$PATH" allranks peek PID`'
_NEXT_TIME = "`allranks record` needs no such permission."


def require_py_spy() -> None:
    if not find_py_spy():
        raise AllranksError("peek reads stacks with py-spy, which is not installed here. Run `pip install py-spy`.")


def require_access(pid: int) -> None:
    """Opening a process's memory takes the same permission as ptrace."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except PermissionError:
        raise forbidden(pid) from None
    except OSError:  # it has ended, which the watch will show
        pass


def forbidden(pid: int) -> AllranksError:
    return AllranksError(f"Cannot read process {pid}: ptrace is forbidden. {_remedy(pid)} {_NEXT_TIME}")


def _remedy(pid: int) -> str:
    scope = 0
    with contextlib.suppress(OSError, ValueError):
        scope = int(YAMA.read_text())
    if scope == 3:
        return "kernel.yama.ptrace_scope is 3, which holds even for root, and until the host restarts."
    if os.geteuid() != 0:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().real != os.geteuid():
                return f"It belongs to {process.username()}. Run peek as that user, or as root: {_AS_ROOT}."
        if scope:
            return (
                f"kernel.yama.ptrace_scope is {scope}. Run peek as root, with {_AS_ROOT}, or have an administrator "
                "run `sysctl kernel.yama.ptrace_scope=0`."
            )
    return (
        "It takes the capability SYS_PTRACE here. In a container, run peek as root on its host, or start it with "
        f"`--cap-add SYS_PTRACE`. Elsewhere, try {_AS_ROOT}."
    )
