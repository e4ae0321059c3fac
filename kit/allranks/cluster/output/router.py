"""Carry the ranks' output from the links' threads to the cell that shows it."""

from __future__ import annotations

import functools
import queue
import threading
from collections import deque
from collections.abc import Callable

from allranks.cluster.output.output import Output
from allranks.verbose import tolerate

_QUEUED_CHUNKS = 8  # of up to 2 MB. Past this, the ranks wait for a slow terminal, as they would without us.
_KEPT_CHUNKS = 200
_KEPT_BYTES = 20_000  # per chunk and stream


class OutputRouter:
    """Hands each chunk of output to the cell that is being shown.

    One thread does all the work, in order of arrival, so that a print that fails cannot take a rank's link with it.
    What ranks print between cells is kept, within bounds, and shown with the next cell.
    """

    def __init__(self) -> None:
        self._output: Output | None = None
        self._between_cells: deque[tuple[int, bytes, bytes]] = deque(maxlen=_KEPT_CHUNKS)
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue(_QUEUED_CHUNKS)
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="allranks output", daemon=True)
        self._thread.start()

    def add(self, rank: int, stdout: bytes, stderr: bytes) -> None:
        if not self._closed:
            self._tasks.put(functools.partial(self._deliver, rank, stdout, stderr))

    def direct_to(self, output: Output | None) -> None:
        """Send further output there. None stands for no cell, and waits until the last has had all of its own."""
        switch = functools.partial(self._switch, output)
        if output is None:
            self._run_and_wait(switch)
        elif not self._closed:
            self._tasks.put(switch)

    def wait_until_delivered(self) -> None:
        self._run_and_wait(lambda: None)

    def recent_stderr(self) -> str:
        """The end of what the ranks wrote to stderr since the last cell."""
        chunks: list[bytes] = []
        self._run_and_wait(lambda: chunks.extend(stderr for _, _, stderr in self._between_cells))
        return b"".join(chunks)[-1500:].decode(errors="replace")

    def close(self) -> None:
        self._closed = True
        self._tasks.put(None)

    def _run_and_wait(self, task: Callable[[], None]) -> None:
        if self._closed:
            return
        done = threading.Event()
        self._tasks.put(task)
        self._tasks.put(done.set)
        while self._thread.is_alive() and not done.wait(1):  # another thread may close the router meanwhile
            pass

    def _work(self) -> None:
        for task in iter(self._tasks.get, None):
            with tolerate("show the ranks' output", Exception):
                task()

    def _deliver(self, rank: int, stdout: bytes, stderr: bytes) -> None:
        if self._output:
            self._output.add(rank, stdout, stderr)
        else:
            self._between_cells.append((rank, stdout[-_KEPT_BYTES:], stderr[-_KEPT_BYTES:]))

    def _switch(self, output: Output | None) -> None:
        self._output = output
        if output is None:
            return
        while self._between_cells:
            output.add(*self._between_cells.popleft())
