"""Spell the command that repeats one run of a hunt."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

_HUNT_FLAGS = ("--repeat", "--seed")


def with_seed(words: Sequence[str], script_arguments: Sequence[str], seed: int) -> str:
    """`words` are the user's arguments of `allranks`, up to any `--`."""
    kept, remaining = [], iter(words)
    for word in remaining:
        if word in _HUNT_FLAGS:
            next(remaining)
        elif word.partition("=")[0] not in _HUNT_FLAGS:
            kept.append(word)
    rest = ["--", *script_arguments] if script_arguments else []
    return shlex.join([*_program(), *kept, "--seed", str(seed), *rest])


def _program() -> list[str]:
    """As the user called it, since `allranks` alone may not be on PATH, or belong to another environment."""
    called = Path(sys.argv[0])
    if called.parts[-2:] == ("allranks", "__main__.py"):
        return [sys.orig_argv[0], "-m", "allranks"]
    on_path = shutil.which("allranks")
    if called.name != "allranks" or (on_path and os.path.realpath(on_path) == os.path.realpath(called)):
        return ["allranks"]
    return [sys.argv[0]]
