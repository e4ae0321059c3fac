"""Walk the user's variables down to their arrays, and copy those to the host without launching anything."""

from __future__ import annotations

import ast
import sys
import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from allranks.log import tolerate
from allranks.protocol.engine import Index
from allranks.protocol.variables import Leaves
from allranks.source.names import NOT_THE_USERS

MOST_NODES = 50_000  # per variable
_DEEPEST = 12
_DEEPEST_OBJECT = 5
_LONGEST_CONTAINER = 2000  # a longer one is a data set and not a model, unless it starts with a JAX array
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, str, bytes, int, float, complex, type(None))
_OPAQUE_PACKAGES = ("matplotlib", "pandas", "IPython", "jax", "jaxlib", "logging")


def user_variables(shell: Any) -> dict[str, object]:
    hidden = shell.user_ns_hidden
    variables = {}
    for name, value in list(shell.user_ns.items()):
        set_by_ipython = name in hidden and hidden[name] is value
        if not (set_by_ipython or NOT_THE_USERS.fullmatch(name)):
            variables[name] = value
    return variables


def is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_jax_array(value)


def plain_array(value: Any) -> Any:
    """The array of numbers behind an array of random keys, without launching anything."""
    return getattr(value, "_base_array", value)


def named_parts(expression: str, value: Any) -> dict[str, object]:
    """`a, b` has the parts `a` and `b`, which reads better than `a, b[0]`."""
    tree = ast.parse(expression, mode="eval").body
    if isinstance(tree, ast.Tuple | ast.List) and not any(isinstance(item, ast.Starred) for item in tree.elts):
        return dict(zip(map(ast.unparse, tree.elts), value))
    if isinstance(tree, ast.Dict):
        return {str(key): item for key, item in value.items()}
    return {expression: value}


class _Node(NamedTuple):
    path: str  # below the variable
    value: object
    lineage: tuple[int, ...]  # the ids of the value and its parents
    objects: int  # how many of those parents are plain objects


def walk(variables: Mapping[str, object], *, arrays_only: bool) -> Leaves[object]:
    """Each leaf with its path. Pytrees are followed, and the attributes of plain objects a few levels deep.

    Each variable has a budget of its own, so that a large one cannot hide the others.
    """
    found: Leaves[object] = Leaves({}, [])
    for name, variable in variables.items():
        stack = [_Node("", variable, (id(variable),), 0)]
        for _ in range(MOST_NODES):
            if not stack:
                break
            node = stack.pop()
            children = _children(node, arrays_only)
            if children is not None:
                stack.extend(reversed(children))
            elif is_array(node.value) or not (arrays_only or _is_internal(node)):
                found.by_path[name + node.path] = node.value
        if stack:
            found.cut_short.append(name)
    return found


def _is_internal(node: _Node) -> bool:
    """Of the attributes of a plain object, and of private ones, only arrays are worth showing."""
    return node.objects > 0 or "._" in node.path


def _children(node: _Node, arrays_only: bool) -> list[_Node] | None:
    """None for a leaf."""
    if is_array(node.value) or isinstance(node.value, _OPAQUE) or len(node.lineage) > _DEEPEST:
        return None
    parts: list[tuple[str, object]] = []
    is_object = False
    with tolerate(f"look inside a {type(node.value).__name__}", Exception):  # flattening runs the user's own code
        parts, is_object = _parts(node.value, arrays_only)
    objects = node.objects + 1 if is_object else node.objects
    if not parts or objects > _DEEPEST_OBJECT:
        return None
    return [
        _Node(node.path + step, part, (*node.lineage, id(part)), objects)
        for step, part in parts
        if id(part) not in node.lineage
    ]


def _parts(value: Any, arrays_only: bool) -> tuple[list[tuple[str, object]], bool]:
    """Each part with its step in a path, and whether the parts are a plain object's attributes."""
    if isinstance(value, dict):
        if arrays_only and _holds_no_arrays(value.values()):
            return [], False
        return [(f"[{key!r}]", item) for key, item in value.items()], False
    if type(value) in (list, tuple):
        if arrays_only and _holds_no_arrays(value):
            return [], False
        return [(f"[{position}]", item) for position, item in enumerate(value)], False
    jax = sys.modules.get("jax")
    if jax and not jax.tree_util.all_leaves([value]):
        pairs = jax.tree_util.tree_leaves_with_path(value, is_leaf=lambda part: part is not value)
        return [(jax.tree_util.keystr(path), part) for path, part in pairs], False
    if type(value).__module__.partition(".")[0] in _OPAQUE_PACKAGES or not hasattr(value, "__dict__"):
        return [], False
    return [(f".{name}", attribute) for name, attribute in vars(value).items()], True


def _holds_no_arrays(items: Collection[object]) -> bool:
    """A quick test, so that rows of numbers or strings cost little of a variable's budget."""
    if len(items) > _LONGEST_CONTAINER:
        return not is_jax_array(next(iter(items)))
    return all(issubclass(kind, _OPAQUE) and not issubclass(kind, np.generic) for kind in set(map(type, items)))


def shards(array: Any) -> dict[Index, np.ndarray]:
    """This rank's parts of an array, one for each index. Of copies that differ, the odd one is kept."""
    if not is_jax_array(array):
        whole = np.asarray(array)
        return {tuple((0, size) for size in whole.shape): whole}
    array = plain_array(array)
    found: dict[Index, np.ndarray] = {}
    firsts: dict[Index, np.ndarray] = {}
    for shard in array.addressable_shards:
        index = tuple(part.indices(size)[:2] for part, size in zip(shard.index, array.shape))
        data = np.asarray(shard.data)
        if firsts.setdefault(index, data) is data or data.tobytes() != firsts[index].tobytes():
            found[index] = data
    return found


def portable(data: np.ndarray) -> np.ndarray:
    """As one of NumPy's own types, so that the notebook needs no JAX to read it. Widening loses nothing."""
    return data.astype(np.float32) if data.dtype.type.__module__.startswith("ml_dtypes") else data
