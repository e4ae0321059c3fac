"""The start and the end of JAX's backends."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from allranks.rank.probes.jax.private.dispatching import forget_effects
from allranks.rank.probes.jax.private.imports import jax_module
from allranks.rank.probes.patching import Patches


def backend_is_up() -> bool:
    return bool(jax_module("xla_bridge").backends_are_initialized())


def default_backend() -> Any:
    """The backend, if it is up. JAX's own functions for this must not be called while one of them starts it."""
    return jax_module("xla_bridge")._default_backend


def around_backend_start(patches: Patches, context: Callable[[], AbstractContextManager[None]]) -> None:
    """JAX starts its backends inside `context`. Other threads that need one wait until that has ended."""
    lock = threading.RLock()

    def backends() -> Any:
        with lock:
            if backend_is_up():
                return original()
            with context():
                return original()

    original = patches.wrap(jax_module("xla_bridge"), "backends", backends)


def for_each_backend(patches: Patches, action: Callable[[Any], None]) -> None:
    """Call `action` with the backends that are up, and with each later one before the next starts."""

    def start(platform: str) -> Any:
        backend = original(platform)
        action(backend)
        return backend

    original = patches.wrap(jax_module("xla_bridge"), "_init_backend", start)
    for backend in list(jax_module("xla_bridge")._backends.values()):
        action(backend)


def drop_backends() -> None:
    forget_effects()
    jax_module("api").clear_backends()
