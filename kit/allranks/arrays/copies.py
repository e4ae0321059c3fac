"""Carry a variable from one rank to another, for `%ranks sync`. Nothing here launches a collective."""

from __future__ import annotations

import io
import pickle
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from allranks.arrays.leaves import is_jax_array, is_sharded, plain_array, walk


def pack(name: str, value: object) -> bytes:
    """Pickle a variable, with its JAX arrays as NumPy's. Of a sharded array only the path travels."""
    paths = {id(array): path for path, array in walk({name: value}, "arrays").by_path.items()}

    class Packer(pickle.Pickler):
        def persistent_id(self, part: Any) -> tuple[object, ...] | None:
            jax = sys.modules.get("jax")
            if jax and isinstance(part, jax.Device):
                return "device", part.id
            if not is_jax_array(part):
                return None
            if is_sharded(part):
                return "sharded", paths.get(id(part))
            return "array", _on_host(part)

    file = io.BytesIO()
    Packer(file).dump(value)
    return file.getvalue()


@dataclass
class _HostArray:
    """A JAX array on its way to another rank."""

    data: Any  # a Python number where its type is weak
    sharding: Any = None  # None for one device
    key_type: str | None = None


def _on_host(array: Any) -> _HostArray:
    numbers = plain_array(array)
    whole = numbers if numbers.is_fully_addressable else numbers.addressable_data(0)
    copy = _HostArray(np.asarray(whole))
    if numbers.weak_type and not numbers.ndim:
        copy.data = copy.data.item()
    if len(numbers.sharding.device_set) > 1:
        copy.sharding = numbers.sharding
    if numbers is not array:
        copy.key_type = str(sys.modules["jax"].random.key_impl(array))
    return copy


def unpack(name: str, packed: bytes, own: object) -> object:
    """Rebuild the other rank's value, around the sharded arrays of our `own`."""
    own_arrays = walk({name: own}, "arrays").by_path

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: tuple[Any, ...]) -> object:
            match reference:
                case "device", number:
                    return next(device for device in sys.modules["jax"].devices() if device.id == number)
                case "sharded", path if path in own_arrays:
                    return own_arrays[path]
                case "array", copy:
                    return _on_devices(copy)
            raise ValueError("it holds a sharded array of which this rank has no shards")

    return Unpacker(io.BytesIO(packed)).load()


def _on_devices(copy: _HostArray) -> object:
    import jax

    def part_at(index: tuple[slice, ...]) -> Any:
        return copy.data[index] if index else copy.data

    sharding = copy.sharding
    if sharding is None:
        array = jax.device_put(copy.data)
    elif _can_be_built_here(sharding):
        array = jax.make_array_from_callback(np.shape(copy.data), sharding, part_at)
    else:
        raise ValueError("it holds an array that lives on the other rank's devices")
    if copy.key_type:
        return jax.random.wrap_key_data(array, impl=copy.key_type)
    return array


def _can_be_built_here(sharding: Any) -> bool:
    if sharding.is_fully_addressable:
        return True
    return bool(sharding.is_fully_replicated and sharding.addressable_devices)
