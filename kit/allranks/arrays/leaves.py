"""Walk the user's variables down to their arrays, and find the parts of those that this rank holds."""

from __future__ import annotations

import dataclasses
import enum
import math
import sys
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from allranks.arrays.blocks import LazyArray, have_equal_bytes, on_host, whole_bounds
from allranks.arrays.paths import Steps, written_parts
from allranks.arrays.private import KEY_DATA, LITERALS_MODULE
from allranks.protocol.engine import Index
from allranks.protocol.variables import Leaves
from allranks.source.names import NOT_THE_USERS
from allranks.verbose import tolerate

Wanted = Literal["arrays", "public", "everything"]
PytreeParts = Callable[[object], Steps]

MOST_NODES = 50_000  # per variable
_DEEPEST = 12
_DEEPEST_OBJECT = 5
_LONGEST_CONTAINER = 2000  # a longer one is a data set and not a model, unless it starts with a JAX array
SCALARS: frozenset[type] = frozenset({bool, int, float, complex, str, bytes, type(None)})
_HOST_DATA = (int, float, complex, np.ndarray, np.generic)
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, *SCALARS)
_OPAQUE_PACKAGES = ("matplotlib", "pandas", "IPython", "jax", "jaxlib", "logging")


def user_variables(shell: Any) -> dict[str, object]:
    """The variables of an IPython shell, without those that IPython has set itself."""
    hidden = shell.user_ns_hidden
    variables = {}
    for name, value in list(shell.user_ns.items()):
        if name in hidden and hidden[name] is value:
            continue
        if not NOT_THE_USERS.fullmatch(name):
            variables[name] = value
    return variables


def is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    if jax is None:
        return False
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_jax_array(value)


def is_host_data(value: object) -> bool:
    """Whether it is a number or a NumPy array, which JAX may have wrapped."""
    return isinstance(value, _HOST_DATA) or type(value).__module__ == LITERALS_MODULE


def is_sharded(value: Any) -> bool:
    """Whether other ranks hold parts of it that this one lacks."""
    if not is_jax_array(value):
        return False
    return not (value.is_fully_addressable or value.is_fully_replicated)


def is_copied(value: Any) -> bool:
    """Whether it is a global array of which several devices hold the same part."""
    if not is_jax_array(value):
        return False
    if value.is_fully_addressable or value.is_deleted() or not value.size:
        return False
    sharding = value.sharding
    distinct_shards = 1
    if not sharding.is_fully_replicated:
        distinct_shards = value.size // math.prod(sharding.shard_shape(value.shape))
    return bool(distinct_shards < len(sharding.device_set) and sharding.addressable_devices)


def plain_array(value: Any) -> Any:
    """The array of numbers behind an array of random keys, without launching anything."""
    return getattr(value, KEY_DATA, value)


class Shell(NamedTuple):
    """What is left of a container or an object without the parts that have paths of their own."""

    kind: type
    rest: object


class _Node(NamedTuple):
    path: str  # below the variable
    value: object
    lineage: tuple[int, ...]  # the ids of the value and its parents
    objects: int  # how many of those parents are plain objects


class _Parts(NamedTuple):
    steps: list[tuple[str, object]]  # each part with its step in a path
    are_attributes: bool = False
    rest: object = None


class _WithoutSlots:
    pass


def walk(variables: Mapping[str, object], wanted: Wanted, parts_of: PytreeParts = written_parts) -> Leaves[object]:
    """Each leaf with its path. Pytrees are followed, and the attributes of plain objects a few levels deep.

    Each variable has a budget of its own, so that a large one cannot hide the others. "everything" leaves nothing out:
    it adds a `Shell` for each inner node, and one leaf for all that is past the budget.
    """
    found: Leaves[object] = Leaves({}, [])
    for name, variable in variables.items():
        stack = [_Node("", variable, (id(variable),), 0)]
        for _ in range(MOST_NODES):
            if not stack:
                break
            node = stack.pop()
            parts = _parts(node, parts_of, arrays_only=wanted == "arrays")
            if parts.steps:
                stack.extend(reversed(_children(node, parts)))
                if wanted == "everything":
                    found.by_path[name + _path_of_shell(node, parts)] = Shell(type(node.value), parts.rest)
            elif _is_wanted(node, wanted):
                found.by_path[name + node.path] = node.value
        if stack:
            found.cut_short.append(name)
            if wanted == "everything":
                found.by_path[f"the rest of {name}"] = {node.path: node.value for node in stack}
    return found


def _path_of_shell(node: _Node, parts: _Parts) -> str:
    """A mere box, such as an NNX variable, leaves its own path to what it holds."""
    first_step, _ = parts.steps[0]
    if first_step:
        return node.path
    return f"{node.path} (its box)"


def _is_wanted(leaf: _Node, wanted: Wanted) -> bool:
    if wanted == "everything" or is_array(leaf.value):
        return True
    if wanted == "arrays":
        return False
    # Of the attributes of a plain object, and of private ones, only arrays are worth showing.
    return leaf.objects == 0 and "._" not in leaf.path


def _children(node: _Node, parts: _Parts) -> list[_Node]:
    objects = node.objects + parts.are_attributes
    children = []
    for step, part in parts.steps:
        if id(part) not in node.lineage:
            children.append(_Node(node.path + step, part, (*node.lineage, id(part)), objects))
    return children


