"""From a rank's IPython to the notebook's output.

Each message travels among the rank's prints, so that it keeps its place: as the cluster's marker, JSON and a newline.
"""

from __future__ import annotations

import base64
import json
from typing import Any

import msgspec

from allranks.protocol.message import WireMessage


class Display(WireMessage, frozen=True):
    """What `IPython.display.display` shows."""

    data: dict[str, Any]  # by MIME type
    metadata: dict[str, Any] | None = None
    id: str | None = None
    update: bool = False  # it replaces the display with this id


class ClearOutput(WireMessage, frozen=True):
    number: int  # it comes on both streams, and this pairs the two
    wait: bool  # until the next output


def as_line(marker: str, message: Display | ClearOutput) -> str:
    """Return the line to print. Unlike `message.encode` this takes any value, since the user's objects make them."""
    fields = {"message": type(message).__name__, **msgspec.structs.asdict(message)}
    return f"{marker}{json.dumps(fields, default=_as_text)}\n"


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)
