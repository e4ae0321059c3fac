"""The private names with which to get at a launch's jaxpr and to run it again, in all versions of JAX."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import jax

from allranks.rank.probes.jax.arguments import leaves_in_progress
from allranks.rank.probes.jax.private import refs
from allranks.rank.probes.jax.private.imports import jax_module
from allranks.rank.probes.patching import Patches

# Not from jax.extend, whose import adds options to JAX. That makes it compile all of the user's functions again.
Literal = jax_module("core").Literal
_api = jax_module("api")
_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_argument_names: weakref.WeakKeyDictionary[Any, Sequence[str]] = weakref.WeakKeyDictionary()  # by jaxpr


class JaxprCall(NamedTuple):
    """A call of a jitted function, once its arguments are flat and its trace is known. It holds no refs."""

    jaxpr: Any
    name: str
    arguments: tuple[Any, ...]
    argument_names: Sequence[str]
    overwritten: Mapping[int, Any]  # by the id of an argument that the call has changed: a copy from before
    outputs: Sequence[int]  # for each result, its position among those of `jaxpr`


def _learn_names(jaxpr: Any) -> None:
    """Keep the user's names for the arguments of the call in progress. It is described only later, if at all."""
    if jaxpr not in _argument_names:
        _argument_names[jaxpr] = [leaf.path for leaf in leaves_in_progress()]


def _describe(parameters: Mapping[str, Any], arguments: Sequence[Any], overwritten: Mapping[int, Any]) -> JaxprCall:
    jaxpr = parameters["jaxpr"]
    body = opened(jaxpr)[0]
    names = _argument_names.get(jaxpr, ())
    if len(names) != len(arguments):
        names = body.debug_info.arg_names or ()
    outputs: Sequence[int] = range(len(body.outvars))
    if refs.are_used(jaxpr):
        jaxpr, arguments, outputs = refs.discharged(jaxpr, arguments, refs.written(jaxpr, arguments))
    return JaxprCall(jaxpr, parameters["name"], tuple(arguments), names, overwritten, outputs)


class _Described(BaseException):
    """Ends a call that was made only to learn its `JaxprCall`."""


class JitHooks:
    """Tells of the results of each jitted call, on both dispatch paths. Nothing is donated while `is_wanted()`.

    The refs that a call writes count among its results. `on_results` also gets a function that describes the call,
    which on the C++ path takes a while.
    """

    def __init__(
        self, on_results: Callable[[str, Sequence[Any], Callable[[], JaxprCall]], None], is_wanted: Callable[[], bool]
    ) -> None:
        self._on_results, self._is_wanted = on_results, is_wanted
        self._only_describe = False
        self._fast_path = Patches()
        self.is_calling = False
        self.fast_keys: set[int] = set()  # the executables that C++ dispatch may keep, by `Executable.key`

    def install(self, patches: Patches) -> None:
        def call(*arguments: Any, **parameters: Any) -> Any:
            if self._only_describe:
                raise _Described(_describe(parameters, arguments, {}))
            if not self._is_wanted():
                return original(*arguments, **parameters)
            _learn_names(parameters["jaxpr"])
            written = refs.written(parameters["jaxpr"], arguments)
            self.is_calling = True
            try:
                overwritten = refs.copies(written)
                outcome = original(*arguments, **parameters | {"donated_invars": (False,) * len(arguments)})
            finally:
                self.is_calling = False
            results, compiled, *_ = outcome
            if hasattr(_api, "_post_hook_state"):
                self.fast_keys.add(id(compiled.xla_executable))
            self._on_results(
                parameters["name"], [*results, *written], lambda: _describe(parameters, arguments, overwritten)
            )
            return outcome

        original = patches.wrap(jax_module("pjit"), "_pjit_call_impl_python", call)
        patches.on_undo(self._fast_path.undo)

    def watch_fast_path(self, wanted: bool) -> None:
        """See this thread's calls from C++ dispatch, or stop. It takes the hook of jax_debug_nans away from JAX."""
        self._fast_path.undo()
        self.fast_keys.clear()
        if wanted and hasattr(_api, "_post_hook_state"):  # from 0.8 on
            inert = SimpleNamespace(set_global=lambda hook: None, set_local=lambda hook: None)
            state = self._fast_path.set(_api, "_post_hook_state", inert)
            previous = state.swap_local(self._after_fast_call)
            self._fast_path.on_undo(lambda: state.set_local(previous))

    def _after_fast_call(self, function: Any, args: Any, kwargs: Any, output: Any) -> None:
        def describe() -> JaxprCall:
            self._only_describe = True
            try:
                function._cache_miss(*args, **kwargs)
            except _Described as described:
                return cast("JaxprCall", described.args[0])
            finally:
                self._only_describe = False
            raise RuntimeError("JAX made the call again past our hook")

        if self._is_wanted():
            self._on_results(getattr(function, "__name__", "?"), jax.tree.leaves(output), describe)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The equations and variables, and the values of the constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def evaluate(jaxpr: Any, *arguments: Any) -> list[Any]:
    return list(jax.core.eval_jaxpr(*opened(jaxpr), *arguments))


