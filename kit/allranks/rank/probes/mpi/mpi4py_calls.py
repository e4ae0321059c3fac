"""Wrap mpi4py's methods, to tell the shim the user's line and thread and to raise its refusals as `Refused`."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from allranks.arrays.spelling import shape_of
from allranks.errors import Refused
from allranks.rank.probes.callsite.sites import NAMED_CALLS, Sites
from allranks.rank.probes.execution import REFUSAL_TEXT
from allranks.rank.probes.mpi import mpi_private
from allranks.rank.probes.mpi.declared_types import DeclaredTypes
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.records import NOBODY, Flag

# The methods of a communicator whose first argument is the user's data.
_DATA_CALLS = re.compile(
    r"""i?(
        [bsr]?send | recv | sendrecv(_replace)? | m?probe | barrier | bcast | scatterv? | gatherv? | (ex)?scan
        | (all)?reduce | reduce_scatter(_block)? | (neighbor_)?(allgatherv? | alltoall[vw]?)
    )(_init)?""",
    re.IGNORECASE | re.VERBOSE,
)
_COMM_CALLS = r"""
    Clone | (Dup|Idup)(_with_info)? | Split(_type)? | Sub | Merge | Create(?!_keyval|_errhandler)\w*
    | Spawn\w* | Accept | Connect | Join | Disconnect | Set_info | (Flush|Detach)_buffer | Agree | Shrink | Ishrink
