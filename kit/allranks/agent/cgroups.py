"""Find the control groups of this process, in version 1 or 2. An agent is in those of its rank."""

from __future__ import annotations

import os
from pathlib import Path

from allranks.verbose import tolerate

_ROOT = Path("/sys/fs/cgroup")


def folders(controller: str) -> list[Path]:
    """Return the groups whose limits on "cpu" or "memory" hold for this process, innermost first."""
    paths = {}
    with tolerate("read the control groups", OSError):
        for line in os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            for name in controllers.split(","):
                paths[name] = path.lstrip("/")
    if controller in paths:
        innermost = _ROOT / controller / paths[controller]
    else:
        innermost = _ROOT / paths.get("", "")
    # A container may be told the host's path, though it sees only its own group, at the root.
    groups = [folder for folder in (innermost, *innermost.parents) if folder.is_relative_to(_ROOT)]
    return [folder for folder in groups if os.access(folder, os.X_OK)]  # a site may forbid its users to look inside
