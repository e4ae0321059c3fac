"""Put text, figures and HTML into one display, which can be redrawn as a whole."""

from __future__ import annotations

import base64
import html
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from allranks.cluster.output.colours import as_html
from allranks.cluster.output.folding import Folded, Part, as_text, with_label

Bundle = dict[str, Any]

_TEXT_STYLE = "margin:0;padding:0;background:none;white-space:pre-wrap;font-size:var(--jp-code-font-size)"
_PICTURES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif", "image/webp")


def is_rich(part: Part) -> bool:
    return isinstance(part, Folded) and bool(part.item.bundle)


def as_bundle(parts: Sequence[Part]) -> Bundle:
    """Make the data of one display: text, and also HTML if some part is more than text."""
    bundle = {"text/plain": as_text(parts).rstrip("\n")}
    if any(is_rich(part) for part in parts):
        pieces = []
        for rich, group in itertools.groupby(parts, is_rich):
            if rich:
                pieces.append(_displays(group))
            else:
                pieces.append(_text(as_text(group)))
        bundle["text/html"] = "".join(pieces)
    return bundle


def left_for_the_end(parts: Iterable[Part]) -> list[Folded]:
    """The displays that `as_bundle` only announces."""
    late = []
    for part in parts:
        if isinstance(part, str):
            continue
        if is_rich(part) and _embedded(part) is None:
            late.append(part)
    return late


def _text(painted: str) -> str:
    return f'<pre style="{_TEXT_STYLE}">{as_html(painted)}</pre>'


def _displays(parts: Iterable[Part]) -> str:
    pieces = []
    for part in parts:
        assert isinstance(part, Folded)
        markup = _embedded(part)
        if markup is None:
            pieces.append(_text(with_label(part.ranks, ["(a display that comes below, once the cell has ended)"])))
        else:
            pieces.append(f"{_text(with_label(part.ranks, ['']))}<div>{markup}</div>")
    return "".join(pieces)


def _embedded(folded: Folded) -> str | None:
    """A display as HTML. None if only the front end can draw it, or if a script would run at each redrawing."""
    display = json.loads(folded.item.bundle)
    data, metadata = display["data"], display["metadata"]
    if "text/html" in data:
        markup = str(data["text/html"])
        if "<script" in markup.lower():
            return None
        return markup
    for kind in _PICTURES:
        if kind in data:
            return _picture(kind, str(data[kind]), metadata.get(kind))
    if "text/latex" in data:
        return html.escape(str(data["text/latex"]))
    return None


def _picture(kind: str, content: str, metadata: object) -> str:
    if kind == "image/svg+xml":  # the only one that comes as text
        content = base64.b64encode(content.encode(errors="replace")).decode()
    size = ""
    if isinstance(metadata, dict):
        for side in ("width", "height"):
            if side in metadata:
                size += f' {side}="{html.escape(str(metadata[side]))}"'
    return f'<img src="data:{kind};base64,{html.escape(content)}"{size}>'
