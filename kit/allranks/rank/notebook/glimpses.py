"""Digest one variable quickly. This calls no hook of the user's, such as `__getstate__`, which might change it."""

from __future__ import annotations

import sys
import types
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from allranks.arrays.contents import IncomparableError, Reader
from allranks.arrays.inspection import in_brief
from allranks.arrays.leaves import SCALARS, is_array, is_jax_array, is_sharded, plain_array
from allranks.protocol.variables import Glimpse
from allranks.rank.probes import frames

_LARGEST_JAX_ARRAY = 1 << 16  # bytes; they may have to come from a device
_PARTS_PER_JAX_ARRAY = 10

# A cell does not advance these: meshes, jitted functions, locks and communicators.
_STATELESS = ("jax", "jaxlib", "_jax", "_thread", "mpi4py")
_TRUSTED = sys.stdlib_module_names | {"numpy", "pandas", "ml_dtypes"}
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__iter__")
_CONTAINERS = (list, tuple, set, frozenset, dict, deque)


class GlimpseLimit(NamedTuple):
    """How much of one variable is read: how many parts, and how many bytes."""

    parts: int
    size: int


class Glimpser(Reader):
    """Digests one variable, along with what the user's functions and classes in it have stored."""

    def __init__(self, limit: GlimpseLimit) -> None:
        super().__init__()
        self._limit = limit
        self.parts = self._size = 0
        self.global_names: set[str] = set()
        self.codes: list[types.CodeType] = []
        self.unread_arrays: list[weakref.ref[Any]] = []  # weak, or a cell could not free them
        self._has_iterator = self._has_large_arrays = self._has_communicator = False

    def glimpse(self, value: Any) -> Glimpse:
        """Digest a variable. One that cannot be read gets a glimpse without a digest."""
        try:
            digest, shown = self.digest(value), ""
            if not (self.has_shards or self._has_large_arrays):
                shown = in_brief(value)
        except Exception:  # too large, or a library keeps its state out of reach
            digest, shown = None, ""
        return Glimpse(
            digest,
            shown,
            is_immutable=_is_immutable(value),
            has_shards=self.has_shards,
            has_large_arrays=self._has_large_arrays,
            has_iterator=self._has_iterator,
            has_communicator=self._has_communicator,
        )

    def digest(self, value: Any) -> str:
        self._spend(1, _text_size(value))
        return super().digest(value)

    def part_digests(self) -> dict[int, int]:
        """Return the digests of the parts that were met, by their id. An array's views count as that array."""
        digests: dict[int, int] = {}
        for part, digest in self._known.values():
            while type(part) is np.ndarray and part.base is not None:
                part = part.base
            digests[id(part)] = hash((digests.get(id(part)), digest))
        return digests

    def _spend(self, parts: int, size: int) -> None:
        self.parts += parts
        self._size += size
        if self.parts > self._limit.parts or self._size > self._limit.size:
            raise IncomparableError("it is too large")

    def describe(self, value: Any) -> object:
        kind = type(value)
        if is_jax_array(value):
            return self._jax_array(plain_array(value))
        if issubclass(kind, np.ndarray):
            self._spend(0, value.nbytes)
            return self.array(np.asarray(value))
        if kind in _CONTAINERS:
            self._spend(0, 16 * len(value))
            self._spend(0, sum(_text_size(item) for item in value))
            return super().describe(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return self.digest((value.__func__, value.__self__))
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if package_of(kind) in _STATELESS:
            self._has_communicator |= package_of(kind) == "mpi4py"
            return self.digest(getattr(value, "__wrapped__", None))  # of a jitted function
        return self._object(value)

    def _jax_array(self, array: Any) -> object:
        """Describe an array, and leave it unread wherever reading would take time. It cannot change in place."""
        if array.is_deleted():
            return "deleted"
        if is_sharded(array):
            self.unread_arrays.append(weakref.ref(array))
            return self.array(array)
        if array.size * array.dtype.itemsize > _LARGEST_JAX_ARRAY or not array.is_ready():
            self.unread_arrays.append(weakref.ref(array))
            self._has_large_arrays = True
            return array.shape, str(array.dtype)
        self._spend(_PARTS_PER_JAX_ARRAY, 0)
        return self.array(array)

    def _function(self, function: types.FunctionType) -> object:
        stored: list[object] = [vars(function).get("__wrapped__")]
        if frames.is_users(function.__code__.co_filename):
            codes, module = list(_with_inner(function.__code__)), function.__globals__
            self.codes += codes
            names = names_used_by(codes)
            if module.get("__name__") == "__main__":
                self.global_names |= names
            else:
                stored.append({name: module[name] for name in names if name in module})
            stored += [cell.cell_contents for cell in function.__closure__ or ()]
            stored += [function.__defaults__, function.__kwdefaults__, vars(function)]
        return function.__qualname__, self.digest(stored)

    def _class(self, cls: type) -> object:
        stored: list[object] = []
        for base in cls.__mro__:
            if base.__module__ == "__main__" or _is_users(sys.modules.get(base.__module__)):
                stored += _class_attributes(base)
        return cls.__qualname__, self.digest(stored)

    def _module(self, module: types.ModuleType) -> object:
        if _is_users(module):
            return self.digest({name: value for name, value in vars(module).items() if not name.startswith("__")})
        return None

    def _object(self, value: Any) -> object:
        kind = type(value)
        self._has_iterator |= hasattr(kind, "__next__") and not _is_output(value)
        own_class = self.digest(kind)
        if _has_trusted_hooks(kind):
            if package_of(kind) == "pandas":
                self._spend(0, 64 * getattr(value, "size", 0))
            elif kind.__module__ in ("builtins", "array", "collections", "_io"):
                self._spend(0, sys.getsizeof(value))
            with warnings.catch_warnings(action="ignore"):  # itertools says that it will stop being picklable
                return own_class, super().describe(value)
        if _is_written_in_python(kind):
            return own_class, self.digest(object.__getstate__(value))
        raise IncomparableError("only its own code can take it apart")


def _is_immutable(value: object) -> bool:
    if type(value) in SCALARS or is_jax_array(value):
        return True
    return package_of(type(value)) in _STATELESS


def _text_size(value: Any) -> int:
    if type(value) in (str, bytes):
        return len(value)
    return 0


def _is_output(value: Any) -> bool:
    """Whether it is a file that is closed or written to. Advice to open that again would empty it."""
    if type(value).__module__ != "_io":
        return False
    return bool(value.closed or value.writable())


def names_used_by(codes: Iterable[types.CodeType]) -> set[str]:
    """Return the names of the globals and attributes that some code refers to."""
    names: set[str] = set()
    for code in codes:
        names.update(code.co_names)
    return names


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _class_attributes(cls: type) -> Iterator[object]:
    """Yield a class's methods, and the data that its instances share."""
    for name, value in vars(cls).items():
        kind = type(value)
        if kind is types.FunctionType:
            yield value
        elif kind in (staticmethod, classmethod):
            yield value.__func__
        elif kind is property:
            yield value.fget, value.fset
        elif not name.startswith("__") and _is_data(value):
            yield value


def _is_data(value: object) -> bool:
    return type(value) in (*SCALARS, *_CONTAINERS) or is_array(value)


def package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _is_users(module: object) -> bool:
    if not issubclass(type(module), types.ModuleType):
        return False
    file = object.__getattribute__(module, "__dict__").get("__file__")  # a lazy module would load itself otherwise
    return isinstance(file, str) and frames.is_users(file)


def _has_trusted_hooks(kind: type) -> bool:
    """Whether pickling would run only the code of Python, NumPy or pandas."""
    for base in kind.__mro__:
        if package_of(base) in _TRUSTED:
            continue
        for name in _PICKLE_HOOKS:
            if name in vars(base) and package_of(vars(base)[name]) not in _TRUSTED:
                return False
    return True


def _is_written_in_python(kind: type) -> bool:
    """Whether no base but `object` is native, so that all of an instance's state is in its attributes."""
    return not any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in kind.__mro__[:-1])
