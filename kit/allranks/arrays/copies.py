"""Carry a variable from one rank to another, for `%ranks sync`. Nothing here launches a collective."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

import numpy as np

from allranks.arrays.leaves import is_jax_array, is_sharded, plain_array, walk


def pack(name: str, value: object) -> bytes:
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
            numbers = plain_array(part)
            sharding = None if len(numbers.sharding.device_set) == 1 else numbers.sharding
            key_type = None if numbers is part else str(sys.modules["jax"].random.key_impl(part))
            data = np.asarray(numbers if numbers.is_fully_addressable else numbers.addressable_data(0))
            is_weak = numbers.weak_type and not numbers.ndim
            return "array", data.item() if is_weak else data, sharding, key_type

    file = io.BytesIO()
    Packer(file).dump(value)
    return file.getvalue()


def unpack(name: str, packed: bytes, own: object) -> object:
    """The other rank's value, around the sharded arrays of our `own`."""
    own_arrays = walk({name: own}, "arrays").by_path

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: tuple[Any, ...]) -> object:
            match reference:
                case "device", number:
                    return next(device for device in sys.modules["jax"].devices() if device.id == number)
                case "sharded", path if path in own_arrays:
                    return own_arrays[path]
                case "array", data, sharding, key_type:
                    return _array(data, sharding, key_type)
            raise ValueError("it holds a sharded array of which this rank has no shards")

    return Unpacker(io.BytesIO(packed)).load()


def _array(data: Any, sharding: Any, key_type: str | None) -> object:
    import jax

    if sharding is None:
        array = jax.device_put(data)
    elif sharding.is_fully_addressable or (sharding.is_fully_replicated and sharding.addressable_devices):
        array = jax.make_array_from_callback(np.shape(data), sharding, lambda index: data[index] if index else data)
    else:
        raise ValueError("it holds an array that lives on the other rank's devices")
    return jax.random.wrap_key_data(array, impl=key_type) if key_type else array
