"""Parse and evaluate the user's code without warnings, beside a program that is running."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any


class _ThreadPattern(threading.local):
    """Stands where a filter has the pattern for its message. It matches nothing, unless a thread replaces `match`."""

    match: Callable[[str], bool] = frozenset[str]().__contains__


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Ignore the warnings of this thread alone.

    `warnings.catch_warnings` swaps the filters of the whole process. If the program used it at the same time, it could
    be left with ours for good. It would also print anew each warning that it had printed once.
    """
    pattern = _ThreadPattern()
    pattern.match = lambda message: True
    filters: Any = warnings.filters
    ours = ("ignore", pattern, Warning, None, 0)
    filters.insert(0, ours)
    try:
        yield
    finally:
        del pattern.match  # the program may have copied the filters meanwhile
        with contextlib.suppress(ValueError):  # or reset them
            filters.remove(ours)
