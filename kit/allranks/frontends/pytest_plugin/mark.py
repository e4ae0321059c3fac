"""Read and check the arguments of a test's marks."""

from __future__ import annotations

import dataclasses
import inspect
import os
from dataclasses import dataclass
from typing import Any

import pytest
from _pytest.skipping import evaluate_skip_marks

from allranks.cluster.start.options import Options
from allranks.errors import AllranksError
from allranks.protocol.checks import Checks
from allranks.trace.cause import Cause


@dataclass(frozen=True)
class Mark:
    """The arguments of `pytest.mark.allranks`."""

    n: int = 2
    runtime: str = "jax"
    devices: int = 1
    timeout: float | None = 60
    expect: str | None = None

    @property
    def options(self) -> Options:
        """How to start the ranks. Tests with equal options share them. A conftest may still configure JAX."""
        env = {"PYTHONHASHSEED": _hash_seed()}
        return Options(self.n, self.runtime, self.devices, env, late_start=True, for_tests=True)

    @property
    def checks(self) -> Checks:
        return Checks(timeout=self.timeout)


def _hash_seed() -> str:
    """Return that of all ranks. Each builds its own parameters, and those from a set must come in one order.

    The seed is fixed, so that ranks which replace these, and those of other workers, give a test's id the same meaning.
    """
    seed = os.environ.get("PYTHONHASHSEED", "")
    return seed if seed.isdecimal() else "0"


def read(item: pytest.Item) -> Mark:
    """Merge a test's marks. For each argument the innermost counts: a parameter's, the function's, its class's, ..."""
    marks = []
    for node in item.listchain():
        marks += node.own_markers
    if hasattr(item, "callspec"):
        marks += item.callspec.marks
    given: dict[str, Any] = {}
    for mark in marks:
        if mark.name == "allranks":
            try:
                given |= inspect.signature(Mark).bind(*mark.args, **mark.kwargs).arguments
            except TypeError as error:
                names = ", ".join(field.name for field in dataclasses.fields(Mark))
                raise AllranksError(f"The allranks mark takes {names}: {error}.") from None
    return _checked(Mark(**given))


def options_of(item: pytest.Item) -> Options | None:
    """Return the options of a test's ranks, or None if it will need none. A wrong mark is reported in its own turn."""
    if not item.get_closest_marker("allranks"):
        return None
    try:
        if evaluate_skip_marks(item):
            return None
        return read(item).options
    except (AllranksError, pytest.fail.Exception):
        return None


def _checked(mark: Mark) -> Mark:
    """Return the mark, or raise if an argument is wrong."""
    Options(mark.n, mark.runtime, mark.devices)  # these two check their own arguments
    Checks(timeout=mark.timeout)
    if mark.expect is None:
        return mark
    from allranks.diagnosis.precedence import causes_of_one_run  # slow, and a mark is read before the hub starts

    causes = [cause for cause in causes_of_one_run() if cause != Cause.NAN]  # the mark cannot ask for that check
    if mark.expect not in causes:
        raise AllranksError(f"A test cannot expect {mark.expect!r}. Choose one of {', '.join(causes)}.")
    if mark.expect == Cause.NONE:
        return dataclasses.replace(mark, expect=None)
    return mark
