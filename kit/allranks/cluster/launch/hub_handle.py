"""Start the hub, and hear from it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import secrets
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from allranks.cluster.launch.options import Options
from allranks.errors import AllranksError

_LOG = "hub.log"
_CHATTER = re.compile(r"I\d{4} |WARNING: All log messages")  # of JAX's coordinator


class HubHandle:
    def __init__(self, options: Options, bind: str = "") -> None:
        self.key = secrets.token_hex(32)
        self.scratch = _scratch_folder(options)
        with open(self.scratch / _LOG, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "allranks.cluster.launch.hub"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # Jupyter interrupts and kills the kernel's whole process group
            )
        self._tell(
            {"options": dataclasses.asdict(options), "key": self.key, "scratch": str(self.scratch), "bind": bind}
        )

    def hear(self, seconds: float) -> dict[str, Any] | None:
        """The hub's next message, if one comes in time. Raises its errors."""
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            return None
        line = self._process.stdout.readline()
        if not line:
            raise AllranksError(f"The cluster's hub ended. Run `%ranks restart`.\n{last_words(self.scratch)}".strip())
        message: dict[str, Any] = json.loads(line)
        if "error" in message:
            raise AllranksError(message["error"])
        return message

    def started(self) -> None:
        self._tell("started")

    def stop(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=15)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _tell(self, message: Any) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")


def last_words(scratch: Path) -> str:
    """The end of what the hub and its commands wrote. Hosts that fail alike say the same, so each line comes once."""
    with contextlib.suppress(OSError):
        lines = dict.fromkeys((scratch / _LOG).read_text(errors="replace").splitlines())
        return "\n".join(line for line in lines if not _CHATTER.match(line))[-1500:]
    return ""


def _scratch_folder(options: Options) -> Path:
    """A batch job writes its log here, so for those it must be on a shared file system, as home usually is."""
    site_chooses = options.profile or "Cluster.engine_launcher_class" in options.settings
    shared = options.launcher == "slurm" or (options.launcher is None and site_chooses)
    parent = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "allranks" if shared else None
    try:
        if parent:
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="allranks-", dir=parent))
    except OSError as error:
        variable = "XDG_CACHE_HOME" if shared else "TMPDIR"
        raise AllranksError(f"Cannot create the cluster's folder: {error}. Set {variable} to a writable one.") from None
