"""Read and check the arguments of a test's marks."""

from __future__ import annotations

import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any

import pytest
from _pytest.skipping import evaluate_skip_marks

from allranks.cluster.start.options import Options
from allranks.diagnosis.precedence import all_causes
from allranks.errors import AllranksError
from allranks.protocol.checks import is_duration
from allranks.trace.cause import Cause

_CAUSES = [cause for cause in all_causes() if cause != Cause.NAN]  # the mark has no way to ask for that check


@dataclass(frozen=True)
class Mark:
    n: int = 2
    runtime: str = "jax"
    devices: int = 1
    timeout: float | None = 60
    expect: str | None = None

    @property
    def options(self) -> Options:
        """Tests with equal options can share ranks. As under `run`, a conftest may configure JAX before it starts."""
        return Options(self.n, self.runtime, self.devices, late_start=True)


def read(item: pytest.Item) -> Mark:
    """Of each argument, the innermost mark that gives it counts: a parameter's, the function's, its class's, ..."""
    marks = [mark for node in item.listchain() for mark in node.own_markers]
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
    """None for a test that will need no ranks. A wrong mark is reported when its own test comes."""
    try:
        return read(item).options if item.get_closest_marker("allranks") and not evaluate_skip_marks(item) else None
    except (AllranksError, pytest.fail.Exception):
        return None


def _checked(mark: Mark) -> Mark:
    Options(mark.n, mark.runtime, mark.devices)
    timeout = mark.timeout
    if timeout is not None and not is_duration(timeout):
        raise AllranksError(f"The timeout must be a positive number of seconds, or None, not {timeout!r}.")
    if mark.expect is not None and mark.expect not in _CAUSES:
        raise AllranksError(f"A test cannot expect {mark.expect!r}. Choose one of {', '.join(_CAUSES)}.")
    return dataclasses.replace(mark, expect=None) if mark.expect == Cause.NONE else mark
