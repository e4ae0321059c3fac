"""Free a rank from a gloo collective, give it a new backend, and move its arrays there."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import gc
import os
import socket
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from allranks.arrays.leaves import device_shards, plain_array
from allranks.rank.probes.jax.private import buffers
from allranks.verbose import tolerate

_UNTOUCHED = (type, types.ModuleType, str, bytes, int, float, complex, type(None))
_FOREIGN = ("matplotlib", "pandas", "IPython", "ipykernel", "ipyparallel", "logging", "threading", "allranks")
_DEEPEST = 40


def listening_ports() -> set[int]:
    return {c.laddr.port for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN}


def break_connections(ports: set[int]) -> None:
    """Every gloo connection was accepted by one of its ends, so all break when each rank does this."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_ESTABLISHED and connection.laddr.port in ports:
            with tolerate("break a connection", OSError), socket.socket(fileno=os.dup(connection.fd)) as sock:
                sock.shutdown(socket.SHUT_RDWR)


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
        for name in names:
            namespace[name] = self._move(namespace[name], name, 0)
        mesh = buffers.ambient_mesh()
        if mesh is not None and not mesh.empty:
            self._jax.set_mesh(self._move(mesh, "the current mesh", 0))

    def _move(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, _UNTOUCHED) or depth > _DEEPEST or str(type(value).__module__).startswith(_FOREIGN):
            return value
        if id(value) not in self._moved:
            self._moved[id(value)] = value, value
            try:
                self._moved[id(value)] = value, self._copy(value, path, depth + 1)
            except Exception as error:
                failed = isinstance(value, self._jax.Array)
                self.lost[path] = "its computation was cut off" if failed else f"it could not be moved: {error}"
        return self._moved[id(value)][1]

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
            return value if value.is_deleted() else self._array(value, move)
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject and value.size:  # such as a mesh's devices
                return np.vectorize(move, otypes=[object])(value)
            return value
        if isinstance(value, tuple):
            items = [move(item, f"[{index}]") for index, item in enumerate(value)]
            unchanged = all(new is old for new, old in zip(items, value))
            return value if unchanged else tuple.__new__(type(value), items)
        self._move_inside(value, move)
        return value

    def _array(self, array: Any, move: Callable[..., Any]) -> Any:
        jax = self._jax
        data = plain_array(array)
        parts = [(np.array(shard.data), move(shard.device)) for shard in device_shards(data)]
        if not buffers.is_committed(data):  # it must stay free to follow other arguments
            host = parts[0][0]
            if data.weak_type and not data.ndim:
                host = host.item()
            copy = jax.device_put(host)
        else:
            sharding = move(data.sharding)
            if sharding is data.sharding:
                raise TypeError("its sharding cannot be rebuilt")
            copy = jax.make_array_from_single_device_arrays(
                data.shape, sharding, [jax.device_put(*part) for part in parts]
            )
        self.kept += 1
        return copy if data is array else jax.random.wrap_key_data(copy, impl=jax.random.key_impl(array))

    def _move_inside(self, value: Any, move: Callable[..., Any]) -> None:
        if isinstance(value, dict | list):
            for key, old in list(value.items() if isinstance(value, dict) else enumerate(value)):
                new = move(old, f"[{key!r}]")
                if new is not old:
                    value[key] = new
        elif isinstance(value, functools.partial):
            value.__setstate__((move(value.func), move(value.args), move(value.keywords), value.__dict__))  # type: ignore[attr-defined]
        elif isinstance(value, types.MethodType):
            move(value.__self__)
        elif isinstance(value, types.FunctionType):
            value.__defaults__ = move(value.__defaults__)
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    cell.cell_contents = move(cell.cell_contents)
        elif type(value).__name__ == "PjitFunction":  # its shardings live in the closure that it calls back
            for held in gc.get_referents(value):
                if isinstance(held, types.FunctionType):
                    move(held)
        for name in [*getattr(value, "__dict__", ()), *copyreg._slotnames(type(value))]:  # type: ignore[attr-defined]
            with contextlib.suppress(AttributeError):  # an empty slot
                old = object.__getattribute__(value, name)
                new = move(old, f".{name}")
                if new is not old:
                    object.__setattr__(value, name, new)
