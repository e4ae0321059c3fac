"""Notice when asynchronous launches complete, without waiting for them or keeping their results alive."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax

from allranks.probes.jax import jax_private
from allranks.trace.records import Flag, State
from allranks.trace.writer import Ring

_POLL_SECONDS = 0.02
_SMALL_SIZE = 1024
_POLLS_BEFORE_INFERRING = 10


class Completions:
    """A launch is complete when one of its results, the witness, is ready.

    Where the witness was dropped or donated first, a later launch tells: a device runs its launches in order.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._pending: deque[tuple[int, Callable[[], Any]]] = deque()
        self._lock = threading.RLock()
        self._work = threading.Event()
        threading.Thread(target=self._watch, name="allranks completions", daemon=True).start()

    def add(self, serial: int, witness: Any, small: bool) -> None:
        """A small witness is followed through a view of its own, which outlives the user's array by a poll at most."""
        if (not self._pending or self.poll()) and witness is not None and witness.is_ready():
            self._ring.advance(serial, State.DONE)
            return
        self._ring.advance(serial, State.PENDING)
        if small:
            view = jax_private.local_view(witness)
            self._pending.append((serial, lambda: view))
        else:
            self._pending.append((serial, (lambda: None) if witness is None else weakref.ref(witness)))
        if not self._work.is_set():
            self._work.set()

    def poll(self, *, infer: bool = False) -> bool:
        """Record what has completed. Returns whether nothing is left."""
        with self._lock:
            lost = 0
            while lost < len(self._pending):
                ready = _is_ready(self._pending[lost][1]())
                if ready is None:
                    lost += 1
                elif ready:
                    if lost:
                        self._infer(lost)
                    self._ring.advance(self._pending.popleft()[0], State.DONE)
                    lost = 0
                else:
                    return False
            if lost and infer and all(_is_ready(array) is not False for array in jax.live_arrays()):
                self._infer(lost)  # no result of anything is still being computed
            return not self._pending

    def drain(self) -> None:
        """Wait, interruptibly, for all of them."""
        pause = 0.0001
        while not self.poll(infer=True):
            time.sleep(pause)
            pause = min(2 * pause, _POLL_SECONDS)

    def abandon(self) -> None:
        with self._lock:
            while self._pending:
                self._ring.advance(self._pending.popleft()[0], State.FAILED)

    def _infer(self, count: int) -> None:
        for _ in range(count):
            self._ring.advance(self._pending.popleft()[0], State.DONE, Flag.INFERRED)

    def _watch(self) -> None:
        while self._work.wait():
            oldest, polls = 0, 0
            while True:
                time.sleep(_POLL_SECONDS)
                self._work.clear()
                with self._lock:
                    if self.poll(infer=polls % _POLLS_BEFORE_INFERRING == _POLLS_BEFORE_INFERRING - 1):
                        break
                    oldest, polls = self._pending[0][0], polls + 1 if self._pending[0][0] == oldest else 0
                self._work.set()


def choose_witness(results: Sequence[Any]) -> tuple[int, bool]:
    """The smallest result, often the loss, is least likely to be donated. Gives its index, and whether it is small."""
    sizes = [math.prod(result.shape) for result in results]
    index = min(reversed(range(len(sizes))), key=sizes.__getitem__)
    return index, sizes[index] <= _SMALL_SIZE


def _is_ready(array: Any) -> bool | None:
    """None where the array is gone."""
    try:
        return None if array is None or array.is_deleted() else bool(array.is_ready())
    except (RuntimeError, ValueError):
        return None
