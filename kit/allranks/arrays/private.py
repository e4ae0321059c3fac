"""The private names of JAX and Flax that reading arrays depends on. The probes have `rank.probes.jax.private`."""

from __future__ import annotations

import importlib
from typing import Any

# The attribute of an array of random keys that holds its numbers. `jax.random.key_data` may launch a program.
KEY_DATA = "_base_array"

# The module of the types in which JAX wraps a Python number or a NumPy array on its way into a launch.
LITERALS_MODULE = "jax._src.literals"

# The base classes of Flax NNX, by name. Modules and optimizers were an `Object` before they were a `Pytree`.
NNX_CLASSES = {"Pytree": "module", "Object": "module", "State": "state", "Variable": "variable"}
# The attributes in which a variable keeps its array and a state its dict, and under which a split module has its state.
NNX_VALUE, NNX_MAPPING, NNX_STATE_STEP = "_raw_value", "_mapping", ".__state__"


def jax_module(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


def has_default_layout(array: Any, device: Any) -> bool:
    return bool(array._pjrt_layout == device.client.get_default_layout(array.dtype, array.shape, device))
