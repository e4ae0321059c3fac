"""Keep JAX's C++ dispatch for traced programs. Its Python path costs about 20 us an array on every launch.

C++ dispatch offers no hook, but it calls back into Python in two places. It hands over an argument whose layout
is wrong, just before the launch, and it rebuilds custom pytree nodes among the results, just after.
A change in jaxlib could end either without any error, so both are tried once before they are relied on.
"""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from threading import get_ident

import jax

from allranks.rank.probes.jax.launches import Launches
from allranks.rank.probes.jax.observers import Follower
from allranks.rank.probes.jax.private import dispatching
from allranks.rank.probes.jax.private.dispatching import Dispatch, LayoutHook
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.patching import Patches
from allranks.verbose import logger, tolerate

_Finish = Callable[[Sequence[object]], object]


class _Hooks:
    """The callbacks of one entry in the dispatch cache.

    That of the last argument records the launch. Those of earlier ones only collect them, to be named or compared.
    """

    def __init__(self, launches: Launches, program: Program, dispatch: Dispatch) -> None:
        self._launches, self._program, self._tree = launches, program, dispatch.output_tree
        self._watched = program.witnesses.position or 0  # it was chosen at the launch from Python, just now
        self._last_index = len(dispatch.layouts) - 1
        self._inputs: dict[int, dict[int, object]] = {}  # by thread and index: the arguments before the last

    def layouts(self) -> list[LayoutHook | None]:
        program = self._program
        wanted: Iterable[int] = (*program.watched, *program.shown)
        if program.names_operands:
            wanted = range(self._last_index)
        earlier: list[LayoutHook | None] = [None] * self._last_index
        for index in wanted:
            if index < self._last_index:
                earlier[index] = LayoutHook(functools.partial(self._earlier, index))
        return [*earlier, LayoutHook(self._last)]

    def _earlier(self, index: int, argument: object) -> None:
        self._inputs.setdefault(get_ident(), {})[index] = argument

    def _last(self, argument: object) -> None:
        inputs = self._inputs.pop(get_ident(), {})
        inputs[self._last_index] = argument
        self._launches.before(self._program, inputs)

    def finish(self, results: Sequence[object]) -> object:
        self._launches.after(self._program, results, results[self._watched])
        return self._tree.unflatten(results)


class _FollowerHooks:
    """Shows a `Follower` each launch, after any `_Hooks` that the dispatch has already."""

    def __init__(self, follower: Follower, dispatch: Dispatch) -> None:
        self._follower, self._tree = follower, dispatch.output_tree
        self._others: Sequence[LayoutHook | None] = dispatch.layouts
        self._inputs: dict[int, list[object]] = {}  # by thread

    def layouts(self) -> list[LayoutHook | None]:
        return [LayoutHook(functools.partial(self._take, index)) for index in range(len(self._others))]

    def _take(self, index: int, argument: object) -> None:
        if other := self._others[index]:
            other.callback(argument)
        thread = get_ident()
        if index == 0:
            self._inputs[thread] = []
        self._inputs[thread].append(argument)
        if index == len(self._others) - 1:
            self._follower.before(self._inputs.pop(thread))

    def finish(self, results: Sequence[object]) -> object:
        tree = self._tree.unflatten(results)
        self._follower.after(results)
        return tree


class _Trial:
    """Takes the place of `_Hooks` at the launch of an empty program, and notes what is called."""

    def __init__(self) -> None:
        self.calls: list[str] = []

    def layouts(self) -> list[LayoutHook | None]:
        return [LayoutHook(lambda argument: self.calls.append("before"))]

    def finish(self, results: Sequence[object]) -> None:
        self.calls.append("after")


class _Results:
    """A pytree node around all results. Rebuilding it calls `finish` with them."""

    def __init__(self, finish: _Finish, count: int) -> None:
        self.finish, self.leaves = finish, [0] * count


# `operator.call` adds no frame of Python's to a launch.
jax.tree_util.register_pytree_node(_Results, lambda node: (node.leaves, node.finish), operator.call)


def _with_hooks(hooks: _Hooks | _FollowerHooks | _Trial, dispatch: Dispatch) -> Dispatch:
    return dispatch.changed(_Results(hooks.finish, len(dispatch.output_types)), hooks.layouts())


class FastPath:
    """Decides, for each program that C++ dispatch is about to keep, between hooks and Python dispatch."""

    def __init__(self, launches: Launches) -> None:
        self._launches = launches
        self._may_hook: bool | None = None  # until the first program, by which time the backend is up

    def install(self, patches: Patches) -> None:
        if os.environ.get("ALLRANKS_DISPATCH") == "python":
            self._may_hook = False
        else:
            dispatching.hook_layouts(patches)
        dispatching.hook_cpp_dispatch(patches, self._is_traced, self._rewrite)
        dispatching.forget_dispatch()

    def _is_traced(self, key: int) -> bool:
        """All are, but those that are known to communicate nothing."""
        programs = self._launches.programs
        if key not in programs or programs[key] is not None:
            return True
        return self._launches.stays_in_python(key) or self._launches.follower(key) is not None

    def _rewrite(self, dispatch: Dispatch) -> Dispatch | None:
        program = self._launches.programs.get(dispatch.key)
        follower = self._launches.follower(dispatch.key)
        if not (program or follower) or self._launches.stays_in_python(dispatch.key):
            return None
        if not _has_room_for_hooks(dispatch):
            return None
        if self._may_hook is None:
            self._may_hook = _hooks_are_reached(dispatch)
        if not self._may_hook:
            return None
        if program:
            dispatch = _with_hooks(_Hooks(self._launches, program, dispatch), dispatch)
        if follower:
            dispatch = _with_hooks(_FollowerHooks(follower, dispatch), dispatch)
        return dispatch


def _has_room_for_hooks(dispatch: Dispatch) -> bool:
    """Whether it has arguments and results, and no argument needs a layout of its own."""
    if not dispatch.layouts or not dispatch.output_types:
        return False
    return all(layout is None for layout in dispatch.layouts)


def _hooks_are_reached(like: Dispatch) -> bool:
    """Whether a launch from C++ dispatch calls each of the two hooks once, and in order."""
    trial = _Trial()
    with tolerate("try the hooks in JAX's C++ dispatch", Exception):  # an unknown jaxlib may fail in any way
        dispatching.trial_launch(like, functools.partial(_with_hooks, trial))
        if trial.calls == ["before", "after"]:
            return True
    logger.debug("JAX's C++ dispatch does not call our hooks, so launches take its slower Python dispatch")
    return False
