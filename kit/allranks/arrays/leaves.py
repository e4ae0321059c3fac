"""Walk the user's variables down to their arrays, and copy those to the host without launching anything."""

from __future__ import annotations

import ast
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, str, bytes, int, float, complex, type(None))
_MOST_NODES = 50_000
_DEEPEST = 12
_DEEPEST_OBJECT = 5

Index = tuple[tuple[int, int], ...]  # a shard's start and stop on each axis


def user_variables(shell: Any) -> dict[str, Any]:
    hidden = shell.user_ns_hidden
    items = list(shell.user_ns.items())
    return {name: value for name, value in items if not name.startswith("_") and hidden.get(name, hidden) is not value}


def is_jax_array(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_jax_array(value)


def plain_array(value: Any) -> Any:
    """The array of numbers behind an array of random keys, without launching anything."""
    return getattr(value, "_base_array", value)


def named_parts(expression: str, value: Any) -> dict[str, Any]:
    """`a, b` has the parts `a` and `b`, which reads better than `a, b[0]`."""
    tree = ast.parse(expression, mode="eval").body
    if isinstance(tree, ast.Tuple | ast.List) and not any(isinstance(item, ast.Starred) for item in tree.elts):
        return dict(zip(map(ast.unparse, tree.elts), value))
    return {str(key): item for key, item in value.items()} if isinstance(tree, ast.Dict) else {expression: value}


def walk(roots: Mapping[str, Any], *, arrays_only: bool) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path. Pytrees are followed, and the attributes of plain objects a few levels deep."""
    # Path, value, the ids of the value and its parents, and how many of those parents are plain objects.
    stack: list[tuple[str, Any, tuple[int, ...], int]] = [(path, v, (id(v),), 0) for path, v in roots.items()]
    stack.reverse()
    for _ in range(_MOST_NODES):
        if not stack:
            return
        path, value, lineage, objects = stack.pop()
        children, is_object = (
            ([], False) if is_array(value) or isinstance(value, _OPAQUE) else _children(value, arrays_only)
        )
        if not children or len(lineage) > _DEEPEST or objects + is_object > _DEEPEST_OBJECT:
            if is_array(value) or not (arrays_only or objects or "._" in path):
                yield path, value
            continue
        fresh = [(key, child) for key, child in reversed(children) if id(child) not in lineage]
        stack.extend((path + key, child, (*lineage, id(child)), objects + is_object) for key, child in fresh)


def _children(value: Any, arrays_only: bool) -> tuple[list[tuple[str, Any]], bool]:
    """Also says whether they are a plain object's attributes."""
    try:
        if type(value) in (list, tuple) or isinstance(value, dict):
            first = next(iter(value.values() if isinstance(value, dict) else value), None)
            if len(value) > 2000 and arrays_only and not is_jax_array(first):  # a data set, not a model
                return [], False
            return [
                (f"[{key!r}]", child) for key, child in (value.items() if isinstance(value, dict) else enumerate(value))
            ], False
        if (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([value]):
            pairs = jax.tree_util.tree_leaves_with_path(value, is_leaf=lambda node: node is not value)
            return [(jax.tree_util.keystr(path), child) for path, child in pairs], False
        if type(value).__module__.partition(".")[0] in ("matplotlib", "pandas", "IPython", "jax", "jaxlib", "logging"):
            return [], False
        return [(f".{name}", child) for name, child in vars(value).items()], True
    except Exception:  # flattening runs the user's own code
        return [], False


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
