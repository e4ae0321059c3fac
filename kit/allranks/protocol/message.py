"""The base class of all messages, and their form on the wire: one line of JSON, tagged with the class's name."""

from __future__ import annotations

import json

import msgspec

from allranks.errors import AllranksError

SAME_VERSION = "Install the same allranks on both sides, and restart the notebook's kernel and any attached engines."

_CLASSES: dict[str, type[WireMessage]] = {}


class WireMessage(msgspec.Struct, tag=True, tag_field="message", frozen=True):
    """What one process sends to another. Subclasses are found by name, so there is no list to keep up to date."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        known = _CLASSES.setdefault(cls.__name__, cls)
        if known.__module__ != cls.__module__:
            raise TypeError(f"{known.__module__} already has a message named {cls.__name__}")


class LogLine(WireMessage, frozen=True):
    """A line of the `--verbose` log. It may arrive on any link, and is passed on until it reaches the user."""

    text: str


def encode(message: WireMessage) -> bytes:
    # Users' text and paths may hold lone surrogates, which msgspec's own codecs refuse.
    return json.dumps(msgspec.to_builtins(message), separators=(",", ":")).encode()


def decode(data: bytes | str) -> WireMessage:
    try:
        fields = json.loads(data)
        return msgspec.convert(fields, _CLASSES[fields["message"]])
    except (ValueError, KeyError, TypeError) as error:
        raise AllranksError(f"Another process sent a message that cannot be read: {error}. {SAME_VERSION}") from None