"""
# By class: the other methods behind which the shim may write a record.
_OTHER_CALLS = {
    **dict.fromkeys(("Comm", "Intracomm", "Intercomm", "Topocomm", "Cartcomm"), _COMM_CALLS),
    "Request": r"[Ww]ait(all|any|some)?",
    "Prequest": r"Start(all)?",
    "Message": r"[Ii]?[Pp]robe",
    "File": r"Open | Close | Sync | Preallocate | Set_(size|view|info|atomicity) | \w+_(all|ordered|shared|begin|end)",
    "Win": r"""
        Create(_dynamic)? | Allocate(_shared)? | Free | Fence | Set_info | Start | Complete | Wait
        | (Lock|Unlock|Flush|Flush_local)(_all)?
    """,
}

# Who may return before the others have arrived, as in native/mpi_guard.h.
_AWAITS_ALL, _ROOT_MAY_LEAVE, _OTHERS_MAY_LEAVE, _ANY_MAY_LEAVE = range(4)


class _Pickled(NamedTuple):
    """A collective on Python objects, and the positions of its arguments."""

    style: int
    op_at: int | None = None
    root_at: int | None = None


_PICKLED = {
    "bcast": _Pickled(_ROOT_MAY_LEAVE, root_at=1),
    "scatter": _Pickled(_ROOT_MAY_LEAVE, root_at=1),
    "gather": _Pickled(_OTHERS_MAY_LEAVE, root_at=1),
    "reduce": _Pickled(_OTHERS_MAY_LEAVE, op_at=1, root_at=2),
    "scan": _Pickled(_ANY_MAY_LEAVE, op_at=1),
    "exscan": _Pickled(_ANY_MAY_LEAVE, op_at=1),
    "allreduce": _Pickled(_AWAITS_ALL, op_at=1),
    "allgather": _Pickled(_AWAITS_ALL),
    "alltoall": _Pickled(_AWAITS_ALL),
    "neighbor_allgather": _Pickled(_ANY_MAY_LEAVE),
    "neighbor_alltoall": _Pickled(_ANY_MAY_LEAVE),
}


class Mpi4pyCalls:
    """The shim sees every MPI call, but no Python. These wrappers leave it a note before each call."""

    def __init__(self, mpi: ModuleType, shim: ctypes.CDLL, recorder: Recorder, sites: Sites) -> None:
        self._mpi, self._shim, self._recorder, self._sites = mpi, shim, recorder, sites
        self._named: Counter[int] = Counter()  # by site: the calls whose operands were looked up in this cell
        self._declared_types = DeclaredTypes(mpi, shim)

    def install(self, patches: Patches) -> None:
        for class_name, others in _OTHER_CALLS.items():
            cls = getattr(self._mpi, class_name)
            for name in list(vars(cls)):
                has_data = issubclass(cls, self._mpi.Comm) and bool(_DATA_CALLS.fullmatch(name))
                if has_data or re.fullmatch(others, name, re.VERBOSE):
                    mpi_private.replace_method(patches, cls, name, functools.partial(self._wrap, name, has_data))
        mpi_private.replace_method(patches, self._mpi.Comm, "Iagree", self._hide)

    def begin_cell(self) -> None:
        self._named.clear()

    def _hide(self, method: Callable[..., object]) -> Callable[..., object]:
        """An agreement takes no place among the collectives, though mpi4py makes it of one where MPI has none."""

        def call(*args: object, **kwargs: object) -> object:
            self._shim.allranks_unseen(True)
            try:
                return method(*args, **kwargs)
            finally:
                self._shim.allranks_unseen(False)

        return call

    def _wrap(self, name: str, has_data: bool, method: Callable[..., object]) -> Callable[..., object]:
        set_context, mpi = self._shim.allranks_at, self._mpi
        is_buffer = name[0].isupper()
        has_arrays = has_data and is_buffer
        inner = functools.partial(self._call_pickled, name, method) if name in _PICKLED else method

        def call(owner: object, /, *args: object, **kwargs: object) -> object:
            flags = self._recorder.flags()
            if flags and mpi_private.creates_default_communicator(sys._getframe(1)):
                flags &= ~Flag.TRACING
            site = self._site_with_data(args, is_buffer) if has_data and args else self._sites.here()[0]
            set_context(site, flags, not is_buffer)
            try:
                if has_arrays:
                    self._declared_types.check(name, owner, args, kwargs)
                return inner(owner, *args, **kwargs)
            except mpi.Exception as error:
                if error.Get_error_code() == self._shim.allranks_refusal():
                    raise Refused(REFUSAL_TEXT) from None
                raise
            finally:
                set_context(0, 0, False)

        return call

    def _site_with_data(self, args: tuple[Any, ...], is_buffer: bool) -> int:
        """The site, with the shape and name of the array that is passed."""
        data = args[0]
        if data is self._mpi.IN_PLACE and len(args) > 1:
            data = args[1]
        if is_buffer and type(data) in (list, tuple) and data:  # [array, count, datatype]
            data = data[0]
        if not hasattr(data, "dtype"):
            return self._sites.here()[0]
        shape = shape_of(data) if is_buffer else ""
        site = self._sites.here(shape=shape)[0]
        if self._named[site] >= NAMED_CALLS:
            return site
        self._named[site] += 1
        return self._sites.here([data], shape=shape)[0]

    def _call_pickled(
        self, name: str, method: Callable[..., object], comm: Any, /, *args: Any, **kwargs: Any
    ) -> object:
        """Make one record, whatever calls mpi4py needs to move the objects."""
        style, op_at, root_at = _PICKLED[name]

        def argument(key: str, position: int, default: object) -> Any:
            return args[position] if len(args) > position else kwargs.get(key, default)

        reduction = mpi_private.reduction_name(argument("op", op_at, self._mpi.SUM)) if op_at else ""
        root = argument("root", root_at, 0) if root_at else NOBODY
        if not hasattr(root, "__index__"):  # let mpi4py say what is wrong with it
            return method(comm, *args, **kwargs)
        code = self._shim.allranks_begin(comm.handle, name.encode(), reduction.encode(), root.__index__(), style)
        try:
            if code:
                raise self._mpi.Exception(code)
            code = self._mpi.ERR_OTHER  # stays if Python raises, as pickle may
            result = method(comm, *args, **kwargs)
            code = 0
        except self._mpi.Exception as error:
            code = error.Get_error_code()
            raise
        finally:
            self._shim.allranks_end(code)
        return result
