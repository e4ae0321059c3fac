"""A rank of marked tests: a plain Python process, which takes each step of a test run as one cell."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NoReturn

from allranks.protocol import engine
from allranks.rank.probes.execution import execute
from allranks.rank.supervised.cell_rank import CellRank
from allranks.rank.supervised.hash_seed import RANK_VARIABLE
from allranks.rank.supervised.link import RequestLink
from allranks.rank.supervised.pipes import Pipes, flush_output, take_over_standard_streams

if TYPE_CHECKING:
    from allranks.rank.pytest_session.steps import RankTests


def main() -> NoReturn:
    """Connect to the pytest process, become a rank, and run the tests that it names."""
    link = RequestLink()
    link.serve(PytestRank().answer)
    os._exit(0)  # in JAX's and MPI's last barriers it would wait for ranks that are gone


class PytestRank(CellRank):
    """Its agent ends it once the pytest process has no more use for it."""

    def _adapt(self, request: engine.BecomeRank, pipes: Pipes) -> None:
        self._pipes, self._pid = pipes, os.getpid()
        take_over_standard_streams()
        os.environ.pop(RANK_VARIABLE, None)
        os.register_at_fork(after_in_child=self._after_fork)

    def _global_variables(self) -> Mapping[str, object]:
        return {}

    def _run_code(self, request: engine.RunCell) -> BaseException | None:
        step = request.pytest_step
        assert step
        self._pipes.restore_streams()
        error = execute(lambda: self._tests.take(step, request.begin.cell))
        if os.getpid() != self._pid:  # a child that the test has forked is no rank
            flush_output()
            os._exit(0)
        self._pipes.reopen_descriptors()
        return error

    @functools.cached_property
    def _tests(self) -> RankTests:
        from allranks.rank.pytest_session.steps import RankTests  # with NumPy, whose threads must follow the fork

        return RankTests(self._agent.channel.send, self.variables.watch)
