"""Move the user's variables from a backend that was dropped to the new one."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from allranks.arrays.leaves import device_shards, plain_array
from allranks.rank.probes.jax.private import buffers

_UNTOUCHED = (type, types.ModuleType, str, bytes, int, float, complex, type(None))
_FOREIGN = ("matplotlib", "pandas", "IPython", "ipykernel", "ipyparallel", "logging", "threading", "allranks")
_DEEPEST = 40


class Move:
    """Replaces every array, mesh and sharding of the old backend by its copy on the new one.

    Containers, objects and closures are changed in place, so that whatever refers to them stays valid.
    """

    def __init__(self) -> None:
        import jax

        self._jax = jax
        self._devices = {device.id: device for device in jax.devices()}
        self._moved: dict[int, tuple[Any, Any]] = {}  # by id: the old value, kept alive, and the new
        self.kept = 0
        self.lost: dict[str, str] = {}

    def variables(self, namespace: dict[str, object], names: list[str]) -> None:
        """Move these variables of the namespace, and the current mesh."""
        for name in names:
            namespace[name] = self._move(namespace[name], name, 0)
        mesh = buffers.ambient_mesh()
        if mesh is not None and not mesh.empty:
            self._jax.set_mesh(self._move(mesh, "the current mesh", 0))

    def _move(self, value: Any, path: str, depth: int) -> Any:
        is_foreign = str(type(value).__module__).startswith(_FOREIGN)
        if isinstance(value, _UNTOUCHED) or is_foreign or depth > _DEEPEST:
            return value
        if id(value) not in self._moved:
            self._moved[id(value)] = value, value
            try:
                self._moved[id(value)] = value, self._copy(value, path, depth + 1)
            except Exception as error:
                if isinstance(value, self._jax.Array):
                    self.lost[path] = "its computation was cut off"
                else:
                    self.lost[path] = f"it could not be moved: {error}"
        _, moved = self._moved[id(value)]
        return moved

    def _copy(self, value: Any, path: str, depth: int) -> Any:
        jax = self._jax

        def move(child: Any, step: str = "") -> Any:
            return self._move(child, path + step, depth)

        if isinstance(value, jax.Device):
            return self._devices[value.id]
        if isinstance(value, jax.sharding.Mesh):
            if value.empty:
                return value
            return jax.sharding.Mesh(move(value.devices), value.axis_names, axis_types=value.axis_types)
        if isinstance(value, jax.sharding.NamedSharding):
            return jax.sharding.NamedSharding(move(value.mesh), value.spec, memory_kind=value.memory_kind)
        if isinstance(value, jax.sharding.SingleDeviceSharding):
            return jax.sharding.SingleDeviceSharding(move(*value.device_set))
        if isinstance(value, jax.sharding.Sharding | jax.stages.Compiled):
            raise TypeError(f"a {type(value).__name__} belongs to the old backend; create it again")
        if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
            return self._array(value, move)
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject and value.size:  # such as a mesh's devices
                return np.vectorize(move, otypes=[object])(value)
            return value
        if isinstance(value, tuple):
            items = [move(item, f"[{index}]") for index, item in enumerate(value)]
            if all(new is old for new, old in zip(items, value)):
                return value
            return tuple.__new__(type(value), items)
        self._move_inside(value, move)
        return value

    def _array(self, array: Any, move: Callable[..., Any]) -> Any:
        if array.is_deleted():
            return array
        jax = self._jax
        data = plain_array(array)
        parts = [(np.array(shard.data), move(shard.device)) for shard in device_shards(data)]
        if not buffers.is_committed(data):  # it must stay free to follow other arguments
            host, _ = parts[0]
            if data.weak_type and not data.ndim:
                host = host.item()
            copy = jax.device_put(host)
        else:
            sharding = move(data.sharding)
            if sharding is data.sharding:
                raise TypeError("its sharding cannot be rebuilt")
            shards = [jax.device_put(host, device) for host, device in parts]
            copy = jax.make_array_from_single_device_arrays(data.shape, sharding, shards)
        self.kept += 1
        if data is array:
            return copy
        return jax.random.wrap_key_data(copy, impl=jax.random.key_impl(array))

    def _move_inside(self, value: Any, move: Callable[..., Any]) -> None:
        """Replace in place what a container, function or other object holds."""
        if isinstance(value, dict):
            _move_items(value, list(value.items()), move)
        elif isinstance(value, list):
            _move_items(value, list(enumerate(value)), move)
        elif isinstance(value, functools.partial):
            state = move(value.func), move(value.args), move(value.keywords), value.__dict__
            value.__setstate__(state)  # type: ignore[attr-defined]
        elif isinstance(value, types.MethodType):
            move(value.__self__)
        elif isinstance(value, types.FunctionType):
            value.__defaults__ = move(value.__defaults__)
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    cell.cell_contents = move(cell.cell_contents)
        else:
            for closure in buffers.closures_of_jitted(value):
                move(closure)
        for name in [*getattr(value, "__dict__", ()), *copyreg._slotnames(type(value))]:  # type: ignore[attr-defined]
            with contextlib.suppress(AttributeError):  # an empty slot
                old = object.__getattribute__(value, name)
                new = move(old, f".{name}")
                if new is not old:
                    object.__setattr__(value, name, new)


def _move_items(container: Any, items: list[tuple[Any, Any]], move: Callable[..., Any]) -> None:
    for key, old in items:
        new = move(old, f"[{key!r}]")
        if new is not old:
            container[key] = new
