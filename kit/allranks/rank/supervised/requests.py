"""Find the method that answers a request of the cluster."""

from __future__ import annotations

import functools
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


def method_for(request: EngineRequest[Reply], handlers: Iterable[object]) -> Callable[[Any], object]:
    """Return the method for a request, bound to whichever of the `handlers` has it.

    The caller makes the call, so that nothing holds the other handlers meanwhile. An engine that detaches frees them.
    """
    method = _methods[type(request)]
    for handler in handlers:
        if getattr(type(handler), method.__name__, None) is method:
            return functools.partial(method, handler)
    raise TypeError(f"this rank does not answer {type(request).__name__}")
