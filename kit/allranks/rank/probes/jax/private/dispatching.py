"""Hooks into the two ways in which JAX launches a program, from Python and from C++, and the state they keep."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from allranks.arrays import unseen
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.imports import jax_module, jaxlib
from allranks.rank.probes.patching import Patches

_NOTHING = """
module @allranks_trial {{
  func.func @main({arguments}) -> tensor<0xi1> {{
    %nothing = stablehlo.constant dense<> : tensor<0xi1>
    return %nothing : tensor<0xi1>
  }}
}}
"""


def hook_python_dispatch(patches: Patches, launch: Callable[[Executable, Any, tuple[Any, ...]], Any]) -> None:
    """Send all launches from Python to `launch(executable, call, arguments)`.

    That must return `call(executable.owner, *arguments)`.
    """

    def call(owner: Any, *arguments: Any) -> Any:
        return launch(Executable(owner, id(owner.xla_executable)), original, arguments)

    original = patches.wrap(jax_module("interpreters.pxla").ExecuteReplicated, "__call__", call)


def launch_unseen(compiled: Any, arguments: Sequence[Any]) -> list[Any]:
    """Launch what `jit(...).lower(...).compile()` has given, past all hooks. Arguments and results are flat."""
    owner = compiled._executable.unsafe_call
    return list(inspect.unwrap(type(owner).__call__)(owner, *compiled._params.const_args, *arguments))


def constants_of(lowered: Any) -> list[Any]:
    """The arrays that a lowered function has closed over, and that its program takes ahead of the arguments."""
    return list(lowered._lowering.const_args)


class Dispatch(NamedTuple):
    """What C++ dispatch keeps for a program."""

    data: Any

    @property
    def key(self) -> int:
        """As in `Executable`."""
        return id(self.data.xla_executable)

    @property
    def output_tree(self) -> Any:
        return self.data.out_pytree_def

    @property
    def output_types(self) -> Sequence[Any]:
        return list(self.data.out_avals)

    @property
    def layouts(self) -> Sequence[Any]:
        """One for each argument that the program uses."""
        return list(self.data.in_device_local_layouts)

    def changed(self, results: Any, layouts: Sequence[Any]) -> Dispatch:
        """A copy with these layouts, which puts the program's results into a pytree like `results`."""
        tree = jax_module("tree_util").dispatch_registry.flatten(results, None)[1]
        return Dispatch(self.data._replace(out_pytree_def=tree, in_device_local_layouts=layouts))


def hook_cpp_dispatch(
    patches: Patches, is_traced: Callable[[int], bool], rewrite: Callable[[Dispatch], Dispatch | None]
) -> None:
    """Have C++ dispatch keep what `rewrite` gives for the programs that are traced. With None, they stay in Python.

    `is_traced` takes an `Executable.key`.
    """

    def fastpath_data(*fields: Any) -> Any:
        dispatch = Dispatch(original(*fields))
        if not is_traced(dispatch.key):
            return dispatch.data
        rewritten = rewrite(dispatch)
        if rewritten is None:
            return None
        return rewritten.data

    def pmap_data(**fields: Any) -> Any:
        if is_traced(id(fields["xla_executable"])):
            return None
        return original_for_pmap(**fields)

    original = patches.wrap(jax_module("interpreters.pxla"), "MeshExecutableFastpathData", fastpath_data)
    if hasattr(jax_module("api"), "_PmapFastpathData"):
        original_for_pmap = patches.wrap(jax_module("api"), "_PmapFastpathData", pmap_data)


def trial_launch(like: Dispatch, rewrite: Callable[[Dispatch], Dispatch]) -> None:
    """Launch an empty program of one argument and one result from C++ dispatch, as `rewrite` has changed it.

    It runs on one of the local devices of `like`, and nothing waits for it. It has a dispatch cache of its own, and
    is neither traced nor lowered, so that JAX's caches, counters and events know nothing of it.
    """
    device = like.data.xla_executable.local_devices()[0]
    argument = unseen.compile_unseen(_NOTHING.format(arguments=""), device)([])
    pxla = jax_module("interpreters.pxla")
    data = like.data._replace(
        xla_executable=unseen.load_unseen(_NOTHING.format(arguments="%argument: tensor<0xi1>"), device),
        in_shardings=[argument.sharding],
        in_device_local_layouts=[None],
        kept_var_bitvec=[True],
        const_args=[],
        out_shardings=[argument.sharding],
        out_avals=[argument.aval],
        out_committed=[True],
    )
    rewritten = rewrite(Dispatch(data))

    def cache_miss(argument: object) -> object:
        return None, rewritten.data, False

    keys, registry = pxla.JitGlobalCppCacheKeys(), jax_module("tree_util").dispatch_registry
    function = jaxlib().pjit("allranks_trial", None, cache_miss, [], [], keys, registry, pxla.cc_shard_arg)
    function(argument)  # only fills the cache
    function(argument)


class LayoutHook:
    """A stand-in for an argument's layout. No array has it, so C++ dispatch hands the argument to Python."""

    foreign_layout: Any = None

    def __init__(self, callback: Callable[[object], None]) -> None:
        self.callback = callback

    def _to_xla_layout(self, dtype: Any) -> Any:
        return self.foreign_layout


def hook_layouts(patches: Patches) -> None:
    """Make a `LayoutHook` call its callback with the argument that C++ dispatch hands over."""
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


def stack_reader() -> Callable[[], Hashable]:
    """A function in C that gives the code and instruction of every frame as one key.

    That key is None while JAX keeps no tracebacks.
    """
    reader: Callable[[], Hashable] = jaxlib().Traceback.get_traceback
    return reader


def forget_dispatch() -> None:
    """Make every jitted function ask Python once more how to launch. Nothing is compiled again."""
    jaxlib().PjitFunctionCache.clear_all()


def effect_tokens() -> list[Any]:
    """Arrays that become ready when this thread's programs with ordered effects have run."""
    return [token._buf for token in jax_module("dispatch").runtime_tokens.current_tokens.values()]


def forget_effects() -> None:
    """Drop the tokens of ordered effects, or the next program would raise a cancelled one's error again."""
    jax_module("dispatch").runtime_tokens.clear()
