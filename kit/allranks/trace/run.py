"""Moved to `reading.run`."""

from allranks.trace.reading.run import Run

__all__ = ["Run"]
