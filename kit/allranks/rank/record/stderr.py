"""Lead a recorded rank's error output through its agent, which keeps the runtime's messages and passes all on."""

from __future__ import annotations

import contextlib
import os
import stat

from allranks.rank.descriptors import is_same_file


class StderrDetour:
    """A pipe that takes the place of a stderr that is a pipe already, so that the program cannot tell.

    With any other stderr there is no `reader`, and the methods do nothing.
    """

    def __init__(self) -> None:
        self.reader: int | None = None  # for the agent
        self._is_diverted = False
        if _is_own_pipe():
            self._original = os.dup(2)
            self.reader, self._writer = os.pipe()
            self._original_file, self._pipe = os.fstat(2), os.fstat(self._writer)

    @property
    def can_divert(self) -> bool:
        """Whether that is yet to be done, and the program has left its stderr and our pipe alone."""
        if self.reader is None or self._is_diverted:
            return False
        return is_same_file(2, self._original_file) and is_same_file(self._writer, self._pipe)

    def divert(self) -> None:
        os.dup2(self._writer, 2)
        self._is_diverted = True

    def restore(self) -> None:
        if not self._is_diverted:
            return
        if is_same_file(2, self._pipe) and is_same_file(self._original, self._original_file):
            os.dup2(self._original, 2)

    def take_over(self) -> None:
        """Stand in for an agent that has died: pass on what is still written to the pipe, as by child processes."""
        self.restore()
        if self.reader is None:
            return
        with contextlib.suppress(OSError):
            while is_same_file(self.reader, self._pipe) and (data := os.read(self.reader, 1 << 16)):
                os.write(self._original, data)

    def close(self) -> None:
        """Close our copies in a forked child. One that becomes a daemon must not keep the launcher's pipe open."""
        if self.reader is None:
            return
        files = {self._original: self._original_file, self.reader: self._pipe, self._writer: self._pipe}
        for fd, file in files.items():
            if is_same_file(fd, file):
                os.close(fd)


def _is_own_pipe() -> bool:
    """Whether stderr is a pipe that stdout does not share. A detour for only one would change the order of lines."""
    stderr = os.fstat(2)
    return stat.S_ISFIFO(stderr.st_mode) and not is_same_file(1, stderr)
