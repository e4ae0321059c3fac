"""The one way for a feature, such as --nans, to see the calls of mpi4py."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from allranks.rank.probes.mpi import mpi_private
from allranks.rank.probes.mpi.mpi_private import Method
from allranks.rank.probes.patching import Patches


class MethodCall(NamedTuple):
    """A call of one of mpi4py's methods, which is yet to be made."""

    name: str
    method: Method
    owner: object  # the communicator, request, window or file; for a class method, its class
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def proceed(self) -> object:
        """Record, guard and make the call, and return its result."""
        return self.method(self.owner, *self.args, **self.kwargs)

    def arguments(self) -> dict[str, Any]:
        """The arguments that the caller gave, by name."""
        return dict(zip(parameters_of(self.method), self.args)) | self.kwargs


@functools.cache
def parameters_of(method: Method) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


class MpiObserver(Protocol):
    """Stands outside a call's record, so that its own time and its refusals are not taken for MPI's."""

    def methods(self) -> Iterable[tuple[type, str]]:
        """The class and the name of each method that it wants to see."""

    def around(self, call: MethodCall) -> object:
        """Return `call.proceed()`, or raise to refuse the call."""


class MpiObservers:
    """The observers that are on, mostly none. A method that none of them wants pays nothing."""

    def __init__(self) -> None:
        self._observers: list[MpiObserver] = []
        self._wrappers: Patches | None = None  # set once the probe's own are in place

    def install(self, patches: Patches) -> None:
        """Begin to call the observers, also those that were added before."""
        self._wrappers = Patches()
        patches.on_undo(self._wrappers.undo)
        self._wrap_anew()

    def add(self, observer: MpiObserver) -> None:
        self._observers.append(observer)
        self._wrap_anew()

    def remove(self, observer: MpiObserver) -> None:
        self._observers.remove(observer)
        self._wrap_anew()

    def _wrap_anew(self) -> None:
        if self._wrappers is None:
            return
        self._wrappers.undo()
        for observer in self._observers:
            for cls, name in list(observer.methods()):
                wrap = functools.partial(_observed, observer, name)
                mpi_private.replace_method(self._wrappers, cls, name, wrap)


def _observed(observer: MpiObserver, name: str, method: Method) -> Method:
    def call(owner: object, /, *args: object, **kwargs: object) -> object:
        return observer.around(MethodCall(name, method, owner, args, kwargs))

    return call
