"""The kinds of log line that can be read, one module each.

To add a format, write a module with the two names that `Format` lists, and put it in `FORMATS`.
"""

from __future__ import annotations

from typing import Protocol

from allranks.logs.contents import LogContents
from allranks.logs.formats import calls, xla


class Format(Protocol):
    """What the reader needs from a format's module."""

    LOOKS_FOR: str  # completes "Looked for ...", in the error for a log that holds nothing of use

    def read(self, text: str, file: int, contents: LogContents) -> None:
        """Add what `text` holds to `contents`. Each file comes in order, in pieces of whole lines."""


FORMATS: tuple[Format, ...] = (calls, xla)
