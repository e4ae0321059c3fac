"""Find the name by which the user's code knows an array, such as grads['dense']['kernel']."""

from __future__ import annotations

import ast
import linecache
from collections import ChainMap, deque
from collections.abc import Sequence
from itertools import islice
from types import FrameType
from typing import Any

from allranks.arrays.paths import attribute_step, nnx_role
from allranks.arrays.private import NNX_MAPPING, NNX_VALUE
from allranks.rank.probes.frames import variables
from allranks.source.names import NOT_THE_USERS
from allranks.source.structure import position

_BUDGET = 1500  # values looked at for one name
_DEPTH = 6
_MOST_CLASSES = 1024

_leaf_classes: dict[int, type] = {}  # those that are no containers, by id, which must not be reused

Path = tuple[Any, ...]  # a variable's name, and then a container and its key for each step


def name_of(operand: object, frames: Sequence[FrameType]) -> str:
    """An array's place in a container if it has one, else its outermost plain name, else nothing.

    `frames` are the user's, innermost first.
    """
    if not hasattr(operand, "shape"):
        return ""
    plain = ""
    containers: dict[tuple[str, int], tuple[Path, Any]] = {}  # by name and id, since scopes repeat them
    for scope in reversed(_scopes(frames)):  # `grads` says more than the `args` or `tree` of a helper
        for name, value in list(scope.items()):
            if value is operand and not plain and _is_users_name(name):
                plain = name
            if id(type(value)) not in _leaf_classes and _is_container(value) and _is_users_name(name):
                containers[name, id(value)] = (name,), value
    return _search(operand, deque(containers.values())) or plain


def leaf_in_line(frames: Sequence[FrameType]) -> str:
    """The one array that the line takes by key, for a temporary operand as in `allreduce(2 * grads[name])`."""
    if not frames:
        return ""
    text = "".join(linecache.getlines(frames[0].f_code.co_filename))
    scope, names = ChainMap(*_scopes(frames)), set()
    for node in position(text, frames[0].f_lineno).expressions():
        match node:
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Name(id=index), ctx=ast.Load()):
                tree, key = scope.get(name), scope.get(index)
                if type(key) is str and isinstance(tree, dict) and hasattr(tree.get(key), "shape"):
                    names.add(f"{name}[{key!r}]")
    if len(names) != 1:
        return ""
    return names.pop()


def _scopes(frames: Sequence[FrameType]) -> list[dict[str, Any]]:
    """The variables of each frame, innermost first, and then the innermost one's globals."""
    scopes = [variables(frame) for frame in frames]
    if frames:
        scopes.append(frames[0].f_globals)
    return scopes


def _is_users_name(name: str) -> bool:
    return name.isidentifier() and not NOT_THE_USERS.fullmatch(name)


def _is_container(value: object) -> bool:
    """Nearly all values are none. So callers look in `_leaf_classes` first, which takes a tenth of the time."""
    kind = type(value)
    if issubclass(kind, (dict, list, tuple)) or "__dataclass_fields__" in kind.__dict__ or nnx_role(kind):
        return True
    if len(_leaf_classes) >= _MOST_CLASSES:
        _leaf_classes.clear()
    _leaf_classes[id(kind)] = kind
    return False


def _search(operand: object, queue: deque[tuple[Path, Any]]) -> str:
    """The path to the operand within these containers, found breadth first, or nothing."""
    budget = _BUDGET
    while queue and budget > 0:
        path, container = queue.popleft()
        try:
            children = list(islice(_children(container), min(budget, 512)))
        except RuntimeError:  # another thread is changing it
            continue
        budget -= len(children) + 1
        for key, child in children:
            if child is operand:
                return _spell((*path, (container, key)))
            if id(type(child)) not in _leaf_classes and len(path) < _DEPTH and _is_container(child):
                queue.append(((*path, (container, key)), child))
    return ""


def _children(container: Any) -> Any:
    if isinstance(container, dict):
        return dict.items(container)
    if isinstance(container, list | tuple):
        return enumerate(container)
    role = nnx_role(type(container))
    if role == "variable":
        return [("", getattr(container, NNX_VALUE, None))]
    if role == "state":
        return getattr(container, NNX_MAPPING, {}).items()
    return getattr(container, "__dict__", {}).items()


def _spell(path: Path) -> str:
    text = str(path[0])
    is_in_state = False  # whose inner levels are plain dicts
    for owner, key in path[1:]:
        role = nnx_role(type(owner))
        is_in_state |= role == "state"
        if role == "variable":
            continue
        if isinstance(owner, dict | list | tuple) and not is_in_state:
            text += f"[{key!r}]"
        else:
            text += attribute_step(key)
    return text[:200]
