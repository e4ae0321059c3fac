"""Write the plain-JAX script for an operation whose equal operands gave another result, and try it."""

from __future__ import annotations

import itertools
import math
import os
import subprocess
import sys

from allranks.diagnosis.numbers.outcome import Miscomputed
from allranks.frontends.cli.commands.diff.runner import say
from allranks.trace.cell import Demonstration
from allranks.views import reproducer

_MOST_SECONDS = 120
_MOST_ELEMENTS = 50_000_000  # each device gets a copy


def demonstrate(miscomputed: Miscomputed) -> Demonstration:
    try:
        file = _write_new(reproducer.file_stem(miscomputed), reproducer.script(miscomputed))
    except reproducer.Unwritable as error:
        return Demonstration(outcome=str(error))
    except OSError as error:
        return Demonstration(outcome=f"this folder takes no file ({error.strerror})")
    if sum(math.prod(operand.shape) for operand in miscomputed.operands) > _MOST_ELEMENTS:
        return Demonstration(file, outcome="it was not run, since its operands are large")
    say(f"trying {file}, which has that operation alone")
    return _tried(file)


def _write_new(stem: str, text: str) -> str:
    """Write a file that is not there yet, and return its name. It is private, like all that holds values."""
    name = f"{stem}.py"
    for number in itertools.count(2):
        try:
            descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            break
        except FileExistsError:
            name = f"{stem}_{number}.py"
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    return name


def _tried(file: str) -> Demonstration:
    command = [sys.executable, "-P", file]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        return Demonstration(file, outcome=f"it did not end within {_MOST_SECONDS} s")
    if done.returncode == 0:
        return Demonstration(file, outcome="on CPU devices its results agree")
    last_line = done.stdout.strip().rpartition("\n")[2]
    if done.returncode == 1 and last_line.startswith(reproducer.DIFFERS):  # an exception gives that status too
        return Demonstration(file, is_shown=True, outcome=last_line)
    return Demonstration(file, outcome="it fails with an error of its own")
