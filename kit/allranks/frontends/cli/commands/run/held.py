"""A terminal that keeps a run's output back until it is known to matter."""

from __future__ import annotations

import contextlib
import pickle
import threading
from typing import IO, TextIO

from allranks.cluster.output.folding import Folded
from allranks.cluster.output.screens import Terminal


class HeldTerminal(Terminal):
    """The output waits in `store`, an empty file, since there may be much. A prompt releases it."""

    def __init__(self, stdout: TextIO, store: IO[bytes]) -> None:
        super().__init__(stdout)
        self._store = store
        self._is_held = True
        self._lock = threading.RLock()  # the output's router prints too

    def release(self) -> None:
        """Print what was kept, and from now on whatever comes."""
        with self._lock:
            if not self._is_held:
                return
            self._is_held = False
            self._store.seek(0)
            with contextlib.suppress(EOFError, pickle.UnpicklingError):  # the latter after a write that failed
                while True:
                    super()._print(pickle.load(self._store))

    def say(self, text: str) -> None:
        self.release()
        super().say(text)

    def _print(self, batch: list[Folded]) -> None:
        with self._lock:
            if self._is_held and batch:
                try:
                    self._store.write(pickle.dumps(batch))
                    return
                except OSError:  # the disk is full
                    self.release()
            super()._print(batch)