def _parts(node: _Node, parts_of: PytreeParts, *, arrays_only: bool) -> _Parts:
    """Take a node apart. A leaf has no parts."""
    if is_array(node.value) or isinstance(node.value, _OPAQUE) or len(node.lineage) > _DEEPEST:
        return _Parts([])
    with tolerate(f"look inside a {type(node.value).__name__}", Exception):  # flattening runs the user's own code
        parts = _take_apart(node.value, parts_of, arrays_only)
        if node.objects + parts.are_attributes <= _DEEPEST_OBJECT:
            return parts
    return _Parts([])


def _take_apart(value: Any, parts_of: PytreeParts, arrays_only: bool) -> _Parts:
    if isinstance(value, dict):
        if arrays_only and _holds_no_arrays(value.values()):
            return _Parts([])
        steps = [(f"[{key!r}]", item) for key, item in value.items()]
        return _Parts(steps, rest=getattr(value, "__dict__", None))
    if type(value) in (list, tuple):
        if arrays_only and _holds_no_arrays(value):
            return _Parts([])
        if is_long_row(value):
            return _Parts([])
        return _Parts([(f"[{position}]", item) for position, item in enumerate(value)])
    jax = sys.modules.get("jax")
    if jax and not jax.tree_util.all_leaves([value]):
        tree = jax.tree.structure(value, is_leaf=lambda part: part is not value)
        return _Parts(parts_of(value), rest=tree.node_data())
    if type(value).__module__.partition(".")[0] in _OPAQUE_PACKAGES:
        return _Parts([])
    return _attributes(value)


def _attributes(value: Any) -> _Parts:
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        fields = [(f".{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value)]
        return _Parts(fields, are_attributes=True)
    attributes = [(f".{name}", attribute) for name, attribute in getattr(value, "__dict__", {}).items()]
    if type(value).__basicsize__ > _WithoutSlots.__basicsize__:  # it has more: slots, or a base class in C
        return _Parts(attributes, are_attributes=True, rest=value)
    return _Parts(attributes, are_attributes=True)


def is_long_row(value: Any) -> bool:
    """Whether it is a long list of numbers or strings. That is one leaf, like an array."""
    if type(value) not in (list, tuple):
        return False
    return len(value) > _LONGEST_CONTAINER and SCALARS.issuperset(map(type, value))


def _holds_no_arrays(items: Collection[object]) -> bool:
    """Tell by the items' types alone, so that rows of numbers or strings cost little of a variable's budget."""
    if len(items) > _LONGEST_CONTAINER:
        return not is_jax_array(next(iter(items)))
    return all(_is_opaque(kind) for kind in set(map(type, items)))


def _is_opaque(kind: type) -> bool:
    return issubclass(kind, _OPAQUE) and not issubclass(kind, np.generic)


class DeviceShard(NamedTuple):
    device: Any
    bounds: Index
    data: Any  # a JAX array, still on that device


def device_shards(array: Any) -> list[DeviceShard]:
    """What each of this rank's devices holds of a JAX array. Nothing is copied or launched.

    Use this in place of `addressable_shards`, which raises on the result of `jax.device_put(jax_array, replicated)`
    if the rank has one device: JAX then lists the global array as its own shard.
    """
    array = plain_array(array)
    devices = list(array.sharding.addressable_devices)
    if len(devices) == 1 and array.is_fully_replicated and not array.is_fully_addressable:
        return [DeviceShard(devices[0], whole_bounds(array.shape), array.addressable_data(0))]
    found = []
    for shard in array.addressable_shards:
        bounds = tuple(part.indices(size)[:2] for part, size in zip(shard.index, array.shape))
        found.append(DeviceShard(shard.device, bounds, shard.data))
    return found


def distinct_shards(array: Any) -> dict[Index, Any]:
    """This rank's parts of an array by their bounds, still on the devices. Of unequal copies the odd one is kept."""
    if not is_jax_array(array):
        whole = np.asarray(array)
        return {whole_bounds(whole.shape): whole}
    found: dict[Index, Any] = {}
    firsts: dict[Index, Any] = {}
    for shard in device_shards(array):
        first = firsts.setdefault(shard.bounds, shard.data)
        if first is shard.data or not have_equal_bytes(first, shard.data):
            found[shard.bounds] = shard.data
    return found


def shards(array: Any) -> dict[Index, np.ndarray]:
    """The same on the host."""
    return {bounds: on_host(data) for bounds, data in distinct_shards(array).items()}


def own_parts(leaf: Any) -> dict[Index, Any]:
    """This rank's shards of a sharded array. Any other is one part, however the rank splits it over its devices."""
    parts = distinct_shards(leaf)
    if len(parts) == 1 or is_sharded(leaf):
        return parts
    array = plain_array(leaf)
    return {whole_bounds(array.shape): LazyArray(array.shape, array.dtype, parts)}


def local_values(leaf: object) -> np.ndarray:
    """What this rank holds of a leaf: its only part, or all its shards end to end."""
    parts = [portable(on_host(part)) for part in own_parts(leaf).values()]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([part.ravel() for part in parts])


def portable(data: np.ndarray) -> np.ndarray:
    """Widen an array to one of NumPy's own types, so that the notebook needs no JAX to read it. This loses nothing."""
    return data.astype(portable_type(data.dtype), copy=False)


def portable_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if is_type_of_jax(dtype):
        return np.dtype(np.float32)
    return dtype


def is_type_of_jax(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of the types that JAX adds to NumPy's, such as bfloat16."""
    return dtype.type.__module__.startswith("ml_dtypes")
