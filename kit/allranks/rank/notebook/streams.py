"""Send everything that an engine's cells print or display to its agent, whatever they do to their streams."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any

from allranks.rank.notebook.displays import DisplayPublisher
from allranks.rank.probes.patching import Patches
from allranks.rank.supervised.pipes import FDS, Pipes, Stream, open_stream


class Streams:
    """Keeps each cell's output and displays flowing into the `pipes`, until `patches` are undone."""

    def __init__(self, patches: Patches, pipes: Pipes, shell: Any, marker: str) -> None:
        self._spares = pipes.writers
        self._depth = 0  # a magic such as %%capture runs a cell inside the cell
        stdout, stderr = open_stream(self._spares["stdout"]), open_stream(self._spares["stderr"])
        DisplayPublisher(patches, shell, marker, stdout, stderr)
        for event, callback in (("pre_execute", self._before_cell), ("post_execute", self._after_cell)):
            shell.events.register(event, callback)
            patches.on_undo(functools.partial(shell.events.unregister, event, callback))
        patches.set(shell.kernel.log, "disabled", True)  # it would report each request among the user's output
        patches.on_import("tqdm.notebook", lambda: _text_bars(patches))
        # tqdm.auto draws a widget where it finds this key.
        if "IPKernelApp" in shell.config:
            kernel_config = shell.config.pop("IPKernelApp")
            patches.on_undo(lambda: shell.config.update({"IPKernelApp": kernel_config}))
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")

    def _before_cell(self) -> None:
        """Replace each stream that the last cell has left leading elsewhere."""
        self._depth += 1
        if self._depth > 1:
            return
        for name, fd in FDS.items():
            spare = self._spares[name]
            if _leads_to(getattr(sys, name, None), spare):
                continue
            if _is_same_file(fd, spare):
                setattr(sys, name, open_stream(fd))
            else:
                setattr(sys, name, open_stream(spare))

    def _after_cell(self) -> None:
        """Reopen a descriptor that the cell has closed, before some other file gets its number."""
        self._depth = max(0, self._depth - 1)
        for name, fd in FDS.items():
            try:
                os.fstat(fd)
            except OSError:
                os.dup2(self._spares[name], fd)


def _is_same_file(fd: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(fd, other)
    except OSError:
        return False


def _leads_to(stream: Any, pipe: int) -> bool:
    """Whether what is written to the stream comes out of the pipe, as with one that also copies it to a log."""
    if isinstance(stream, Stream):
        return _is_same_file(stream.fileno(), pipe)
    with contextlib.suppress(Exception):  # it may be any object, and need have no file
        if _is_same_file(stream.fileno(), pipe):
            return True
    Stream.reached = False
    with contextlib.suppress(Exception):
        stream.write("")
    return Stream.reached


def _text_bars(patches: Patches) -> None:
    notebook, plain = sys.modules["tqdm.notebook"], sys.modules["tqdm.std"]
    patches.set(notebook, "tqdm", plain.tqdm)
    patches.set(notebook, "trange", plain.trange)
