"""The Python interface to live ranks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from allranks.cluster.job import Job
from allranks.cluster.output.screens import default_screen
from allranks.cluster.session import Session
from allranks.cluster.start.options import Options
from allranks.cluster.variables.transfer import pull
from allranks.errors import AllranksError
from allranks.protocol.checks import Checks
from allranks.report import Report


class Cluster:
    """A set of live ranks that run code cell by cell, and keep their variables in between.

    The ranks start at once. Use the cluster in a `with` block, or call `stop`.

    Args:
        n: The number of ranks.
        runtime: How they communicate: "jax" for JAX's own collectives, or "mpi" for mpi4py and mpi4jax.
        devices: The number of devices that each rank gets.
        env: Environment variables for the ranks.
        launcher: What starts them: "local", "mpi", "ssh" or "slurm". By default it is the profile's choice, or else
            "local" for JAX and "mpi" for MPI.
        profile: The name or folder of an IPython profile with a site's options for ipyparallel.
        settings: Options of ipyparallel on top of the profile, such as {"SlurmEngineSetLauncher.queue": "debug"}.

    Raises:
        AllranksError: If an option is wrong, or the ranks cannot start.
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
        options = Options(
            n=n,
            runtime=runtime,
            devices=devices,
            env={name: str(value) for name, value in (env or {}).items()},
            launcher=launcher,
            profile=profile,
            settings=dict(settings or {}),
        )
        self._session: Session | None = Session(options)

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
        numbers: bool = False,
    ) -> Report:
        """Run code as one cell, print its output, and return the verdict. A finding raises nothing.

        Args:
            code: Python source, which may use IPython's magics.
            ranks: The ranks that run it, such as [0, 1] or "0-3,6". By default all do.
            timeout: The seconds after which a wait for ranks that make no progress is a finding. None sets no limit.
            guard: Hold each collective until its ranks agree on it, so that they survive a divergence.
            deep: Also mark each collective inside a compiled program. This changes the programs.
            values: Compare the data that the ranks must agree on.
            nans: Stop at the first new NaN or infinity, and find the operation that made it.
            numbers: Store sketches of all inputs and results, so that `allranks.diff` can compare two reports.

        Raises:
            AllranksError: If an argument is wrong, or these ranks are stuck or dead.
            KeyboardInterrupt: After Ctrl-C has stopped the cell. Its message is the verdict so far.
        """
        session = self._live()
        checks = Checks(guard=guard, values=values, nans=nans, numbers=numbers, deep=deep, timeout=timeout)
        job = Job(code, f"cell[{session.number + 1}]", checks, ranks)
        session.start_cell(job, default_screen())
        report = session.finish()
        if session.interrupted:
            raise KeyboardInterrupt(str(report))
        return report

    def pull(self, expr: str) -> Any:
        """Get a value from the ranks, with global arrays assembled as NumPy arrays.

        Any other value comes once if the ranks agree, and else as a dict by rank.

        Args:
            expr: An expression in the ranks' variables, such as "params['w']". It must not need a collective.
        """
        if not isinstance(expr, str) or not expr.strip():
            raise AllranksError(f'pull takes an expression as text, such as pull("loss"), not {expr!r}.')
        return pull(self._live().ranks, expr.strip())

    def recover(self) -> str:
        """Free the ranks that are stuck inside a collective, and say what was kept and what was lost.

        Raises:
            AllranksError: If they cannot be freed, as when a rank is dead. Then start a new cluster.
        """
        return self._live().recover()

    def save(self, path: str | os.PathLike[str]) -> Path | str:
        """Store the trace of all cells so far, and return its folder, which `allranks.load` opens.

        Args:
            path: The folder for it. If that holds files already, the trace gets a new folder inside it. For a URL,
                such as s3://bucket/traces, the result is a URL too, as text.
        """
        return self._live().save(path)

    def stop(self) -> None:
        """End the ranks. Their variables are lost, and so is the trace unless it was saved."""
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
