"""The exceptions that users meet."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from allranks.report import Report

_WITH_MAGIC = re.compile(r"(?<=[.!?]) (?:Run |See |In a notebook, )?`%ranks [^`]*`[^.\n]*\.")


def without_magics(text: str) -> str:
    """For one who has no notebook: without those further sentences that only recommend a magic."""
    return _WITH_MAGIC.sub("", text)


class AllranksError(Exception):
    """A wrong call, unreadable input or unusable cluster. The message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our own code.
        return [f"{type(self).__name__}: {self}"]


class Divergence(AllranksError):
    """A cell ended with a finding. `report` holds the verdict."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class CellError(Divergence):
    """All ranks raised the same error. They agree, so it is shown as an ordinary cell's: as one traceback."""

    def __init__(self, message: str, report: Report | None = None, traceback: str = "") -> None:
        super().__init__(message, report)
        self._traceback = traceback

    def _render_traceback_(self) -> list[str]:
        return self._traceback.split("\n")


class Refused(BaseException):
    """Raised in a rank whose call was stopped. Not an Exception, so that `except Exception` lets it pass."""
