"""The agent's own stderr is the job's. It passes on the rank's error output, and reads the runtime's messages in it."""

from __future__ import annotations

import contextlib
import os
import select
import stat
import threading

from allranks.agent.watch import Watch

_TAIL_BYTES = 1 << 15


def tell_user(text: str) -> None:
    _pass_on(f"allranks: {text}\n".encode(errors="replace"))


def _pass_on(data: bytes) -> None:
    with contextlib.suppress(OSError):  # the log would go to the same place
        while data:
            select.select([], [2], [])  # a launcher's pipe may be non-blocking
            data = data[os.write(2, data) :]


class ErrorOutput:
    """Reads the rank's stderr from `pipe`, if the rank has diverted it there, or from the file that it goes to."""

    def __init__(self, watch: Watch, pipe: int | None) -> None:
        self._watch, self._pipe = watch, pipe
        self._reading = threading.Lock()
        self._partial_line = b""
        self._file_offset = os.fstat(2).st_size
        if pipe is not None:
            os.set_blocking(pipe, False)
            # No daemon: the rank's children may write for longer than it lives.
            threading.Thread(target=self._relay, args=(pipe,)).start()

    def catch_up(self) -> None:
        if self._pipe is not None:
            self._forward(self._pipe)

    def read_end_of_file(self) -> None:
        """All ranks may write to one file, so each reads only its end, and only when something is wrong."""
        file = os.fstat(2)
        if stat.S_ISREG(file.st_mode):
            start = max(self._file_offset, file.st_size - _TAIL_BYTES)
            with contextlib.suppress(OSError), open("/proc/self/fd/2", "rb") as log:
                log.seek(start)
                lines = log.read(_TAIL_BYTES).rpartition(b"\n")[0]
                self._file_offset = start + len(lines)
                self._watch.read_stderr(lines, shared=True)

    def _relay(self, pipe: int) -> None:
        readable = select.poll()
        readable.register(pipe, select.POLLIN)
        while readable.poll() and self._forward(pipe):
            pass

    def _forward(self, pipe: int) -> bool:
        """Returns whether more may come."""
        with self._reading:
            try:
                data = os.read(pipe, 1 << 16)
            except BlockingIOError:
                return True
            _pass_on(data)
            lines, _, rest = (self._partial_line + data).rpartition(b"\n")
            self._partial_line = rest[-_TAIL_BYTES:]
            self._watch.read_stderr(lines)
            return bool(data)
