"""Keep JAX's C++ dispatch for traced programs. Its Python path costs about 20 us an array on every launch.

C++ dispatch offers no hook, but it calls back into Python in two places. It hands over an argument whose layout
is wrong, just before the launch, and it rebuilds custom pytree nodes among the results, just after.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from threading import get_ident

import jax

from allranks.rank.probes.jax.launches import NAMED_OPERANDS, Launches
from allranks.rank.probes.jax.private import dispatching
from allranks.rank.probes.jax.private.dispatching import Dispatch, LayoutHook
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.patching import Patches


class _Hooks:
    """The callbacks of one entry in the dispatch cache.

    That of the last argument records the launch. Those of earlier ones only collect them, to be named or compared.
    """

    def __init__(self, launches: Launches, program: Program, dispatch: Dispatch) -> None:
        self._launches, self._program, self._tree = launches, program, dispatch.output_tree
        shapes = {position: result.shape for position, result in enumerate(dispatch.output_types)}
        self._watched = program.witnesses.choose(shapes)
        self._last_index = len(dispatch.layouts) - 1
        self._names_operands = len(dispatch.layouts) <= NAMED_OPERANDS
        self._inputs: dict[int, dict[int, object]] = {}  # by thread and index: the arguments before the last

    def layouts(self) -> list[LayoutHook | None]:
        earlier: list[LayoutHook | None] = [None] * self._last_index
        for index in range(self._last_index):
            if self._names_operands or index in self._program.watched:
                earlier[index] = LayoutHook(functools.partial(self._earlier, index))
        return [*earlier, LayoutHook(self._last)]

    def _earlier(self, index: int, argument: object) -> None:
        self._inputs.setdefault(get_ident(), {})[index] = argument

    def _last(self, argument: object) -> None:
        inputs = self._inputs.pop(get_ident(), {})
        inputs[self._last_index] = argument
        named = self._names_operands and self._launches.wants_names(self._program)
        self._launches.before(self._program, tuple(inputs.values()) if named else (), inputs)

    def finish(self, results: Sequence[object]) -> object:
        self._launches.after(self._program, results, results[self._watched])
        return self._tree.unflatten(results)


class _Results:
    """A pytree node around all results. Rebuilding it calls `_Hooks.finish`."""

    def __init__(self, hooks: _Hooks, count: int) -> None:
        self.hooks, self.leaves = hooks, [0] * count


jax.tree_util.register_pytree_node(_Results, lambda node: (node.leaves, node.hooks), _Hooks.finish)


def install(patches: Patches, launches: Launches, *, keep_fast: bool) -> None:
    def is_traced(key: int) -> bool:
        return launches.stays_in_python(key) or launches.programs.get(key, True) is not None

    def rewrite(key: int, dispatch: Dispatch) -> Dispatch | None:
        program = launches.programs.get(key)
        hookable = dispatch.layouts and dispatch.output_types and all(layout is None for layout in dispatch.layouts)
        if not (keep_fast and program and hookable) or launches.stays_in_python(key):
            return None
        hooks = _Hooks(launches, program, dispatch)
        tree = dispatching.dispatch_tree(_Results(hooks, len(dispatch.output_types)))
        return Dispatch(tree, dispatch.output_types, hooks.layouts())

    if keep_fast:
        dispatching.hook_layouts(patches)
    dispatching.hook_cpp_dispatch(patches, is_traced, rewrite)
    dispatching.forget_dispatch()
