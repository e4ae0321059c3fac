"""Find the name by which the user's code knows an array, such as grads['dense']['kernel']."""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
from collections import ChainMap, deque
from collections.abc import Sequence
from itertools import islice, pairwise
from types import FrameType
from typing import Any

from allranks.source.names import NOT_THE_USERS
from allranks.source.structure import position

_BUDGET = 1500  # values looked at for one name
_DEPTH = 6

Path = tuple[Any, ...]


def variables(frame: FrameType) -> dict[str, Any]:
    """The one way to read a frame's locals, which leaves the frame as it was."""
    snapshot, code = frame.f_locals, frame.f_code
    copy = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot, and with it every array that its variables hold now.
    # If the frame is being traced, Python writes the snapshot back, so that emptying it would unbind them.
    is_unused = sys.getrefcount(snapshot) <= 3 and frame.f_trace is None
    if sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED and is_unused:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return copy


def name_of(operand: object, frames: Sequence[FrameType]) -> str:
    """Its place in a container if it has one, else its outermost plain name, else nothing."""
    if not hasattr(operand, "shape"):
        return ""
    plain, queue = "", deque[tuple[Path, Any]]()
    scopes = _scopes(frames)
    for scope in scopes:
        names = [name for name, value in list(scope.items()) if value is operand and name.isidentifier()]
        plain = next((name for name in names if not NOT_THE_USERS.fullmatch(name)), plain)
    # Outermost first: `grads` says more than the `args` or `tree` of a helper.
    named = (item for scope in reversed(scopes) for item in list(scope.items()) if _is_container(item[1]))
    for name, value in {(name, id(value)): (name, value) for name, value in named}.values():
        if name.isidentifier() and not NOT_THE_USERS.fullmatch(name):
            queue.append(((name,), value))
    return _search(operand, queue) or plain


def leaf_being_mapped(stack: Sequence[FrameType]) -> object:
    """The leaf that the innermost tree_map on the stack has reached."""
    for inner, outer in pairwise(stack):
        if outer.f_code.co_name == "tree_map" and inner.f_code.co_name == "<genexpr>":
            return next(iter(variables(inner).get("xs", ())), None)
    return None


def leaf_in_line(frames: Sequence[FrameType]) -> str:
    """For `allreduce(2 * grads[name])`, whose operand is a temporary: the one array that the line takes by key."""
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
    return names.pop() if len(names) == 1 else ""


def _scopes(frames: Sequence[FrameType]) -> list[dict[str, Any]]:
    """Innermost first."""
    return [*map(variables, frames), *(frame.f_globals for frame in frames[:1])]


def _is_container(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, (dict, list, tuple)) or "__dataclass_fields__" in kind.__dict__


def _search(operand: object, queue: deque[tuple[Path, Any]]) -> str:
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
            if len(path) < _DEPTH and _is_container(child):
                queue.append(((*path, (container, key)), child))
    return ""


def _children(container: Any) -> Any:
    if isinstance(container, dict):
        return dict.items(container)
    return enumerate(container) if isinstance(container, list | tuple) else getattr(container, "__dict__", {}).items()


def _spell(path: Path) -> str:
    steps = (f"[{key!r}]" if isinstance(owner, dict | list | tuple) else f".{key}" for owner, key in path[1:])
    return (str(path[0]) + "".join(steps))[:200]
