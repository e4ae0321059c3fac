"""The flags that choose the `Checks`, for the command and the magics alike."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Collection

from allranks.protocol.checks import Checks, is_duration

# By the field of `Checks` that each one sets. A flag that starts with --no- turns its check off.
_SWITCHES = {
    "guard": ("--no-guard", "let ranks enter collectives that they disagree on"),
    "values": ("--no-values", "do not compare the data that ranks must agree on"),
    "nans": ("--nans", "stop at the first new NaN or infinity, and find where it arose"),
    "numbers": ("--numbers", "store sketches of all inputs and results, so that `diff` can compare two runs"),
    "deep": ("--deep", "mark each collective inside programs (CPU only; compiles again)"),
}


def add_check_flags(parser: argparse.ArgumentParser, defaults: Checks, *, fixed: Collection[str] = ()) -> None:
    """Add --timeout and a switch for each check. `checks_of` reads them back.

    Args:
        parser: gets the flags.
        defaults: the checks when no flag is given.
        fixed: the fields of `Checks` that get no flag, and so keep their default.
    """
    add_timeout_flag(parser, defaults.timeout)
    for field, (flag, help_text) in _SWITCHES.items():
        if field not in fixed:
            is_on = not flag.startswith("--no-")
            parser.add_argument(flag, dest=field, action="store_const", const=is_on, help=help_text)
        parser.set_defaults(**{field: getattr(defaults, field)})


def add_timeout_flag(parser: argparse.ArgumentParser, default: float | None) -> None:
    help_text = f"how long a rank may wait for its peers (default: {default or 'until Interrupt'})"
    parser.add_argument("--timeout", type=_seconds, default=default, metavar="S", help=help_text)


def checks_of(arguments: argparse.Namespace) -> Checks:
    """Return what the flags of `add_check_flags` chose."""
    return Checks(timeout=arguments.timeout, **{field: getattr(arguments, field) for field in _SWITCHES})


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if is_duration(float(text)):
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
