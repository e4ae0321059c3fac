"""What a program's jaxpr says about its function. An executable does not know its jaxpr."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.imports import jax_module
from allranks.rank.probes.jax.private.keys import keys_among
from allranks.rank.probes.patching import Patches
from allranks.verbose import tolerate


class JittedFunction(NamedTuple):
    source: str = ""  # such as "update at train.py:4"
    result_paths: tuple[str, ...] = ()  # such as "result[1]['loss']"
    keys: frozenset[int] | None = None  # the random keys among the inputs that the program uses
    jaxpr: Callable[[], Any] = lambda: None  # a weak reference, or the executable would keep its own cache key alive
    constants: int = 0  # arrays that it closes over, and that JAX passes ahead of the arguments


_functions: ByArray[JittedFunction] = ByArray()  # by the set of kept arguments, which JAX hands on to the executable


def install(patches: Patches) -> None:
    """Read each program's jaxpr as JAX drops its unused arguments."""

    def prune(*args: Any, **kwargs: Any) -> Any:
        pruned = original(*args, **kwargs)
        with tolerate("read a program's jaxpr", Exception):
            closed, _, kept = pruned
            jaxpr = getattr(closed, "jaxpr", closed)
            info = jaxpr.debug_info
            paths = tuple(info.result_paths or ())
            _functions[kept] = JittedFunction(info.func_src_info, paths, keys_among(jaxpr), weakref.ref(closed))
        return pruned

    def hoist(*args: Any, **kwargs: Any) -> Any:
        hoisted = original_hoist(*args, **kwargs)
        with tolerate("follow a program's constants", Exception):
            count, function = len(hoisted[0]), _functions.get(args[5])
            if count and function:
                keys = frozenset(position + count for position in function.keys or ())
                _functions[hoisted[5]] = function._replace(keys=keys, constants=count)
        return hoisted

    pxla = jax_module("interpreters.pxla")
    if hasattr(pxla, "hoist_constants_as_args"):
        original_hoist = patches.wrap(pxla, "hoist_constants_as_args", hoist)
    if hasattr(pxla, "_dce_jaxpr"):
        original = patches.wrap(pxla, "_dce_jaxpr", prune)


def replace_jaxprs(patches: Patches, change: Callable[[Any], Any]) -> None:
    """Have JAX compile what `change` makes of each program's jaxpr. Its arguments and results must keep their types."""
    changed: ByArray[Any] = ByArray()

    def prune(*args: Any, **kwargs: Any) -> Any:
        closed, *rest = original(*args, **kwargs)
        if changed.get(closed) is None:
            changed[closed] = change(closed)
        return changed.get(closed), *rest

    original = patches.wrap(jax_module("interpreters.pxla"), "_dce_jaxpr", prune)


def keep_jaxprs_ahead_of_time(patches: Patches) -> None:
    """Have what `lower` and `compile` return hold its jaxpr. JAX drops that with the function, such as a partial."""

    def lower(*args: Any, **kwargs: Any) -> Any:
        lowered = original_lower(*args, **kwargs)
        with tolerate("keep a program's jaxpr", Exception):
            if function := _functions.get(lowered._lowering.compile_args.get("kept_var_idx")):
                lowered._allranks_jaxpr = function.jaxpr()
        return lowered

    def compile_lowered(lowered: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original_compile(lowered, *args, **kwargs)
        compiled._allranks_jaxpr = getattr(lowered, "_allranks_jaxpr", None)
        return compiled

    stages = jax_module("stages")
    original_lower = patches.wrap(stages.Traced, "lower", lower)
    original_compile = patches.wrap(stages.Lowered, "compile", compile_lowered)


def function_of(executable: Executable) -> JittedFunction:
    """Empty if we did not see the program lowered, as when it was deserialised."""
    return _functions.get(executable.owner.kept_var_idx) or JittedFunction()
