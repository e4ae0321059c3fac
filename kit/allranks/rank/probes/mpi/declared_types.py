"""Compare what an array holds with the MPI datatype that is given for it, as in `[array, count, MPI.INT]`.

MPI believes the datatype. That does no harm as long as it only copies the array whole, to a peer that holds the same.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import operator
import re
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from allranks.runtimes import calls
from allranks.runtimes.calls import Layout, MayLeave

SEQUENCES = frozenset({list, tuple})  # as which a buffer comes with its counts and datatype
_MOST_CACHED = 1000
_BUFFER_NAMES = frozenset({"buf", "sendbuf", "recvbuf"})
# Kinds are NumPy's, though it is not imported here: the program may have yet to configure it.
_KIND_NAMES = {"f": "float", "c": "complex", "i": "int", "u": "uint"}
_KIND_OF_FORMAT = {**dict.fromkeys("fd", "f"), **dict.fromkeys("hilq", "i"), **dict.fromkeys("HILQ", "u"), "?": "b"}


class _Numbers(NamedTuple):
    """How bits are read. A sign makes no difference to that, and a complex number is two reals."""

    is_floating: bool
    size: int


class _Message(NamedTuple):
    """What mpi4py is given as a buffer."""

    kind: str
    itemsize: int
    nbytes: int
    counts: Any = None  # a number, or one for each rank
    datatype: Any = None

    @property
    def numbers(self) -> _Numbers | None:
        """How its bits are read. None for bytes, and for what most MPIs have no datatype for, such as float16."""
        if (self.kind, self.itemsize) in (("i", 1), ("u", 1), ("f", 1), ("f", 2)):
            return None
        return _numbers(self.kind, self.itemsize)

    @property
    def is_empty(self) -> bool:
        if not self.nbytes:
            return True
        return self.counts is not None and not _total(self.counts)

    @property
    def dtype(self) -> str:
        if self.kind == "b":
            return "bool"
        return f"{_KIND_NAMES[self.kind]}{8 * self.itemsize}"


class DeclaredTypes:
    """Tells the shim of an array whose datatype is wrong, or under which name an array is copied."""

    def __init__(self, mpi: ModuleType, shim: ctypes.CDLL) -> None:
        self._mpi, self._shim = mpi, shim
        self._right_types: set[tuple[Hashable, int | str]] = set()  # of items, each with a datatype that fits it

    def check(self, name: str, comm: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check the buffers in a call of the method `name` of `comm`. The shim must already know its site."""
        arguments = args
        if kwargs and not _BUFFER_NAMES.isdisjoint(kwargs):
            arguments = (*args, *kwargs.values())
        for argument in arguments:
            if type(argument) in SEQUENCES and argument and self._has_wrong_datatype(argument):
                with contextlib.suppress(TypeError, ValueError):  # mpi4py says itself what is wrong with the call
                    self._judge(name, comm, _signature(comm.__class__, name).bind(comm, *args, **kwargs))
                return

    def _has_wrong_datatype(self, argument: Sequence[Any]) -> bool:
        """Whether a buffer such as `[array, count, datatype]` is misnamed. For known types that is one look-up."""
        datatype = argument[-1]
        if isinstance(datatype, self._mpi.Datatype):
            datatype = datatype.handle
        elif type(datatype) is not str:
            return False
        key = _type_of_items(argument[0]), datatype
        if key not in self._right_types:
            if self._is_misnamed(self._read(argument)):
                return True
            if len(self._right_types) > _MOST_CACHED:
                self._right_types.clear()
            self._right_types.add(key)
        return False

    def _judge(self, name: str, comm: Any, call: inspect.BoundArguments) -> None:
        if not comm or comm.is_inter:
            return
        call.apply_defaults()
        messages = self._messages_in_use(name, comm, call.arguments)
        is_copy = not self._computes(call.arguments.get("op"))
        is_copy &= len({message.numbers for message in messages} - {None}) == 1
        for message in filter(self._is_misnamed, messages):
            held = self._datatype_of(f"{message.kind}{message.itemsize}")
            if held and is_copy and _is_whole(name, comm, message):
                self._shim.allranks_disguise(message.datatype.handle, held.handle)
            else:
                declared = re.sub(r"\W", "", message.datatype.name).replace("MPI_", "MPI.", 1)
                self._shim.allranks_misdeclared(name.encode(), message.dtype.encode(), declared.encode())

    def _messages_in_use(self, name: str, comm: Any, arguments: dict[str, Any]) -> list[_Message]:
        """The buffers that MPI touches. Any array may stand in for an empty one, or for one that only a root needs."""
        keys = ["buf", "sendbuf", "recvbuf"]
        if arguments.get("root", comm.rank) != comm.rank:
            is_from_root = calls.who_may_leave(name) is MayLeave.ROOT
            keys.remove("sendbuf" if is_from_root else "recvbuf")
        messages = []
        for key in keys:
            message = self._read(arguments.get(key))
            if message and not message.is_empty:
                messages.append(message)
        return messages

    def _read(self, argument: Any) -> _Message | None:
        """Take a buffer argument apart. None for what is no array of numbers."""
        if type(argument) not in SEQUENCES:
            return _array(argument)
        if not argument:
            return None
        array = _array(argument[0])
        if array is None:
            return None
        counts, datatype = argument[1:], argument[-1]
        if type(datatype) is str:
            counts, datatype = counts[:-1], self._datatype_of(datatype)
        elif isinstance(datatype, self._mpi.Datatype):
            counts = counts[:-1]
        else:
            datatype = None
        return _Message(array.kind, array.itemsize, array.nbytes, _without_displacements(counts), datatype)

    def _datatype_of(self, code: str) -> Any:
        try:
            return self._mpi.Datatype.fromcode(code)
        except ValueError:  # mpi4py says so itself, where it matters
            return None

    def _is_misnamed(self, message: _Message | None) -> bool:
        if message is None or message.datatype is None:
            return False
        held, declared = message.numbers, _declared_numbers(message.datatype)
        return None not in (held, declared) and held != declared

    def _computes(self, op: Any) -> bool:
        """Whether a reduction reads numbers. Bitwise ones do not, and the program's own may read any."""
        mpi = self._mpi
        if not isinstance(op, mpi.Op) or not op.is_predefined:
            return False
        return op not in (mpi.BAND, mpi.BOR, mpi.BXOR)


