"""Be late after JAX's launches that communicate, and around the calls of its coordination service."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from allranks.rank.probes.delays.delays import Delays
from allranks.rank.probes.delays.schedule import Moment
from allranks.rank.probes.jax.launches import Launches
from allranks.rank.probes.jax.private import backends, distributed
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.patching import Patches
from allranks.trace.records import Kind

Method = Callable[..., object]


def install(delays: Delays, patches: Patches, launches: Launches) -> None:
    def after(program: Program, *details: Any) -> None:
        plain_after(program, *details)
        if program.kind == Kind.COLLECTIVE:
            delays.communicated()
        if program.kind != Kind.LOCAL:
            delays.here(Moment.CALL)

    plain_after = patches.wrap(launches, "after", after)
    client = distributed.client_class()
    wrappers = {
        "wait_at_barrier": _barrier,
        "blocking_key_value_get": _get,
        "blocking_key_value_get_bytes": _get,
        "key_value_set": _set,
        "key_value_set_bytes": _set,
    }
    for name, wrapper in wrappers.items():
        patches.wrap(client, name, wrapper(delays, getattr(client, name)))


def hook_start(delays: Delays, patches: Patches) -> None:
    """Distributed ranks have just met at the import, and meet again at the backend. Both undo earlier lateness."""
    delays.communicated()

    @contextlib.contextmanager
    def starting() -> Iterator[None]:
        yield
        delays.communicated()
        delays.here(Moment.CALL)

    backends.around_backend_start(patches, starting)


def _barrier(delays: Delays, method: Method) -> Method:
    def call(*args: object, **kwargs: object) -> None:
        method(*args, **kwargs)
        delays.communicated()
        delays.here(Moment.CALL)

    return call


def _get(delays: Delays, method: Method) -> Method:
    """It may be polling, which does not count as communication."""

    def call(*args: object, **kwargs: object) -> object:
        value = method(*args, **kwargs)
        delays.here(Moment.CALL)
        return value

    return call


def _set(delays: Delays, method: Method) -> Method:
    def call(*args: object, **kwargs: object) -> object:
        delays.here(Moment.SEND)
        return method(*args, **kwargs)

    return call
