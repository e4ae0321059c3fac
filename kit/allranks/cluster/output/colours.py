"""Colours in text: read the codes that set them, and write them out again for a terminal or as HTML.

A style is the codes in force, such as "1;31", spelled one way only, so that text that looks the same folds.
"""

from __future__ import annotations

import functools
import html
import re
from collections.abc import Iterable, Iterator

Run = tuple[str, str]  # a style, and text in it

_RUN = re.compile(r"\x1b\[([\d;]+)m([^\x1b]+)\x1b\[0m|([^\x1b]+)")
_EFFECTS = {
    1: "font-weight:bold",
    2: "opacity:0.7",
    3: "font-style:italic",
    4: "text-decoration:underline",
    7: "outline:1px solid",
    9: "text-decoration:line-through",
}
_TEXT, _BACKGROUND = 38, 48
_ENDS = {22: (1, 2), 23: (3,), 24: (4,), 27: (7,), 29: (9,), 39: (_TEXT,), 49: (_BACKGROUND,)}
# Jupyter's own, so that a colour stays the same when the cell ends.
_NORMAL = ("#3e424d", "#e75c58", "#00a250", "#ddb62b", "#208ffb", "#d160c4", "#60c6c8", "#c5c1b4")
_BRIGHT = ("#282c36", "#b22b31", "#007427", "#b27d12", "#0065ca", "#a03196", "#258f8f", "#a1a6b2")


@functools.lru_cache(4096)
def restyled(style: str, codes: str) -> str:
    """The style after the sequence `ESC [ codes m`."""
    return ";".join(";".join(map(str, code)) for _, code in sorted(_settings(f"{style};{codes}").items()))


def _settings(codes: str) -> dict[int, list[int]]:
    settings: dict[int, list[int]] = {}
    for code in _split(codes):
        first = code[0]
        if first == 0:
            settings.clear()
        elif first in _EFFECTS:
            settings[first] = code
        elif 30 <= first <= 38 or 90 <= first <= 97:
            settings[_TEXT] = code
        elif 40 <= first <= 48 or 100 <= first <= 107:
            settings[_BACKGROUND] = code
        for ended in _ENDS.get(first, ()):
            settings.pop(ended, None)
    return settings


def _split(codes: str) -> Iterator[list[int]]:
    """Each code with its arguments, which may follow semicolons or colons. Malformed ones are skipped."""
    fields = ([int(digits.lstrip("0")[:4] or 0) for digits in field.split(":")] for field in codes.split(";"))
    for first, *arguments in fields:
        if first not in (_TEXT, _BACKGROUND, 58):  # 58 is the colour of an underline
            yield [24 if (first, arguments) == (4, [0]) else first]
            continue
        mode, *values = arguments or next(fields, [0])
        count = {5: 1, 2: 3}.get(mode, 0)
        values = values[-count:] if arguments else [next(fields, [256])[0] for _ in range(count)]
        if count and len(values) == count and max(values) < 256:
            yield [first, mode, *values]


def paint(runs: Iterable[Run]) -> str:
    """Each run ends its own colour, so none can reach the text that follows."""
    return "".join(f"\x1b[{style}m{text}\x1b[0m" if style else text for style, text in runs)


def runs_of(painted: str) -> list[Run]:
    return [(style, text or bare) for style, text, bare in _RUN.findall(painted)]


def colourless(painted: str) -> str:
    return "".join(text for _, text in runs_of(painted))


def as_html(painted: str) -> str:
    escaped = ((style, html.escape(text)) for style, text in runs_of(painted))
    return "".join(f'<span style="{_css(style)}">{text}</span>' if style else text for style, text in escaped)


def _css(style: str) -> str:
    names = {_TEXT: "color", _BACKGROUND: "background-color"}
    return ";".join(_EFFECTS.get(key) or f"{names[key]}:{_css_colour(code)}" for key, code in _settings(style).items())


def _css_colour(code: list[int]) -> str:
    match code:
        case [_, 2, *rgb]:
            pass
        case [_, 5, index] if index >= 232:
            rgb = [8 + 10 * (index - 232)] * 3
        case [_, 5, index] if index >= 16:
            rgb = [level and 55 + 40 * level for level in ((index - 16) // step % 6 for step in (36, 6, 1))]
        case [_, 5, index]:
            return (_NORMAL + _BRIGHT)[index]
        case _:
            return (_BRIGHT if code[0] >= 90 else _NORMAL)[code[0] % 10]
    return f"#{bytes(rgb).hex()}"
