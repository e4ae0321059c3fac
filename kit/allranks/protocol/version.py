"""Which allranks this process runs. The notebook compares that with the hub and the engines before all else."""

from __future__ import annotations

import hashlib
from pathlib import Path

from allranks.errors import AllranksError
from allranks.protocol.message import SAME_VERSION

RELEASE = "0.1.0"  # the package's metadata come from here, since reading those would slow every process's start


def _digest_of_messages() -> str:
    """Hash this package's files. Two installs from git may have the same release number and different messages."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


# Taken at import, since the files may be upgraded under a notebook that keeps running.
VERSION = f"{RELEASE} (protocol {_digest_of_messages()})"


def require_same(notebook: str, other: str, place: str) -> None:
    """Raise unless two versions are equal. `place` names the other side, such as "the hub"."""
    if other != notebook:
        raise AllranksError(f"This process has allranks {notebook}, but {place} has {other}. {SAME_VERSION}")
