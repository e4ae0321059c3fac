"""Hooks into the two ways in which JAX launches a program, from Python and from C++, and the state they keep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.imports import jax_module, jaxlib
from allranks.rank.probes.patching import Patches


def hook_python_dispatch(patches: Patches, launch: Callable[[Executable, Any, tuple[Any, ...]], Any]) -> None:
    """`launch(executable, call, arguments)` must return `call(executable.owner, *arguments)`."""

    def call(owner: Any, *arguments: Any) -> Any:
        return launch(Executable(owner, id(owner.xla_executable)), original, arguments)

    original = patches.wrap(jax_module("interpreters.pxla").ExecuteReplicated, "__call__", call)


class Dispatch(NamedTuple):
    """What C++ dispatch keeps for a program, as far as we change it."""

    output_tree: Any
    output_types: Sequence[Any]
    layouts: Sequence[Any]  # one for each argument that the program uses


def hook_cpp_dispatch(
    patches: Patches, is_traced: Callable[[int], bool], rewrite: Callable[[int, Dispatch], Dispatch | None]
) -> None:
    """Programs are named by `Executable.key`. Where `rewrite` gives None, the program takes the Python path."""

    def fastpath_data(*fields: Any) -> Any:
        data = original(*fields)
        if not is_traced(id(data.xla_executable)):
            return data
        dispatch = Dispatch(data.out_pytree_def, data.out_avals, data.in_device_local_layouts)
        new = rewrite(id(data.xla_executable), dispatch)
        if new is None:
            return None
        return data._replace(out_pytree_def=new.output_tree, in_device_local_layouts=new.layouts)

    def pmap_data(**fields: Any) -> Any:
        return None if is_traced(id(fields["xla_executable"])) else original_for_pmap(**fields)

    original = patches.wrap(jax_module("interpreters.pxla"), "MeshExecutableFastpathData", fastpath_data)
    if hasattr(jax_module("api"), "_PmapFastpathData"):
        original_for_pmap = patches.wrap(jax_module("api"), "_PmapFastpathData", pmap_data)


class LayoutHook:
    """A stand-in for an argument's layout. No array has it, so C++ dispatch hands the argument to Python."""

    foreign_layout: Any = None

    def __init__(self, callback: Callable[[object], None]) -> None:
        self.callback = callback

    def _to_xla_layout(self, dtype: Any) -> Any:
        return self.foreign_layout


def hook_layouts(patches: Patches) -> None:
    array_type = jax_module("array").ArrayImpl
    LayoutHook.foreign_layout = jax_module("lib").xla_client.Layout(tuple(range(33)))

    def shard_args(shardings: Any, layouts: Any, copies: Any, arguments: Any, *rest: Any, **options: Any) -> Any:
        if len(layouts) != 1 or type(layouts[0]) is not LayoutHook:
            return original(shardings, layouts, copies, arguments, *rest, **options)
        argument = arguments[0]
        # C++ would pass a committed array as it is.
        if type(argument) is array_type and argument._committed:
            placed = arguments
        else:
            placed = original(shardings, [None], copies, arguments, *rest, **options)
        layouts[0].callback(argument)
        return placed

    original = patches.wrap(jax_module("interpreters.pxla"), "shard_args", shard_args)


def dispatch_tree(value: Any) -> Any:
    return jax_module("tree_util").dispatch_registry.flatten(value, None)[1]


def forget_dispatch() -> None:
    """Make every jitted function ask Python once more how to launch. Nothing is compiled again."""
    jaxlib().PjitFunctionCache.clear_all()


def effect_tokens() -> list[Any]:
    """Arrays that become ready when this thread's programs with ordered effects have run."""
    return [token._buf for token in jax_module("dispatch").runtime_tokens.current_tokens.values()]


def forget_effects() -> None:
    """Otherwise the next program would raise a cancelled one's error again."""
    jax_module("dispatch").runtime_tokens.clear()
