"""What the pytest process tells the ranks, and what they tell it. Both go through files in the cluster's folder."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest

Phase = Literal["setup", "call", "teardown"]
Address = tuple[str, ...]  # a test's file, and the names from there down


def address_of(item: pytest.Item) -> Address:
    """Not the node id, which plugins change, and which depends on the arguments for files outside the rootdir."""
    names = [node.name for node in item.listchain() if not isinstance(node, pytest.Session | pytest.Directory)]
    return str(item.path), *names[1:]


@dataclass
class Invocation:
    """How pytest was started, and what a rank must collect."""

    arguments: list[str]
    plugins: list[str]
    folder: Path
    search_path: list[str]
    environment: dict[str, str | None]  # to set again, or to unset
    files: list[str]
    basetemp: Path | None
    runtime: str
    worker: dict[str, object] | None  # what pytest-xdist has told the pytest process, if that is one of its workers


@dataclass
class Outcome:
    """How one phase of a test ended on one rank."""

    kind: Literal["passed", "failed", "skipped", "xfailed", "xpassed", "stopped", "exit"]
    message: str = ""
    explanation: Any = None  # a report's `longrepr`
    returncode: int | None = None  # of pytest.exit
    log: str = ""
    properties: list[tuple[str, object]] = field(default_factory=list)
    warnings: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)  # text, category, file and line
    tmp_path: Path | None = None
    parameters: dict[str, str] = field(default_factory=dict)  # after set-up: their digests, by name


def invocation_file(folder: Path) -> Path:
    return folder / "invocation"


def outcome_file(folder: Path, cell: int, pid: int) -> Path:
    """A file can be read even if the rank has since died, or got stuck in what it had launched."""
    return folder / f"outcome-{cell}-{pid}"


def write(file: Path, content: Invocation | Outcome) -> None:
    partial = file.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(content))
    partial.rename(file)


def read(file: Path) -> Any:
    return pickle.loads(file.read_bytes())
