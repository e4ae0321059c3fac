"""A dictionary whose keys are arrays. They cannot be hashed, and we must not keep them alive."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Generic, TypeVar

T = TypeVar("T")


class ByArray(Generic[T]):
    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[object], T]] = {}

    def __setitem__(self, array: object, value: T) -> None:
        key = id(array)
        forget = partial(self._items.pop, key)  # it is called with the reference, which serves as the default
        self._items[key] = weakref.ref(array, forget), value

    def get(self, array: object) -> T | None:
        item = self._items.get(id(array))
        if item is None:
            return None
        return item[1]
