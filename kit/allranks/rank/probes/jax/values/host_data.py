"""Notice the global arrays that a program builds from each host's own data. JAX compares nothing there."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import jax

from allranks.arrays.leaves import is_jax_array, plain_array
from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.patching import Patches

_BUILDERS = ("make_array_from_process_local_data", "make_array_from_callback", "make_array_from_single_device_arrays")
_MULTIHOST = "jax.experimental.multihost_utils"


class HostData:
    """The set of those arrays. `on_array` is told of each new one."""

    def __init__(self, on_array: Callable[[Any], None]) -> None:
        self._on_array = on_array
        self._arrays: ByArray[bool] = ByArray()

    def __contains__(self, array: object) -> bool:
        return bool(self._arrays.get(plain_array(array)))

    def install(self, patches: Patches) -> None:
        hook_builders(patches, self._add)

    def _add(self, array: Any) -> None:
        if not array.is_fully_addressable:
            self._arrays[plain_array(array)] = True
            self._on_array(array)


def hook_builders(patches: Patches, on_array: Callable[[Any], None], *others: str) -> None:
    """Tell of each array that is built from host data, or by one of these `others` among JAX's functions."""

    def hook(module: object, name: str) -> None:
        def build(*arguments: Any, **options: Any) -> Any:
            tree = original(*arguments, **options)
            arrays = [tree] if is_jax_array(tree) else jax.tree.leaves(tree)
            for array in filter(is_jax_array, arrays):
                on_array(array)
            return tree

        original = patches.wrap(module, name, build)

    for name in (*_BUILDERS, *others):
        hook(jax, name)
    patches.on_import(_MULTIHOST, lambda: hook(sys.modules[_MULTIHOST], "host_local_array_to_global_array"))
