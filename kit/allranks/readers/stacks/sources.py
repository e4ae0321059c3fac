"""The source files of another process, from which its stacks get their lines of code."""

from __future__ import annotations

import os
import re
import tokenize
from collections.abc import Sequence

from allranks.rank.probes.frames import is_users
from allranks.readers.stacks.sightings import Process
from allranks.trace.entries import Frame
from allranks.verbose import tolerate

_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)|^<")
_RUNTIME = re.compile(r"/(jax|jaxlib|mpi4jax|mpi4py|numpy)/")

Location = tuple[str, int, str]  # file, line and function


class Sources:
    def __init__(self, process: Process) -> None:
        self._process = process
        self.texts: dict[str, str] = {}  # of the files that `frames` has met

    def frames(self, stack: Sequence[Location]) -> tuple[Frame, ...]:
        files = {file for file, _, _ in stack if not _STANDARD_LIBRARY.search(file)}
        # A program that is installed as a package has no file outside site-packages.
        own = set(filter(is_users, files)) or {file for file in files if not _RUNTIME.search(file)}
        own |= {file for file, _, _ in stack[-1:] if file in ("<string>", "<stdin>")}
        frames = []
        for file, line, function in stack:
            if file not in self.texts:
                self.texts[file] = _read(self._path(file))
            code = "".join(self.texts[file].split("\n")[line - 1 : line])
            frames.append(Frame(file, line, function, code.rstrip()[:300], file in own))
        return tuple(frames)

    def is_edited(self, file: str) -> bool:
        # A process's start is known only to a second or so.
        return os.path.isfile(self._path(file)) and os.path.getmtime(self._path(file)) > self._process.started + 2

    def _path(self, file: str) -> str:
        """A file as the process sees it, which may be in a container."""
        return f"/proc/{self._process.pid}/{'root' if os.path.isabs(file) else 'cwd'}/{file}"


def _read(path: str) -> str:
    with tolerate("read a source file", OSError, SyntaxError, UnicodeError):
        if os.path.isfile(path):  # reading a pipe would take the job's input
            with tokenize.open(path) as source:
                return source.read()
    return ""
