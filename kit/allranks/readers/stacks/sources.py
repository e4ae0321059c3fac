"""The source files of another process, from which its stacks get their lines of code."""

from __future__ import annotations

import os
import re
import tokenize
from collections.abc import Sequence
from typing import NamedTuple

from allranks.rank.probes.frames import PICKLED, is_users
from allranks.trace.entries.base import Frame
from allranks.trace.sightings import Process
from allranks.trace.stacks import STANDARD_LIBRARY
from allranks.verbose import tolerate

_PYTHONS_OWN = re.compile(f"{STANDARD_LIBRARY}|^<")
_RUNTIME = re.compile(r"/(jax|jaxlib|mpi4jax|mpi4py|numpy)/")


class BareFrame(NamedTuple):
    """A frame as py-spy gives it, without its code."""

    file: str
    line: int
    function: str


class Sources:
    def __init__(self, process: Process) -> None:
        self._process = process
        self.texts: dict[str, str] = {}  # of the files that `frames` has met

    def frames(self, stack: Sequence[BareFrame]) -> tuple[Frame, ...]:
        """Give each location of a stack its code, and say which are the user's."""
        own = _users_files(stack)
        frames = []
        for file, line, function in stack:
            if file not in self.texts:
                self.texts[file] = _read(self._path(file))
            code = "".join(self.texts[file].split("\n")[line - 1 : line])
            frames.append(Frame(file, line, function, code.rstrip()[:300], file in own))
        return tuple(frames)

    def is_edited(self, file: str) -> bool:
        """Whether a file is newer than the process, whose start is known only to a second or so."""
        path = self._path(file)
        return os.path.isfile(path) and os.path.getmtime(path) > self._process.started + 2

    def _path(self, file: str) -> str:
        """Return the path of a file as the process sees it, which may be in a container."""
        base = "root" if os.path.isabs(file) else "cwd"
        return f"/proc/{self._process.pid}/{base}/{file}"


def _users_files(stack: Sequence[BareFrame]) -> set[str]:
    files = {location.file for location in stack if not _PYTHONS_OWN.search(location.file)}
    own = {file for file in files if is_users(file)}
    if not own:  # a program that is installed as a package has no file outside site-packages
        own = {file for file in files if not _RUNTIME.search(file)}
    own.update(location.file for location in stack if location.file == PICKLED)
    if stack and stack[-1].file in ("<string>", "<stdin>"):
        own.add(stack[-1].file)
    return own


def _read(path: str) -> str:
    with tolerate("read a source file", OSError, SyntaxError, UnicodeError):
        if os.path.isfile(path):  # reading a pipe would take the job's input
            with tokenize.open(path) as source:
                return source.read()
    return ""
