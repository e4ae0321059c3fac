"""Write and read JSON that may hold users' text. That can have lone surrogates, which msgspec's own JSON refuses."""

from __future__ import annotations

import json
from typing import TypeVar

import msgspec

T = TypeVar("T")


def to_json(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def from_json(data: bytes, kind: type[T]) -> T:
    """Raises ValueError if the data is damaged, or of another kind."""
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(data), kind, str_keys=True)
