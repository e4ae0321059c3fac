"""The private names of JAX's compiler, and of the events that it reports."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax._src import compiler, config, monitoring
from jax._src.interpreters import mlir

from allranks.rank.probes.jax.private.versions import GPU_PLATFORMS
from allranks.rank.probes.patching import Patches

_SHARE, _LEVEL = "xla_gpu_shard_autotuning", "xla_gpu_autotune_level"


class Compilation(NamedTuple):
    """One request to XLA, which the persistent cache could not answer."""

    compile: Callable[..., Any]
    backend: Any
    module: Any
    devices: Any
    options: Any
    callbacks: Sequence[Any]

    def run(self) -> Any:
        return self.compile(*self[1:])

    @property
    def shares_tuning(self) -> bool:
        """Whether XLA will wait for the other processes of this program, if it finds anything to tune."""
        flags = dict(re.findall(r"--(\w+)=(\S+)", os.environ.get("XLA_FLAGS", "")))
        flags.update(self.options.env_option_overrides)
        is_off = any(str(flags.get(name)).lower() in ("false", "0") for name in (_SHARE, _LEVEL))
        return self.backend.platform in GPU_PLATFORMS and not is_off

    def lone_copy(self) -> Callable[[], Any]:
        """A function that compiles the same without the other processes, even while `run` is at work in a thread.

        The module is copied now, which costs little beside compiling it. Later that thread may be using its context.
        """
        bytecode, options = mlir.module_to_bytecode(self.module), copy.deepcopy(self.options)
        options.env_option_overrides = [*options.env_option_overrides, (_SHARE, False)]

        def compile_a_copy() -> Any:
            with mlir.make_ir_context():  # two threads must not share one
                return self._replace(module=mlir.ir.Module.parse(bytecode), options=options).run()

        return compile_a_copy


def module_text(module: Any) -> str:
    """A lowered program without source locations, which XLA's exchange ignores too."""
    return str(module.operation.get_asm(enable_debug_info=False))


def one_process_compiles_for_all() -> bool:
    return bool(config.share_binary_between_hosts.value)


def hook_requests(patches: Patches, request: Callable[[Any, Sequence[Any], Callable[[], Any]], Any]) -> None:
    """Send each request for an executable to `request(module, devices, proceed)`.

    That must return `proceed()`, which asks the persistent cache and then XLA.
    """
    signature = inspect.signature(compiler.compile_or_get_cached)

    def compile_or_get_cached(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        # jax 0.12.2 has only the second. Under the old pmap, that need not hold the other processes' devices.
        devices = given["devices"].flat if "devices" in given else given["executable_devices"]
        return request(given["computation"], list(devices), functools.partial(original, *args, **kwargs))

    original = patches.wrap(compiler, "compile_or_get_cached", compile_or_get_cached)


def hook_compilations(patches: Patches, run: Callable[[Compilation], Any]) -> None:
    """Send each compilation that reaches XLA to `run`, which must return an executable for it."""

    def backend_compile_and_load(
        backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any
    ) -> Any:
        return run(Compilation(original, backend, module, executable_devices, options, host_callbacks))

    original = patches.wrap(compiler, "backend_compile_and_load", backend_compile_and_load)


def unregister_listeners(start: object, end: object) -> None:
    monitoring._scalar_listeners.remove(start)
    monitoring._event_time_span_listeners.remove(end)