def source_file(jaxpr: Any) -> str:
    """The file of the function that was traced."""
    return str(opened(jaxpr)[0].debug_info.func_filename or "")


def function_name(jaxpr: Any) -> str:
    return str(opened(jaxpr)[0].debug_info.func_name)


def definition(jaxpr: Any) -> tuple[str, int, str] | None:
    """The file, first line and name of the function that was traced."""
    line = opened(jaxpr)[0].debug_info.func_lineno
    if not line:
        return None
    return source_file(jaxpr), line, function_name(jaxpr)


def called_jaxpr(equation: Any) -> Any:
    """The function that an equation merely calls. None for any other equation."""
    if equation.primitive.name not in _CALLS:
        return None
    return next(equation.params[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in equation.params)


def bind(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Run an equation's primitive on these operands."""
    primitive, functions = equation.primitive, ()
    parameters = primitive.get_bind_params(equation.params)
    if isinstance(parameters, tuple):  # before 0.10
        functions, parameters = parameters
    with equation.ctx.manager:
        results = primitive.bind(*functions, *operands, **parameters)
    if primitive.multiple_results:
        return list(results)
    return [results]


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of the operands are constants, and how many are carried."""
    if "ft_in" not in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carried, _ = equation.params["ft_in"].update(equation.invars).unpack()
    return len(list(constants)), len(list(carried))


def shard_map_like(equation: Any, body: Callable[..., Sequence[Any]], extra: int = 0) -> Any:
    """The equation's map around another body. Called outside `jit`, it runs that body operation by operation.

    The body has `extra` further operands and results, which are the same on all devices.
    """
    parameters = equation.params
    options = {name: parameters[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    for name in ("in_specs", "out_specs"):
        options[name] = (*options[name], *[jax.P()] * extra)
    return jax.shard_map(lambda *operands: tuple(body(*operands)), axis_names=set(mapped_axes(equation)), **options)


def mapped_axes(equation: Any) -> dict[Any, int]:
    """The sizes of the mesh's axes that a shard_map splits, in the mesh's order."""
    parameters = equation.params
    axes = parameters.get("newly_manual_axes") or parameters["manual_axes"]
    return {name: size for name, size in parameters["mesh"].shape.items() if name in axes}


def inner_jaxprs(equation: Any) -> list[Any]:
    """Those of what an equation calls, repeats or chooses from."""
    return list(jax_module("core").jaxprs_in_params(equation.params))


def primitives_in(jaxpr: Any) -> set[str]:
    """The names of all its operations, at any depth."""
    names = set()
    for equation in opened(jaxpr)[0].eqns:
        names.add(equation.primitive.name)
        for inner in inner_jaxprs(equation):
            names |= primitives_in(inner)
    return names


def cut_down(jaxpr: Any, output: int) -> Any:
    """The part of a jaxpr that leads to one of its outputs. It takes the same inputs."""
    body, constants = opened(jaxpr)
    is_used = [position == output for position in range(len(body.outvars))]
    if body is jaxpr:
        return jax_module("interpreters.partial_eval").dce_jaxpr(body, is_used, instantiate=True)[0]
    part, _, _ = jax_module("interpreters.partial_eval").dce_jaxpr_consts(body, is_used, instantiate=True)
    return type(jaxpr)(part, constants)


def traced_like(jaxpr: Any, function: Callable[..., Sequence[Any]]) -> Any:
    """The jaxpr of a function that takes the place of this one, with its names for arguments and results."""
    traced = jax.make_jaxpr(function)(*jaxpr.in_avals)
    body = opened(traced)[0]
    renamed = body.replace(debug_info=opened(jaxpr)[0].debug_info)
    if body is traced:
        return renamed
    return traced.replace(jaxpr=renamed)


def concrete(value: Any) -> Any:
    """Within such a body, the array that has each device's value along its first axis."""
    if isinstance(value, jax.core.Tracer):
        return value.val
    return value


def under_transformations(value: Any) -> Any:
    """Outside `jit`, the array that a value of `grad`, `vmap` or `shard_map` stands for; else None."""
    while isinstance(value, jax.core.Tracer):
        value = getattr(value, "primal" if hasattr(value, "primal") else "val", None)
    return value


def untransformed() -> AbstractContextManager[None]:
    """Within it, operations run at once, whatever transformation is under way."""
    return cast("AbstractContextManager[None]", jax_module("core").eval_context())


def stack_of(equation: Any) -> list[tuple[str, int, str, int]]:
    """Where it was traced, innermost first: file, line, function, and the instruction within the function."""
    trace = equation.source_info.traceback
    if not trace:
        return []
    places = []
    for code, at in zip(*trace.raw_frames()):
        places.append((code.co_filename, trace.code_addr2line(code, at), code.co_qualname, at))
    return places
