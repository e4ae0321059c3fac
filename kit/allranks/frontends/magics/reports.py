"""The reports that `%ranks diff` can name: those in the notebook's variables, and those on stored traces."""

from __future__ import annotations

import os
from collections.abc import Mapping

from allranks.english import listed
from allranks.errors import AllranksError
from allranks.report import Report, load_for_diff


def report_names(variables: Mapping[str, object]) -> list[str]:
    """List the variables that hold a report, but for IPython's history of outputs."""
    return [name for name, value in variables.items() if isinstance(value, Report) and not name.startswith("_")]


def named_report(variables: Mapping[str, object], name: str) -> Report:
    """A variable with a report goes before a folder of the same name. Any other variable does not."""
    value = variables.get(name)
    if isinstance(value, Report):
        return value
    if os.path.exists(name) or not name.isidentifier():
        return load_for_diff(os.path.expanduser(name))
    if isinstance(value, str | os.PathLike):
        raise AllranksError(f"{name} is no report. For the trace folder that it names, write {{{name}}}.")
    sentences = [f"There is no report or trace folder {name}.", f"`%%allranks --numbers --out {name}` makes a report."]
    if names := report_names(variables):
        sentences.append(f"The notebook has {listed(names)}.")
    raise AllranksError(" ".join(sentences))
