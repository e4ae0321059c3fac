"""Give each call of mpi4py its site. For a call from a known stack, with data of a known shape, that is one look-up."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from allranks.arrays.spelling import shape_of
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.callsite.streaks import NAMED_CALLS, Streak
from allranks.rank.probes.mpi.declared_types import SEQUENCES

_MOST_KEYS = 20_000
# Of the calls from one stack. A message may have a new length each time, which its record holds anyway.
_MOST_SHAPES = 256
_MOST_NAMED_CALLS = 4 * NAMED_CALLS


@dataclass(slots=True)
class _Stack:
    """What the calls from one stack have used up."""

    codes: list[CodeType]  # its key holds only while they live
    site: int = 0  # without a shape
    shapes: int = 0
    named_calls: int = 0


@dataclass(slots=True)
class _Naming:
    """The first calls at a site, which get the names of their operands."""

    unnamed: int
    shape: str
    calls_left: int = NAMED_CALLS
    latest: int = 0  # the site of the latest call
    streak: Streak = field(default_factory=Streak)

    def finding(self, data: object) -> tuple[int, int]:
        """An array that had one name often enough keeps it. Temporaries have none, so they all count as one."""
        if self.latest == self.unnamed:
            return self.latest, 0
        return self.latest, id(data)


class KnownSites:
    """Each public method takes the arguments of a call that is about to be made, and returns its site.

    `stack_key` must stand for the code and instruction of each frame. `in_place` is `MPI.IN_PLACE`.
    """

    def __init__(self, sites: Sites, stack_key: Callable[[], int], in_place: object) -> None:
        self._sites, self._stack_key, self._in_place = sites, stack_key, in_place
        self._known: dict[Hashable, int] = {}
        self._unnamed: dict[Hashable, int] = {}  # the same, for keys whose calls may yet get names
        self._namings: dict[int, _Naming] = {}  # by such a site
        self._stacks: dict[int, _Stack] = {}

    def forget(self) -> None:
        self._known, self._unnamed, self._namings, self._stacks = {}, {}, {}, {}

    def without_data(self, args: tuple[Any, ...]) -> int:
        key = self._stack_key()
        site = self._known.get(key)
        if site is None:
            site = self._plain_site(self._stack_of(key))
            self._known[key] = site
        return site

    def with_buffer(self, args: tuple[Any, ...]) -> int:
        """The site has the shape of the first array, and at first its name."""
        if not args:
            return self.without_data(args)
        data = args[0]
        if data is self._in_place and len(args) > 1:
            data = args[1]
        if type(data) in SEQUENCES and data:  # [array, count, datatype]
            data = data[0]
        dtype = getattr(data, "dtype", None)
        if dtype is None:
            return self.without_data(args)
        key = self._stack_key(), dtype, getattr(data, "shape", None)
        try:
            site = self._known.get(key)
        except TypeError:  # some library has lists for shapes
            key, site = (key[0], dtype, str(key[2])), None
        if site is None:
            site = self._early_site(key, self._stack_of(key[0]), data, has_shape=True)
        return site

    def with_object(self, args: tuple[Any, ...]) -> int:
        """An array that is pickled may have any shape, so the site has only its name."""
        if not (args and hasattr(args[0], "dtype")):
            return self.without_data(args)
        key = self._stack_key(), None, None
        site = self._known.get(key)
        if site is None:
            site = self._early_site(key, self._stack_of(key[0]), args[0], has_shape=False)
        return site

    def _early_site(self, key: Hashable, stack: _Stack, data: object, *, has_shape: bool) -> int:
        """The site of one of the first calls with this key."""
        unnamed = self._unnamed.get(key)
        if unnamed is None:
            if stack.shapes >= _MOST_SHAPES:
                return self._plain_site(stack)
            stack.shapes += 1
            shape = shape_of(data) if has_shape else ""
            unnamed = self._unnamed[key] = self._sites.with_data((), shape)
            self._namings.setdefault(unnamed, _Naming(unnamed, shape))
        naming = self._namings.get(unnamed)
        if naming and naming.calls_left > 0 and stack.named_calls < _MOST_NAMED_CALLS:
            return self._named_site(naming, stack, data)
        self._known[key] = unnamed
        return unnamed

    def _named_site(self, naming: _Naming, stack: _Stack, data: object) -> int:
        naming.calls_left -= 1
        if not (naming.streak.is_settled and naming.streak.found == naming.finding(data)):
            stack.named_calls += 1
            naming.latest = self._sites.with_data([data], naming.shape)
            naming.streak.add(naming.finding(data))
        return naming.latest

    def _plain_site(self, stack: _Stack) -> int:
        if not stack.site:
            stack.site = self._sites.with_data()
        return stack.site

    def _stack_of(self, key: int) -> _Stack:
        stack = self._stacks.get(key)
        if stack is None:
            if len(self._stacks) + len(self._unnamed) > _MOST_KEYS:
                self.forget()
            codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
            stack = self._stacks[key] = _Stack(codes)
        return stack
