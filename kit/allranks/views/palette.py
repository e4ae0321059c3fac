"""The colours of all views, and how each style of span looks. `library` hands them to the dashboard's scripts."""

from __future__ import annotations

from typing import NamedTuple

CULPRIT = "#e5484d"
DIFFERS = "#d9921a"
RUNNING = "#e0632a"
LATE = "#ee9b00"
GROWS = "#a45ee5"
SELECTED = "#2f7fd1"
NEUTRAL = "#8c8c8c"


class SpanLook(NamedTuple):
    """Heights and patterns tell the styles apart without colour."""

    name: str  # in legends
    colour: str
    height: float  # as a share of a row
    pattern: str | None = None  # one of plotly's
    is_hollow: bool = False  # in the picture, whose bars are too small for patterns


# By style, in the order of drawing: a style whose spans may enclose others comes first.
LOOKS = {
    "lost": SpanLook("lost time", LATE, 0.54),
    "trace": SpanLook("trace", "#a98bd8", 0.3, ".", is_hollow=True),
    "compile": SpanLook("compile", "#d9921a", 0.46, "/", is_hollow=True),
    "local": SpanLook("local launch", "#8a97a8", 0.24, "\\"),
    "collective": SpanLook("collective", "#2f7fd1", 0.42),
    "message": SpanLook("message", "#1a9e8a", 0.32, "-"),
    "untraced": SpanLook("untraced MPI call", "#8a9a2b", 0.34, "+", is_hollow=True),
    "open": SpanLook("still open", RUNNING, 0.38, "x", is_hollow=True),
    "stopped": SpanLook("stopped", "#c2458c", 0.2, "|", is_hollow=True),
    "wait": SpanLook("wait", NEUTRAL, 0.08),
}


def translucent(colour: str, opacity: float) -> str:
    """Spell a colour of this palette for CSS, so that the page's own background shows through."""
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},{opacity})"


def on_white(colour: str, opacity: float) -> tuple[int, ...]:
    """Mix a colour of this palette with white, for the picture, in which nothing is translucent."""
    return tuple(round(255 + (part - 255) * opacity) for part in bytes.fromhex(colour.removeprefix("#")))
