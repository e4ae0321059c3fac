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
_TEXT, _BACKGROUND, _UNDERLINE = 38, 48, 58  # each sets a colour by its arguments
_TEXT_CODES = {*range(30, 39), *range(90, 98)}
_BACKGROUND_CODES = {*range(40, 49), *range(100, 108)}
_ENDS = {22: (1, 2), 23: (3,), 24: (4,), 27: (7,), 29: (9,), 39: (_TEXT,), 49: (_BACKGROUND,)}
_CUBE_LEVELS = (0, 95, 135, 175, 215, 255)
# Jupyter's own, so that a colour stays the same when the cell ends.
_NORMAL = ("#3e424d", "#e75c58", "#00a250", "#ddb62b", "#208ffb", "#d160c4", "#60c6c8", "#c5c1b4")
_BRIGHT = ("#282c36", "#b22b31", "#007427", "#b27d12", "#0065ca", "#a03196", "#258f8f", "#a1a6b2")


@functools.lru_cache(4096)
def restyled(style: str, codes: str) -> str:
    """The style after the sequence `ESC [ codes m`."""
    numbers = []
    for _, code in sorted(_settings(f"{style};{codes}").items()):
        numbers += code
    return ";".join(map(str, numbers))


def _settings(codes: str) -> dict[int, list[int]]:
    """The codes that are in force after these, by what each sets."""
    settings: dict[int, list[int]] = {}
    for code in _split(codes):
        first = code[0]
        if first == 0:
            settings.clear()
        elif first in _EFFECTS:
            settings[first] = code
        elif first in _TEXT_CODES:
            settings[_TEXT] = code
        elif first in _BACKGROUND_CODES:
            settings[_BACKGROUND] = code
        for ended in _ENDS.get(first, ()):
            settings.pop(ended, None)
    return settings


def _split(codes: str) -> Iterator[list[int]]:
    """Each code with its arguments, which may follow semicolons or colons. Malformed ones are skipped."""
    fields = iter([_numbers_in(field) for field in codes.split(";")])
    for first, *arguments in fields:
        if first in (_TEXT, _BACKGROUND, _UNDERLINE):
            if colour := _colour(arguments, fields):
                yield [first, *colour]
        elif (first, arguments) == (4, [0]):  # another way to end an underline
            yield [24]
        else:
            yield [first]


def _numbers_in(field: str) -> list[int]:
    numbers = []
    for digits in field.split(":"):
        digits = digits.lstrip("0")[:4]  # more are out of range anyway
        numbers.append(int(digits or 0))
    return numbers


def _colour(arguments: list[int], fields: Iterator[list[int]]) -> list[int]:
    """Read a mode and its values, from the arguments or else from the next fields. Empty if they are malformed."""
    mode, *values = arguments or next(fields, [0])
    count = {5: 1, 2: 3}.get(mode, 0)
    if not count:
        return []
    values = values[-count:]  # a colour space may come first
    if not arguments:
        values = [next(fields, [256])[0] for _ in range(count)]
    if len(values) != count or max(values) > 255:
        return []
    return [mode, *values]


def paint(runs: Iterable[Run]) -> str:
    """Write runs out for a terminal. Each ends its own colour, so none can reach the text that follows."""
    painted = ""
    for style, text in runs:
        if style:
            painted += f"\x1b[{style}m{text}\x1b[0m"
        else:
            painted += text
    return painted


def runs_of(painted: str) -> list[Run]:
    """The reverse of `paint`."""
    return [(style, text or bare) for style, text, bare in _RUN.findall(painted)]


def colourless(painted: str) -> str:
    return "".join(text for _, text in runs_of(painted))


def as_html(painted: str) -> str:
    pieces = []
    for style, text in runs_of(painted):
        if style:
            pieces.append(f'<span style="{_css(style)}">{html.escape(text)}</span>')
        else:
            pieces.append(html.escape(text))
    return "".join(pieces)


def _css(style: str) -> str:
    declarations = []
    for key, code in _settings(style).items():
        if key == _TEXT:
            declarations.append(f"color:{_css_colour(code)}")
        elif key == _BACKGROUND:
            declarations.append(f"background-color:{_css_colour(code)}")
        else:
            declarations.append(_EFFECTS[key])
    return ";".join(declarations)


def _css_colour(code: list[int]) -> str:
    match code:
        case [_, 2, *rgb]:
            pass
        case [_, 5, index] if index >= 232:
            rgb = [8 + 10 * (index - 232)] * 3
        case [_, 5, index] if index >= 16:
            rgb = [_CUBE_LEVELS[(index - 16) // step % 6] for step in (36, 6, 1)]
        case [_, 5, index]:
            return (_NORMAL + _BRIGHT)[index]
        case _ if code[0] >= 90:
            return _BRIGHT[code[0] % 10]
        case _:
            return _NORMAL[code[0] % 10]
    return f"#{bytes(rgb).hex()}"
