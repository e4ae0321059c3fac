"""Read tiny inputs that lie on the devices, such as a step count, before the launch donates them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from allranks.arrays import unseen
from allranks.rank.probes.jax.identity import ByArray
from allranks.verbose import tolerate

Snapshots = list[tuple[int, np.ndarray]]  # host copies of small inputs, each with its index

_MOST_PROGRAMS = 8  # one for each set of inputs that are ready together
_COPY = """
module @allranks_copy {{
  func.func @main({parameters}) -> ({types}) {{
    return {names} : {types}
  }}
}}
"""


class Copier:
    """Copies a program's tiny inputs on their device, by a launch of its own that nothing waits for.

    A fetch from an accelerator takes ten times as long, and the device stands idle meanwhile.
    """

    def __init__(self) -> None:
        self._seen: ByArray[bool] = ByArray()
        self._programs: dict[tuple[str, ...], Callable[[Sequence[Any]], list[Any]]] = {}  # by the inputs' types
        self._can_copy = True

    def copy_new(self, arrays: Mapping[int, Any]) -> dict[int, Any]:
        """Copies by index. An array that comes again gets none: JAX keeps what it has fetched, so that is free."""
        new = {index: array for index, array in arrays.items() if not self._seen.get(array)}
        if not (new and self._can_copy):
            return {}
        for array in new.values():
            self._seen[array] = True
        with tolerate("copy tiny inputs on their device", RuntimeError, Exception):
            return dict(zip(new, self._copy(list(new.values()))))
        self._can_copy = False
        return {}

    def _copy(self, arrays: list[Any]) -> list[Any]:
        types = tuple(unseen.tensor_type(array.shape, array.dtype) for array in arrays)
        if types not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                return []
            names = [f"%input{position}" for position in range(len(types))]
            parameters = ", ".join(f"{name}: {spelled}" for name, spelled in zip(names, types))
            text = _COPY.format(parameters=parameters, names=", ".join(names), types=", ".join(types))
            [device] = arrays[0].devices()
            self._programs[types] = unseen.compile_unseen_with_results(text, device)
        return self._programs[types](arrays)


def fetch(arrays: Mapping[int, Any], *, from_cpu: bool = False) -> Snapshots:
    """Copy arrays that are ready to the host. From an accelerator they travel together, so that we wait only once."""
    if not arrays:
        return []
    with jax.transfer_guard_device_to_host("allow"):
        if not from_cpu:
            for array in arrays.values():
                array.copy_to_host_async()
        return [(index, np.array(array)) for index, array in arrays.items()]
