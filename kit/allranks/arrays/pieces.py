"""Cut a rank's piece out of a value, for `%ranks pull`. The notebook must be able to read it without JAX."""

from __future__ import annotations

import functools
import io
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import numpy as np

from allranks.arrays.leaves import SCALARS, is_array, is_jax_array, is_type_of_jax, plain_array, portable, shards, walk
from allranks.arrays.paths import flattened_parts
from allranks.errors import AllranksError
from allranks.protocol.variables import Container, GlobalArray, LocalValue, Pickled, Piece


class _NeedsJaxError(Exception):
    pass


def piece_of(value: Any, path: str) -> Piece:
    """Cut this rank's piece out of a value. The `path` names the value in an error."""
    if is_jax_array(value) and not value.is_fully_addressable:
        own = {index: portable(data) for index, data in shards(value).items()}
        return GlobalArray(plain_array(value).shape, own)
    if type(value) in SCALARS:
        return LocalValue(value)
    if _is_numbers(value):
        data = portable(np.asarray(plain_array(value)))
        if isinstance(value, np.generic):
            return LocalValue(data[()])
        return LocalValue(data)
    if type(value) is dict and SCALARS.issuperset(map(type, value)):
        return _container(dict, value.items(), path)
    if type(value) in (list, tuple):
        return _container(type(value), enumerate(value), path)
    try:
        return _pickled(value, path)
    except _NeedsJaxError:
        return _as_dict(value, path)
    except Exception as error:  # pickling runs the value's own code
        name = type(value).__name__
        raise AllranksError(f"{path}: this {name} cannot be sent: {error}. Pull a part of it.") from None


def _container(kind: type, items: Iterable[tuple[object, object]], path: str) -> Container:
    pieces = {}
    for key, item in items:
        pieces[key] = piece_of(item, f"{path}[{key!r}]")
    return Container(kind, pieces)


def _is_numbers(value: Any) -> bool:
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return not value.dtype.hasobject
    return is_jax_array(value)


def _pickled(value: object, path: str) -> Pickled:
    file = io.BytesIO()
    pickler = _PiecePickler(file)
    pickler.dump(value)
    return Pickled(file.getvalue(), [piece_of(array, path) for array in pickler.arrays])


class _PiecePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sets JAX's arrays aside. A class from a cell goes along with its instances."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.arrays: list[object] = []

    def persistent_id(self, value: Any) -> int | None:
        if _is_array_of_jax(value):
            self.arrays.append(value)
            return len(self.arrays) - 1
        module = _module_of(value)
        if isinstance(module, str) and _imports_jax(_package_of(module)):
            raise _NeedsJaxError
        return None


def _is_array_of_jax(value: Any) -> bool:
    if is_jax_array(value):
        return True
    return is_array(value) and is_type_of_jax(value.dtype)


def _module_of(value: object) -> object:
    if isinstance(value, types.ModuleType):
        return value.__name__
    return getattr(value, "__module__", None)


def _package_of(module: str) -> str:
    return module.partition(".")[0]


@functools.cache
def _imports_jax(package: str) -> bool:
    if package in ("jax", "jaxlib", "__main__"):
        return package != "__main__"
    for name, module in list(sys.modules.items()):
        if _package_of(name) != package:
            continue
        for each in list(getattr(module, "__dict__", {}).values()):
            if type(each) is types.ModuleType and _package_of(each.__name__) == "jax":
                return True
    return False


def _as_dict(value: Any, path: str) -> Piece:
    """Turn an object of Flax, Optax or the like into a dict of its arrays and numbers."""
    if isinstance(value, Mapping):
        items = {}
        for key, item in value.items():
            if type(key) not in SCALARS:
                key = repr(key)
            items[key] = item
        return piece_of(items, path)

    name = type(value).__name__
    arrays = walk({"": value}, "arrays", flattened_parts)
    if arrays.cut_short:
        raise AllranksError(f"{path}: this {name} has too many parts to pull at once. Name one of them.")
    if list(arrays.by_path) == [".value"]:  # a box around one array, such as a Flax variable
        return piece_of(arrays.by_path[".value"], path)
    parts = dict(arrays.by_path)
    for step, leaf in walk({"": value}, "everything", flattened_parts).by_path.items():
        if type(leaf) in SCALARS and "._" not in step:
            parts[step] = leaf
    # A pytree without leaves, such as Optax's EmptyState, is an empty dict.
    if not parts and sys.modules["jax"].tree_util.tree_leaves(value):
        remedy = "Pull a part, or its repr."
        raise AllranksError(f"{path}: this {name} needs JAX, which the notebook does not import. {remedy}")
    pieces: dict[object, Piece] = {}
    for step, part in parts.items():
        pieces[step.removeprefix(".")] = piece_of(part, path + step)
    return Container(dict, pieces)
