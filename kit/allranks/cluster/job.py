"""What ranks are asked to run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from allranks.protocol.checks import Checks
from allranks.protocol.engine import Script
from allranks.protocol.testing import PytestStep


@dataclass(frozen=True)
class Job:
    """A cell or a script, and how to run it."""

    source: str
    name: str
    checks: Checks = dataclasses.field(default_factory=Checks)
    ranks: str | Iterable[int] | None = None
    script: Script | None = None
    seed: int | None = None  # makes one rank of a script late
    pytest_step: PytestStep | None = None  # to take in place of any source
