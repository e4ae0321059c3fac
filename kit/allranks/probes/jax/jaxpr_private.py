"""The private names that `--nans` needs to get at a launch's jaxpr and to run it, in all versions of JAX."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from allranks.probes.patching import Patches

_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}


class JitLaunch(NamedTuple):
    """A call of a jitted function, once its arguments are flat and its trace is known."""

    jaxpr: Any
    arguments: tuple[Any, ...]
    name: str
    donated: tuple[bool, ...]
    run: Callable[[tuple[bool, ...]], tuple[Sequence[Any], int]]  # with these donations: results and `Executable.key`


def hook_jit(patches: Patches, on_launch: Callable[[JitLaunch], None], is_wanted: Callable[[], bool]) -> None:
    """`on_launch` must call `run` once."""

    def call(*arguments: Any, **parameters: Any) -> Any:
        if not is_wanted():
            return original(*arguments, **parameters)
        outcomes = []

        def run(donated: tuple[bool, ...]) -> tuple[Sequence[Any], int]:
            outcomes.append(original(*arguments, **parameters | {"donated_invars": donated}))
            results, compiled, *_ = outcomes[0]
            return results, id(compiled.xla_executable)

        on_launch(JitLaunch(parameters["jaxpr"], arguments, parameters["name"], parameters["donated_invars"], run))
        return outcomes[0]

    original = patches.wrap(importlib.import_module("jax._src.pjit"), "_pjit_call_impl_python", call)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The equations and variables, and the values of the constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def evaluate(jaxpr: Any, *arguments: Any) -> list[Any]:
    return list(jax.core.eval_jaxpr(*opened(jaxpr), *arguments))


def argument_names(jaxpr: Any) -> Sequence[str]:
    return opened(jaxpr)[0].debug_info.arg_names or ()


def source_file(jaxpr: Any) -> str:
    """Of the function that was traced."""
    return str(opened(jaxpr)[0].debug_info.func_filename or "")


def function_name(jaxpr: Any) -> str:
    return str(opened(jaxpr)[0].debug_info.func_name)


def called_jaxpr(equation: Any) -> Any:
    """None unless the equation merely calls a function."""
    if equation.primitive.name not in _CALLS:
        return None
    return next(equation.params[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in equation.params)


def bind(equation: Any, operands: Sequence[Any]) -> list[Any]:
    primitive, functions = equation.primitive, ()
    parameters = primitive.get_bind_params(equation.params)
    if isinstance(parameters, tuple):  # before 0.10
        functions, parameters = parameters
    with equation.ctx.manager:
        results = primitive.bind(*functions, *operands, **parameters)
    return list(results) if primitive.multiple_results else [results]


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of the operands are constants, and how many are carried."""
    if "ft_in" not in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carried, _ = equation.params["ft_in"].update(equation.invars).unpack()
    return len(list(constants)), len(list(carried))


def shard_map_like(equation: Any, body: Callable[..., Sequence[Any]]) -> Any:
    """The equation's map around another body. Called outside `jit`, it runs that body operation by operation."""
    parameters = equation.params
    options = {name: parameters[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    axes = parameters.get("newly_manual_axes") or parameters["manual_axes"]
    return jax.shard_map(lambda *operands: tuple(body(*operands)), axis_names=set(axes), **options)


def concrete(value: Any) -> Any:
    """Within such a body, the array that has each device's value along its first axis."""
    return value.val if isinstance(value, jax.core.Tracer) else value


def stack_of(equation: Any) -> list[tuple[str, int, str, int]]:
    """Where it was traced, innermost first: file, line, function, and the instruction within the function."""
    trace = equation.source_info.traceback
    frames = zip(*trace.raw_frames()) if trace else ()
    return [(code.co_filename, trace.code_addr2line(code, at), code.co_qualname, at) for code, at in frames]
