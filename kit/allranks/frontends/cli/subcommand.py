"""What a subcommand of `allranks` is, and the exit statuses that all of them share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass

NO_FINDING, FINDING, WRONG_CALL, INTERRUPTED = 0, 1, 2, 130


@dataclass(frozen=True)
class Subcommand:
    """Each file in `commands` ends with one of these, and `main.SUBCOMMANDS` lists them.

    All those files are imported on every start, also by `record` inside the user's job. So they import whatever is
    heavy inside `run`.
    """

    name: str
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]  # returns the exit status
    takes_script_arguments: bool = False  # what follows `--` is not parsed, and arrives as `script_arguments`
    becomes_the_script: bool = False  # so stdout and Ctrl-C must behave as they would without us
