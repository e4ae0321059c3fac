"""Wrap mpi4py's methods, to tell the shim the user's line and thread and to raise its refusals as `Refused`."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from allranks.errors import Refused
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.execution import REFUSAL_TEXT
from allranks.rank.probes.mpi import mpi_private
from allranks.rank.probes.mpi.declared_types import DeclaredTypes
from allranks.rank.probes.mpi.known_sites import KnownSites
from allranks.rank.probes.mpi.mpi_private import Method
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.runtimes import calls
from allranks.runtimes.calls import Form, MpiCall, Purpose
from allranks.trace.records import NOBODY, Flag

_CLASSES = ("Comm", "Intracomm", "Intercomm", "Topocomm", "Cartcomm", "Request", "Prequest", "Message", "File", "Win")


def _is_recorded(call: MpiCall) -> bool:
    """Whether the shim may write a record behind this call."""
    if call.purpose is Purpose.WRITE:
        return call.base == "Write_shared"  # it waits for the file's shared pointer
    if call.name == "Iprobe" and call.owner == "Comm":  # unlike that of `Message`, it takes no message
        return False
    return call.purpose not in (Purpose.TEST, Purpose.PUT)


def _has_data(call: MpiCall) -> bool:
    """Whether its first argument may be the user's data."""
    return call.moves_data or (call.purpose is Purpose.PROBE and call.owner == "Comm")


class Mpi4pyCalls:
    """Wrappers that leave the shim a note before each call, since it sees every MPI call, but no Python object."""

    def __init__(
        self,
        mpi: ModuleType,
        shim: ctypes.CDLL,
        builtins: ModuleType,
        recorder: Recorder,
        sites: Sites,
        known_sites: KnownSites,
    ) -> None:
        self._mpi, self._shim, self._builtins = mpi, shim, builtins
        self._recorder, self._sites, self._known_sites = recorder, sites, known_sites
        self._declared_types = DeclaredTypes(mpi, shim)

    def install(self, patches: Patches) -> None:
        for class_name in _CLASSES:
            cls = getattr(self._mpi, class_name)
            for name in list(vars(cls)):
                call = calls.find_method(cls, name)
                if call is None or name == "free":  # that one only calls `Free`
                    continue
                if _is_recorded(call):
                    mpi_private.replace_method(patches, cls, name, functools.partial(self._wrap, name, call))
        mpi_private.replace_method(patches, self._mpi.Comm, "Iagree", self._hide)

    def begin_cell(self) -> None:
        self._known_sites.forget()

    def _hide(self, method: Method) -> Method:
        """Keep a method's calls out of the trace. This is for an agreement, which mpi4py may make of a collective."""

        def call(*args: object, **kwargs: object) -> object:
            self._shim.allranks_unseen(True)
            try:
                return method(*args, **kwargs)
            finally:
                self._shim.allranks_unseen(False)

        return call

    def _wrap(self, name: str, function: MpiCall, method: Method) -> Method:
        """Tell the shim where each call of a method comes from. Its name is in lower case if it takes objects."""
        set_context, clear_context = self._builtins.set_context, self._builtins.clear_context
        mpi, recorder, sites, declared_types = self._mpi, self._recorder, self._sites, self._declared_types
        is_buffer = name[0].isupper()
        is_pickled = not is_buffer and function.purpose is not Purpose.PROBE  # a probe moves nothing yet
        has_arrays = is_buffer and _has_data(function)
        find_site = self._site_finder(function, is_buffer)
        inner = method
        if not is_buffer and function.purpose is Purpose.COLLECTIVE and function.sends_data:
            inner = self._wrap_pickled(name, function, method)

        # Keep this flat: after work on large arrays, each function that it calls comes from outside the CPU's caches.
        def call(owner: object, /, *args: object, **kwargs: object) -> object:
            if sites.before_call:
                sites.before_call()
            site, flags = find_site(args), recorder.flags()
            if flags and mpi_private.creates_default_communicator(sys._getframe(1)):
                flags &= ~Flag.TRACING
            set_context(site, flags, is_pickled)
            try:
                if has_arrays:
                    declared_types.check(name, owner, args, kwargs)
                return inner(owner, *args, **kwargs)
            except mpi.Exception as error:
                if error.Get_error_code() == self._shim.allranks_refusal():
                    raise Refused(REFUSAL_TEXT) from None
                raise
            finally:
                clear_context()

        if function.purpose is Purpose.PROBE and function.form is Form.NONBLOCKING:
            return self._peek_first(call, is_of_message=function.owner == "Message")
        return call

    def _site_finder(self, function: MpiCall, is_buffer: bool) -> Callable[[tuple[Any, ...]], int]:
        if not _has_data(function):
            return self._known_sites.without_data
        if is_buffer:
            return self._known_sites.with_buffer
        return self._known_sites.with_object

    def _peek_first(self, method: Method, *, is_of_message: bool) -> Method:
        """Let a matching probe that finds nothing, as most do, pass by all that a record needs."""
        comm_type, peek = self._mpi.Comm, self._mpi.Comm.Iprobe

        def call(owner: object, /, *args: object, **kwargs: object) -> object:
            given = args if is_of_message else (owner, *args)
            try:
                if given and isinstance(given[0], comm_type) and not peek(*given, **kwargs):
                    return None
            except Exception:  # the method says itself what is wrong, under its own name
                pass
            return method(owner, *args, **kwargs)

        return call

    def _wrap_pickled(self, name: str, function: MpiCall, method: Method) -> Method:
        """Make one record of a collective on Python objects, whatever calls mpi4py needs to move them."""
        mpi, begin, end = self._mpi, self._builtins.begin_pickled, self._builtins.end_pickled
        recorded_name, may_leave = name.encode(), int(function.may_leave)
        reduces, is_rooted = function.reduces, function.is_rooted
        root_at = 2 if reduces else 1  # the object comes first, and then the reduction

        def call(comm: Any, /, *args: Any, **kwargs: Any) -> object:
            reduction, root = "", NOBODY
            if reduces:
                reduction = mpi_private.reduction_name(_argument(args, kwargs, 1, "op", mpi.SUM))
            if is_rooted:
                root = _argument(args, kwargs, root_at, "root", 0)
            if not hasattr(root, "__index__"):  # let mpi4py say what is wrong with it
                return method(comm, *args, **kwargs)
            code = begin(comm.handle, recorded_name, reduction.encode(), root, may_leave)
            try:
                if code:
                    raise mpi.Exception(code)
                code = mpi.ERR_OTHER  # stays if Python raises, as pickle may
                result = method(comm, *args, **kwargs)
                code = 0
            except mpi.Exception as error:
                code = error.Get_error_code()
                raise
            finally:
                end(code)
            return result

        return call


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, key: str, default: object) -> Any:
    if len(args) > position:
        return args[position]
    return kwargs.get(key, default)
