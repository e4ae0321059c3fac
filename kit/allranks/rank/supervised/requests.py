"""Find the method that answers a request of the cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from allranks.protocol.engine import EngineRequest, Reply

# Each takes its object, and a request of the type under which it is filed.
_methods: dict[type, Callable[[Any, Any], object]] = {}


def answers(kind: type[EngineRequest[Reply]]) -> Callable[[Callable[[Any, Any], Reply]], Callable[[Any, Any], Reply]]:
    """Mark the method that handles one kind of request. mypy checks the type of its reply."""

    def register(method: Callable[[Any, Any], Reply]) -> Callable[[Any, Any], Reply]:
        _methods[kind] = method
        return method

    return register


def dispatch(request: EngineRequest[Reply], handlers: Iterable[object]) -> object:
    """Have a request answered by whichever of the `handlers` has the method for its kind."""
    method = _methods[type(request)]
    for handler in handlers:
        if getattr(type(handler), method.__name__, None) is method:
            return method(handler, request)
    raise TypeError(f"this rank does not answer {type(request).__name__}")
