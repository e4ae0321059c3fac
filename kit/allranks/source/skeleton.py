"""Cut a file down to what a verdict on some of its lines needs. Every line keeps its number."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Collection, Iterable, Iterator

from allranks.source.structure import Definition, lines_of, parse


def skeleton(text: str, lines: Collection[int]) -> str:
    """Return a file without the definitions that hold none of the `lines`."""
    rows = text.split("\n")
    for unneeded in _definitions_beside(parse(text), lines):
        rows[unneeded.start - 1 : unneeded.stop - 1] = [""] * len(unneeded)
    return "\n".join(rows).rstrip()


def merge_skeletons(skeletons: Iterable[str]) -> str:
    """Return the skeleton that has the definitions of all these skeletons of one file."""
    versions = itertools.zip_longest(*(text.split("\n") for text in skeletons), fillvalue="")
    return "\n".join(max(rows, key=len) for rows in versions)


def _definitions_beside(scope: ast.Module | Definition, lines: Collection[int]) -> Iterator[range]:
    """Yield the lines of the definitions that can go. A scope keeps its last statement, so that it has one."""
    for node in scope.body:
        if not isinstance(node, Definition):
            continue
        first = min(each.lineno for each in (node, *node.decorator_list))
        span = range(first, lines_of(node).stop)
        if any(line in span for line in lines):
            yield from _definitions_beside(node, lines)
        elif node is not scope.body[-1] or isinstance(scope, ast.Module):
            yield span
