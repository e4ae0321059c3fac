"""The one way for a feature, such as --nans, to see JAX's launches. It imports no JAX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from allranks.guard.protocol import ValueDigests

if TYPE_CHECKING:
    from allranks.rank.probes.jax.private.executables import Executable
    from allranks.rank.probes.jax.programs import Program


class Follower(Protocol):
    """Sees all inputs and results of each launch of one program, also of one that communicates nothing."""

    def before(self, inputs: Sequence[object]) -> None:
        """The launch may go ahead, with these arguments. They are those that the program uses."""

    def after(self, results: Sequence[object]) -> None:
        """It has been queued."""

    def around(self, inputs: Sequence[object], launch: Callable[[], Sequence[object]]) -> Sequence[object]:
        """Takes the place of both under Python dispatch, where JAX may make other launches to place the arguments."""


class JaxObserver:
    """Override what the feature needs, and put it in `Tracer.jax_observers` for as long as it is on.

    Observers are called in no particular order. `before` and `after` run at every step of a program that
    communicates, so they must be quick.
    """

    def needs_python(self, key: int) -> bool:
        """Whether all launches of the executable with this `Executable.key` must take Python dispatch."""
        return False

    def python_launch(self, executable: Executable, program: Program | None, arguments: Sequence[object]) -> None:
        """Any program is about to be launched from Python, as each is at first.

        `program` is None if it communicates nothing. `arguments` includes those that it does not use.
        """

    def follower(self, key: int) -> Follower | None:
        """What is to see the launches of this executable whole. That takes microseconds for each argument."""
        return None

    def before(self, program: Program, inputs: Mapping[int, object], position: int, site: int) -> ValueDigests | None:
        """The cell's own thread is about to record a launch, at this position in its group's sequence.

        `inputs` has all by their index under Python dispatch, and otherwise at least `program.watched` and `.shown`.
        One observer may return digests, which the guard then compares between the ranks.
        """
        return None

    def disputed(self) -> None:
        """The guard holds the launch, since the ranks' digests differ."""

    def after(self, program: Program, results: Sequence[object]) -> None:
        """Any thread has queued a recorded launch. Its results may not be ready."""

    def after_wait(self, kind: int) -> None:
        """A wait at the coordination service has succeeded. `kind` is `Kind.BARRIER` or `Kind.KEY`."""
