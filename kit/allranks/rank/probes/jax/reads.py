"""Give a launch its exact end when the program waits for a result.

A poll would notice that end up to 20 ms later, and so hide as much of the host's time until the next launch.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from allranks.rank.probes.jax.completions import Completions
from allranks.rank.probes.jax.private import buffers
from allranks.rank.probes.patching import Patches


def install(patches: Patches, completions: Completions) -> None:
    pid = os.getpid()  # a forked child may read arrays, but has a copy of the lock that nobody releases

    def timed(wait: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def wait_and_look(awaited: Any) -> Any:
            try:
                if not completions.pending or os.getpid() != pid:
                    return wait(awaited)
                completions.look()
                result = wait(awaited)
            except BaseException as error:
                if error.__traceback__:  # the program's traceback is to be what it is without us
                    error.__traceback__ = error.__traceback__.tb_next
                raise
            completions.look(has_waited=True)
            return result

        return wait_and_look

    buffers.hook_waits(patches, timed)
