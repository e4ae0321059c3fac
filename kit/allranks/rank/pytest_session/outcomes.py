"""Convert pytest's objects to the structs of `protocol.testing`, and back. The pytest process uses this too."""

from __future__ import annotations

import builtins
import copy
import warnings
from typing import Any

import pytest

from allranks.protocol.testing import ItemAddress, PhaseOutcome, RecordedWarning


def address_of(item: pytest.Item) -> ItemAddress:
    """Name a test in a way that holds in every process.

    The node id would not do. Plugins change it, and for files outside the rootdir it depends on the arguments.
    """
    names = []
    for node in item.listchain():
        if not isinstance(node, pytest.Session | pytest.Directory):
            names.append(node.name)
    return str(item.path), *names[1:]


def outcome_of(report: pytest.TestReport | pytest.CollectReport) -> PhaseOutcome:
    """Return what a report says about the end of its phase."""
    if hasattr(report, "wasxfail"):
        if report.passed:
            return PhaseOutcome("xpassed", str(report.wasxfail))
        return PhaseOutcome("xfailed", str(report.wasxfail))
    if report.passed:
        return PhaseOutcome("passed")
    if isinstance(report.longrepr, tuple):
        file, line, reason = report.longrepr
        return PhaseOutcome("skipped", reason.removeprefix("Skipped: "), place=(str(file), line or 0))
    if crash := getattr(report.longrepr, "reprcrash", None):
        traceback = report._to_json()["longrepr"]  # as pytest-xdist sends it
        return PhaseOutcome("failed", crash.message, traceback, place=(str(crash.path), crash.lineno))
    return failure(str(report.longrepr))


def failure(text: str) -> PhaseOutcome:
    """Return the outcome of a failure that has no traceback."""
    return PhaseOutcome("failed", summary=text, explanation=text)


def explanation_of(outcome: PhaseOutcome) -> Any:
    """Return a failure's explanation as the `longrepr` of a report: text, or a new object of pytest's."""
    if isinstance(outcome.explanation, str):
        return outcome.explanation
    fields: dict[str, object] = {
        "nodeid": "",
        "location": ("", 0, ""),
        "keywords": {},
        "outcome": "failed",
        "when": "call",
        "longrepr": copy.deepcopy(outcome.explanation),  # pytest converts it in place
    }
    return pytest.TestReport._from_json(fields).longrepr


def recorded(warning: warnings.WarningMessage) -> RecordedWarning:
    """Describe a warning. A library's own category goes into the text, since the pytest process may lack it."""
    text = str(warning.message)
    for category in warning.category.__mro__:
        if category.__module__ in ("builtins", "pytest"):
            break
    if category is not warning.category:
        text = f"{warning.category.__name__}: {text}"
    return RecordedWarning(text, category.__name__, str(warning.filename), warning.lineno)


def category_of(warning: RecordedWarning) -> type[Warning]:
    category: type[Warning] = getattr(builtins, warning.category, Warning)
    return getattr(pytest, warning.category, category)
