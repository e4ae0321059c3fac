"""Send everything that an engine's cells print or display to its agent, whatever they do to their streams."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from allranks.rank.notebook.displays import DisplayPublisher
from allranks.rank.probes.patching import Patches
from allranks.rank.supervised.pipes import Pipes, open_stream


class Streams:
    """Keeps each cell's output and displays flowing into the `pipes`, until `patches` are undone."""

    def __init__(self, patches: Patches, pipes: Pipes, shell: Any, marker: str) -> None:
        self._pipes = pipes
        self._depth = 0  # a magic such as %%capture runs a cell inside the cell
        stdout, stderr = open_stream(pipes.writers["stdout"]), open_stream(pipes.writers["stderr"])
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
        self._depth += 1
        if self._depth == 1:
            self._pipes.restore_streams()

    def _after_cell(self) -> None:
        self._depth = max(0, self._depth - 1)
        self._pipes.reopen_descriptors()


def _text_bars(patches: Patches) -> None:
    notebook, plain = sys.modules["tqdm.notebook"], sys.modules["tqdm.std"]
    patches.set(notebook, "tqdm", plain.tqdm)
    patches.set(notebook, "trange", plain.trange)
