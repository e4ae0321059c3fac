"""Be late after JAX's launches that communicate, and around the calls of its coordination service."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from allranks.rank.probes.delays.moments import Delayer
from allranks.rank.probes.delays.schedule import Moment
from allranks.rank.probes.jax.observers import JaxObserver
from allranks.rank.probes.jax.private import backends, distributed
from allranks.rank.probes.patching import Patches
from allranks.trace.records import Kind

if TYPE_CHECKING:
    from allranks.rank.probes.jax.programs import Program


class JaxDelays(JaxObserver):
    """Tells `Delayer` of the moments after JAX's calls."""

    def __init__(self, delays: Delayer) -> None:
        self._delays = delays

    def after(self, program: Program, results: Sequence[object]) -> None:
        if program.kind == Kind.COLLECTIVE:
            self._delays.communicated()
        if program.kind != Kind.LOCAL:
            self._delays.here(Moment.CALL)

    def after_wait(self, kind: int) -> None:
        if kind == Kind.BARRIER:  # a wait for a key may be polling, which does not count as communication
            self._delays.communicated()
        self._delays.here(Moment.CALL)


def hook_sends(delays: Delayer, patches: Patches) -> None:
    """Be late before a key is set. That waits for no rank, so no probe sees it."""

    def hook(name: str) -> None:
        def send(*args: Any, **kwargs: Any) -> Any:
            delays.here(Moment.SEND)
            return original(*args, **kwargs)

        original = patches.wrap(distributed.client_class(), name, send)

    hook("key_value_set")
    hook("key_value_set_bytes")


def hook_start(delays: Delayer, patches: Patches) -> None:
    """Be late after the backend's start.

    Distributed ranks have just met at the import, and meet again there. Both undo earlier lateness.
    """
    delays.communicated()

    @contextlib.contextmanager
    def starting() -> Iterator[None]:
        yield
        delays.communicated()
        delays.here(Moment.CALL)

    backends.around_backend_start(patches, starting)
