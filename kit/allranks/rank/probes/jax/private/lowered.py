"""Programs and kernels as JAX handed them to the compiler."""

from __future__ import annotations

import weakref
from typing import Any

from allranks.rank.probes.jax.private.executables import Executable, canonical_lines
from allranks.rank.probes.jax.private.imports import jax_module, jaxlib
from allranks.rank.probes.patching import Patches
from allranks.verbose import tolerate

_modules: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # StableHLO, by what was compiled from it


def install(patches: Patches) -> None:
    """Keep each lowered program for as long as its executable lives, which does not know its source."""

    def from_hlo(name: str, module: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(name, module, *args, **kwargs)
        with tolerate("keep a lowered program", TypeError):
            _modules[compiled] = module
        return compiled

    pxla = jax_module("interpreters.pxla")
    original = patches.wrap(pxla.UnloadedMeshExecutable, "from_hlo", from_hlo)
    patches.on_undo(_modules.clear)


def program_lines(executable: Executable) -> list[str]:
    """Its instructions before compilation, without names and source locations. Empty if it was deserialised."""
    wanted = executable.owner.xla_executable
    with tolerate("read a lowered program", Exception):
        for reference in _modules.keyrefs():
            compiled = reference()
            if compiled is not None and compiled.xla_executable is wanted:
                return canonical_lines(_as_hlo(_modules[compiled]))
    return []


def kernel_text(code: bytes) -> str:
    """A kernel's MLIR, without the source locations, which may differ between ranks. Empty if unreadable."""
    with tolerate("read a kernel", Exception):
        mlir = jax_module("interpreters.mlir")
        with mlir.make_ir_context() as context:
            context.allow_unregistered_dialects = True
            libraries = jax_module("lib")
            libraries.tpu.register_dialect(context)
            libraries.mosaic_gpu_dialect.register_dialect(context)
            return str(mlir.ir.Module.parse(code).operation.get_asm(enable_debug_info=False))
    return ""


def _as_hlo(module: Any) -> Any:
    bytecode = jax_module("interpreters.mlir").module_to_bytecode(module)
    computation = jaxlib().mlir.mlir_module_to_xla_computation(bytecode)
    return computation.get_hlo_module()
