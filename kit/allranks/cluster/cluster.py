"""The Python interface to live ranks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from allranks.cluster.output.screens import default_screen
from allranks.cluster.session import Job, Session
from allranks.cluster.start.options import Options
from allranks.cluster.variables.transfer import pull
from allranks.errors import AllranksError
from allranks.protocol.checks import Checks
from allranks.report import Report


class Cluster:
    """`n` ranks, started at once. Use it in a `with` block, or call `stop`.

    The options are those of `%ranks start`; `settings` is its --set, such as {"SlurmEngineSetLauncher.queue": "debug"}.
    """

    def __init__(
        self,
        n: int = 2,
        *,
        runtime: str = "jax",
        devices: int = 1,
        env: Mapping[str, str] | None = None,
        launcher: str | None = None,
        profile: str | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        variables = {name: str(value) for name, value in (env or {}).items()}
        self._session: Session | None = Session(
            Options(n, runtime, devices, variables, launcher, profile, dict(settings or {}))
        )

    def run(
        self,
        code: str,
        *,
        ranks: Iterable[int] | str | None = None,
        timeout: float | None = None,
        guard: bool = True,
        deep: bool = False,
        values: bool = True,
        nans: bool = False,
    ) -> Report:
        """Run `code` as one cell, print its output, and return the verdict. A finding raises nothing."""
        session = self._live()
        checks = Checks(guard=guard, values=values, nans=nans, deep=deep, timeout=timeout)
        job = Job(code, f"cell[{session.number + 1}]", checks, ranks)
        session.start_cell(job, default_screen())
        report = session.finish()
        if session.interrupted:
            raise KeyboardInterrupt(str(report))
        return report

    def pull(self, expr: str) -> Any:
        """The value of an expression on the ranks, with global arrays assembled as NumPy.

        Any other value comes once if the ranks agree, and else as a dict by rank.
        """
        if not isinstance(expr, str) or not expr.strip():
            raise AllranksError(f'pull takes an expression as text, such as pull("loss"), not {expr!r}.')
        return pull(self._live().ranks, expr.strip())

    def recover(self) -> str:
        """Free ranks that are stuck inside a collective. Returns what was kept and what was lost."""
        return self._live().recover()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Store the trace of all cells so far. Returns its folder, which `allranks.load` opens."""
        return self._live().save(Path(path))

    def stop(self) -> None:
        session, self._session = self._session, None
        if session:
            session.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _live(self) -> Session:
        if self._session is None:
            raise AllranksError("This cluster has been stopped. Create a new one.")
        return self._session
