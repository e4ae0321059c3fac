"""Moved to `layout`, `reading.load` and `writing.save`."""

from pathlib import Path

from allranks.trace.layout import MANIFEST
from allranks.trace.reading.load import load_run as load
from allranks.trace.reading.run import Run
from allranks.trace.writing import save as saving

__all__ = ["MANIFEST", "load", "save"]


def save(run: Run, path: Path) -> Path:
    return Path(str(saving.save(run, path)))
