"""A part of the picture that is as wide as the whole, and how text is fitted into it. Lengths are pixels."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from allranks.views.html import clipped

WIDTH = 760
MARGIN = 8
LINE_HEIGHT = 16
TEXT, MUTED, AXIS = "#333333", "#666666", "#cccccc"

_LETTER_WIDTH = 6.4  # at most, on average over a line


class Strip:
    def __init__(self, height: int) -> None:
        self.image = Image.new("RGB", (WIDTH, height), "white")
        self.pen = ImageDraw.Draw(self.image)
        self.pen.font = _font()

    def text(self, left: int, top: int, words: str, colour: str, room: int = WIDTH - 2 * MARGIN) -> int:
        """Write one line, cut to the `room` that it has, and return its width."""
        words = clipped(words, max(1, room // 3)).replace("\n", " ")
        while len(words) > 1 and self.pen.textlength(words) > room:
            words = words[:-2] + "…"
        self.pen.text((left, top), words, colour)
        return round(self.pen.textlength(words))


def text_strip(lines: Sequence[str], colour: str) -> Strip:
    strip = Strip(LINE_HEIGHT * len(lines) + 4)
    for index, line in enumerate(lines):
        strip.text(MARGIN, 4 + LINE_HEIGHT * index, line, colour)
    return strip


def wrapped(words: str, room: int, most: int) -> list[str]:
    """Break a text into at most this many lines."""
    return textwrap.wrap(words, int(room / _LETTER_WIDTH), max_lines=most, placeholder=" …")


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12)
