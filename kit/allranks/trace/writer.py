"""Moved to `writing.live`."""

from allranks.trace.writing.live import encode

__all__ = ["encode"]
