"""Send everything that a rank prints or displays through two pipes to its agent."""

from __future__ import annotations

import base64
import builtins
import fcntl
import io
import json
import os
import sys
import threading
from typing import Any, NoReturn, TextIO

from allranks.errors import AllranksError
from allranks.log import logger, tolerate
from allranks.probes.patching import Patches

_PIPE_SIZE = 1 << 20


class _Pipe(io.FileIO):
    """A print must not fail because nobody listens any more."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


class Streams:
    """Redirects the engine's output until `patches` are undone. `stdout` and `stderr` are the ends for the agent."""

    def __init__(self, patches: Patches, shell: Any, marker: str) -> None:
        self._marker, self._displaying = marker, threading.Lock()
        self.stdout = self._redirect(patches, "stdout", 1)
        self.stderr = self._redirect(patches, "stderr", 2)
        self._displays = _open(1)
        patches.set(shell.kernel.log, "disabled", True)  # it would report each request among the user's output
        patches.set(shell.display_pub, "publish", self._publish)
        patches.set(shell.display_pub, "clear_output", lambda wait=False: None)
        patches.set(builtins, "input", _no_input)
        patches.set(sys, "breakpointhook", _no_breakpoint)
        patches.on_import("tqdm.notebook", lambda: _text_bars(patches))
        # tqdm.auto draws a widget where it finds this key.
        if "IPKernelApp" in shell.config:
            kernel_config = shell.config.pop("IPKernelApp")
            patches.on_undo(lambda: shell.config.update({"IPKernelApp": kernel_config}))
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")

    @staticmethod
    def _redirect(patches: Patches, name: str, fd: int) -> int:
        reader, writer = os.pipe()
        with tolerate("enlarge the pipe for output", AttributeError, OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        saved = os.dup(fd)
        os.dup2(writer, fd)
        os.close(writer)

        def restore() -> None:
            os.dup2(saved, fd)
            os.close(saved)

        patches.on_undo(restore)
        patches.set(sys, name, _open(fd))
        return reader

    def _publish(self, data: dict[str, Any], metadata: Any = None, *args: object, **options: object) -> None:
        """A display travels as one marked line of stdout, which keeps it in order with the prints."""
        # A widget would need a channel from the browser to this rank.
        bundle = {kind: value for kind, value in data.items() if "jupyter.widget" not in kind}
        line = json.dumps({"data": bundle, "metadata": metadata or {}}, default=_encode)
        with self._displaying:
            with tolerate("flush the prints before a display", Exception):
                sys.stdout.flush()
            self._displays.write(f"{self._marker}{line}\n")


def _open(fd: int) -> TextIO:
    pipe = io.BufferedWriter(_Pipe(fd, "w", closefd=False))
    return io.TextIOWrapper(pipe, "utf-8", "backslashreplace", line_buffering=True)


def flush_output() -> None:
    """Replace a stream that the cell has closed or broken. The engine flushes both, and would send no reply."""
    for name, fd in (("stdout", 1), ("stderr", 2)):
        try:
            getattr(sys, name).flush()
        except Exception:
            logger.debug("could not flush the cell's output", exc_info=True)
            setattr(sys, name, _open(fd))


def _encode(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _text_bars(patches: Patches) -> None:
    notebook, plain = sys.modules["tqdm.notebook"], sys.modules["tqdm.std"]
    patches.set(notebook, "tqdm", plain.tqdm)
    patches.set(notebook, "trange", plain.trange)


def _no_input(prompt: object = "") -> NoReturn:
    raise AllranksError("input() cannot work on a rank, which has no keyboard. Use `%ranks push NAME` to send a value.")


def _no_breakpoint(*args: object, **kwargs: object) -> None:
    print(
        "breakpoint() cannot work on a rank, and is skipped. Raise an error there instead: "
        "`%ranks shapes` and `%ranks pull` then see that function's variables.",
        file=sys.stderr,
    )
