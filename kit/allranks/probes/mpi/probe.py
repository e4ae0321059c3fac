"""Connect the shim to the trace, and tell it the user's line for each call of mpi4py and mpi4jax."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from allranks.arrays.spelling import shape_of
from allranks.errors import AllranksError, Refused
from allranks.probes.callsite.sites import NAMED_CALLS
from allranks.probes.execution import REFUSAL_TEXT
from allranks.probes.jax import jax_private
from allranks.probes.mpi import mpi_library, mpi_private
from allranks.trace.entries import Plan
from allranks.trace.records import Flag

if TYPE_CHECKING:
    from allranks.probes.tracer import Tracer

_CALLS = re.compile(
    r"[Ii]?(?:[bsr]?send|recv|sendrecv|m?probe|barrier|bcast|(?:all)?(?:gatherv?|reduce)|scatterv?|alltoallv?|(?:ex)?scan"
    r"|reduce_scatter(?:_block)?)|Clone|Dup|Split(?:_type)?|Create(?:_cart)?|Sub|Wait(?:all|any|some)?",
    re.IGNORECASE,
)
# The pickle collectives: the positions of their op and root arguments, and who may leave early (see mpi_calls.h).
_PICKLED = {
    "bcast": (None, 1, 1), "scatter": (None, 1, 1), "gather": (None, 1, 2), "reduce": (1, 2, 2), "scan": (1, None, 3),
    "exscan": (1, None, 3), "allreduce": (1, None, 0), "allgather": (None, None, 0), "alltoall": (None, None, 0),
}  # fmt: skip


class MpiProbe:
    """Create it before mpi4py.MPI is imported, and call `hook` after."""

    def __init__(self, tracer: Tracer, *, cancellable: bool) -> None:
        self._tracer, self._recorder, self._sites = tracer, tracer.recorder, tracer.sites
        self._shim = mpi_library.load_shim()
        self._shim.allranks_configure(cancellable)
        self._named: Counter[int] = Counter()  # by site: the calls whose operands were looked up in this cell
        self._lowered = threading.local()
        self._plans: set[Plan] = set()

    def hook(self) -> None:
        self._mpi = mpi = importlib.import_module("mpi4py.MPI")
        if mpi.Is_initialized() and not self._shim.allranks_refusal():
            raise AllranksError(
                "MPI was initialised past the shim: it was imported too early, or mpi4py uses another MPI than mpicc. "
                "Set MPICC to the compiler of mpi4py's MPI."
            )
        ring = ctypes.addressof(ctypes.c_char.from_buffer(self._recorder.rings["mpi.ring"].memory))
        patches = self._tracer.patches
        self._shim.allranks_trace_into(ring, self._recorder.tables.fd)
        patches.on_undo(lambda: self._shim.allranks_trace_into(None, -1))
        for cls in (mpi.Comm, mpi.Intracomm, mpi.Cartcomm, mpi.Request):
            for name in [name for name in vars(cls) if _CALLS.fullmatch(name)]:
                mpi_private.replace_method(patches, cls, name, functools.partial(self._wrap, name))
        patches.on_import("mpi4jax", lambda: self._tracer.attempt("mpi4jax", self._hook_mpi4jax))

    def begin_cell(self) -> None:
        self._named.clear()

    def end_cell(self) -> None:
        self._shim.allranks_finish_votes()

    # mpi4py

    def _wrap(self, name: str, method: Any) -> Any:
        if name.lower().startswith("wait"):
            return self._wrap_wait(method)
        at, mpi = self._shim.allranks_at, self._mpi
        inner = functools.partial(self._pickled, name, method) if name in _PICKLED else method

        @functools.wraps(method)
        def call(comm: Any, /, *args: Any, **kwargs: Any) -> Any:
            flags = self._recorder.flags()
            if flags and mpi_private.creates_default_communicator(sys._getframe(1)):
                flags &= ~Flag.TRACING
            at(self._site(args[0] if args else None, args[1:2], buffer=name[0].isupper()), flags)
            try:
                return inner(comm, *args, **kwargs)
            except mpi.Exception as error:
                raise self._translated(error) from None
            finally:
                at(0, 0)

        return call

    def _wrap_wait(self, method: Any) -> Any:
        is_plain = not isinstance(method, classmethod)

        def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return (method.__get__(owner) if is_plain else method.__get__(None, owner))(*args, **kwargs)
            except self._mpi.Exception as error:
                raise self._translated(error) from None

        return call if is_plain else classmethod(call)

    def _translated(self, error: Any) -> BaseException:
        return Refused(REFUSAL_TEXT) if error.Get_error_code() == self._shim.allranks_refusal() else error

    def _site(self, first: Any, others: tuple[Any, ...], *, buffer: bool) -> int:
        data = others[0] if first is self._mpi.IN_PLACE and others else first
        data = data[0] if buffer and type(data) in (list, tuple) and data else data
        if not hasattr(data, "dtype"):
            return self._sites.here()[0]
        shape = shape_of(data) if buffer else ""
        site = self._sites.here(shape=shape)[0]
        if self._named[site] >= NAMED_CALLS:
            return site
        self._named[site] += 1
        return self._sites.here([data], shape=shape)[0]

    def _pickled(self, name: str, method: Any, comm: Any, *args: Any, **kwargs: Any) -> Any:
        op_at, root_at, style = _PICKLED[name]

        def argument(key: str, position: int, default: Any) -> Any:
            return args[position] if len(args) > position else kwargs.get(key, default)

        op = argument("op", op_at, self._mpi.SUM) if op_at else None
        reduction = "" if op is None else mpi_private.reduction_name(op)
        root = argument("root", root_at, 0) if root_at else -1
        if not hasattr(root, "__index__"):  # let mpi4py say what is wrong with it
            return method(comm, *args, **kwargs)
        code = self._shim.allranks_begin(comm.handle, name.encode(), reduction.encode(), root.__index__(), style)
        try:
            if code:
                raise self._mpi.Exception(code)
            code = self._mpi.ERR_OTHER
            result, code = method(comm, *args, **kwargs), 0
        except self._mpi.Exception as error:
            code = error.Get_error_code()
            raise
        finally:
            self._shim.allranks_end(code)
        return result

    # mpi4jax

    def _hook_mpi4jax(self) -> None:
        mpi_private.hook_mpi4jax(self._tracer.patches, self._shim.allranks_wrap, self._sites.traced, self._on_lowering)
        if self._tracer.compiles:
            self._tracer.compiles.after_lowering.append(self._note_plan)

    def _on_lowering(self, traced: Any, call: str, operand: Any) -> int:
        places, name = traced or ((), "")
        shape = shape_of(operand) if hasattr(operand, "dtype") else ""
        site = self._recorder.site_of(places, operands=(name,) if name else (), call=call, shape=shape)
        vars(self._lowered).setdefault("sites", []).append(site)
        return site

    def _note_plan(self) -> None:
        plan = Plan(tuple(vars(self._lowered).pop("sites", ())))
        if len(plan.sites) > 1 and plan not in self._plans:
            self._plans.add(plan)
            self._recorder.note(plan)

    # After a stopped cell

    def communicators(self) -> list[int]:
        ids = (ctypes.c_uint64 * 8192)()
        return list(ids[: self._shim.allranks_communicators(ids, len(ids))])

    def renew(self, wanted: list[int]) -> None:
        for key in filter(set(wanted).__contains__, self.communicators()):
            self._shim.allranks_renew(key)
        if "jax" in sys.modules:
            jax_private.forget_effects()

    def replay(self, group: int, name: str, count: int, root: int, dtype: str, reduction: str) -> None:
        """Make, on zeros, the collective that other ranks hang in. `root` is a rank of the world."""
        mpi = self._mpi
        comm = mpi.Intracomm.fromhandle(self._shim.allranks_handle(group))
        family = {"s": "i"}.get(dtype[:1], dtype[:1])
        kind = np.dtype(f"{family}{int(dtype[1:]) // 8}" if dtype[1:].isdigit() else "u1")
        one, other, each, every = (np.zeros(count * n, kind) for n in (1, 1, comm.size, comm.size))
        rooted = {"root": mpi.COMM_WORLD.group.Translate_ranks([root], comm.group)[0]} if root >= 0 else {}
        reducing = {"op": getattr(mpi, reduction, mpi.SUM)} if reduction else {}
        buffers = {
            "Barrier": (), "Bcast": (one,), "Allgather": (one, each), "Gather": (one, each), "Scatter": (each, one),
            "Alltoall": (each, every), **dict.fromkeys(("Allreduce", "Reduce", "Scan", "Exscan"), (one, other)),
        }  # fmt: skip
        if name in buffers:
            with self.unseen():
                getattr(comm, name)(*buffers[name], **rooted, **reducing)

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        self._shim.allranks_unseen(True)
        try:
            yield
        finally:
            self._shim.allranks_unseen(False)

    def world(self) -> tuple[int, int]:
        return self._mpi.COMM_WORLD.rank, self._mpi.COMM_WORLD.size
