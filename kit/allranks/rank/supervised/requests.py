"""Find the method that answers a request of the notebook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from allranks.protocol.engine import EngineRequest, Reply

# Each takes its object, and a request of the type under which it is filed.
_methods: dict[type, Callable[[Any, Any], object]] = {}


def answers(kind: type[EngineRequest[Reply]]) -> Callable[[Callable[[Any, Any], Reply]], Callable[[Any, Any], Reply]]:
    """Marks the method that handles one kind of request. mypy checks the type of its reply."""

    def register(method: Callable[[Any, Any], Reply]) -> Callable[[Any, Any], Reply]:
        _methods[kind] = method
        return method

    return register


def method_for(request: EngineRequest[Reply]) -> Callable[[Any, Any], object]:
    return _methods[type(request)]