@functools.cache
def _signature(cls: type, name: str) -> inspect.Signature:
    """The signature of mpi4py's own method, which a program's subclass may have replaced."""
    base = next(each for each in cls.__mro__ if each.__module__ == "mpi4py.MPI")
    return inspect.signature(getattr(base, name))


def _array(data: Any) -> _Message | None:
    dtype: Any = getattr(data, "dtype", None)
    if hasattr(dtype, "kind") and hasattr(dtype, "itemsize"):
        return _Message(dtype.kind, dtype.itemsize, getattr(data, "nbytes", 0))
    try:
        with memoryview(data) as view:
            return _Message(_KIND_OF_FORMAT.get(view.format.lstrip("@=<"), ""), view.itemsize, view.nbytes)
    except (TypeError, ValueError, BufferError):
        return None


def _type_of_items(data: Any) -> Hashable:
    dtype: Hashable = getattr(data, "dtype", None)
    if dtype is not None:
        return dtype
    try:
        view = memoryview(data)
    except (TypeError, ValueError, BufferError):
        return None
    return view.format, view.itemsize


def _without_displacements(layout: Sequence[Any]) -> Any:
    """Take the counts from what stands between an array and its datatype: `counts`, `counts, at` or `(counts, at)`."""
    if not layout:
        return None
    if len(layout) == 1 and type(layout[0]) is tuple and len(layout[0]) == 2:
        return layout[0][0]
    return layout[0]


def _numbers(kind: str, size: int) -> _Numbers | None:
    if kind == "c":
        return _Numbers(True, size // 2)
    if kind in ("f", "i", "u", "b"):
        return _Numbers(kind == "f", size)
    return None


def _total(counts: Any) -> int:
    if hasattr(counts, "__len__"):
        return sum(map(operator.index, counts))
    return operator.index(counts)


def _declared_numbers(datatype: Any) -> _Numbers | None:
    """How a datatype reads bits. None for bytes and derived types, which may stand for anything."""
    if not datatype or not datatype.is_named or datatype.size <= 1:
        return None
    return _numbers(datatype.typestr[:1], datatype.size)


def _is_whole(name: str, comm: Any, message: _Message) -> bool:
    """Whether the counts cover whole items: they were not meant for items of another size."""
    if message.counts is None or message.itemsize == message.datatype.size:
        return True
    size = _total(message.counts) * message.datatype.size
    if size == message.nbytes:
        return True
    is_per_rank = not hasattr(message.counts, "__len__") and _has_a_block_per_rank(name)
    return bool(is_per_rank and size * comm.size == message.nbytes)


def _has_a_block_per_rank(name: str) -> bool:
    call = calls.find(name)
    return call is not None and not {call.sends, call.receives} <= {Layout.ABSENT, Layout.WHOLE}
