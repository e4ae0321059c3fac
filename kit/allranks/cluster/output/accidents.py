"""Take out of a display what differs between ranks only by accident, so that equal ones fold."""

from __future__ import annotations

import hashlib
import re

import msgspec

from allranks.protocol.displays import Display

_ADDRESS = re.compile(r"(<[\w.<>]+(?: object)?) at 0x[0-9a-f]+>")
_STYLED_TABLE = re.compile(r'<table id="(T_[0-9a-f]{5})"')  # pandas draws this id at random


def without_accidents(display: Display) -> Display:
    """Return a display of HTML without its object's address, and with its tables named after their content."""
    markup, text = display.data.get("text/html"), display.data.get("text/plain")
    if not isinstance(markup, str):
        return display
    data = display.data | {"text/html": _with_stable_ids(markup)}
    if isinstance(text, str) and (default_repr := _ADDRESS.fullmatch(text)):
        data["text/plain"] = f"{default_repr[1]}>"
    return msgspec.structs.replace(display, data=data)


def _with_stable_ids(markup: str) -> str:
    """A table's styles hold for the whole page, so two tables may share an id only if they look the same."""
    ids = list(dict.fromkeys(_STYLED_TABLE.findall(markup)))
    if not ids:
        return markup
    any_id = re.compile("|".join(ids))
    numbered = any_id.sub(lambda found: str(ids.index(found[0])), markup)
    content = hashlib.blake2b(numbered.encode(errors="backslashreplace"), digest_size=6).hexdigest()
    return any_id.sub(lambda found: f"T_{content}{ids.index(found[0])}", markup)
