"""The folder in which allranks keeps its own files between runs, such as compiled C libraries."""

from __future__ import annotations

from pathlib import Path

import platformdirs

from allranks.errors import AllranksError


def cache_folder() -> Path:
    """The user's cache folder for allranks. It is created if need be, readable by that user alone."""
    folder = platformdirs.user_cache_path("allranks")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise AllranksError(
            f"Cannot create {folder}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
        ) from None
    return folder
