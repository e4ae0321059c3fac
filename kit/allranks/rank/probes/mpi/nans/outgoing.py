"""Work out, from the arguments of a method of mpi4py, which data the call sends.

Much of what is passed stays behind: the buffer of a broadcast on all but its root, the padding past a count, the gaps
between displacements, and all that is addressed to PROC_NULL. Programs often fill just those with NaNs.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from mpi4py import MPI

from allranks.rank.probes.mpi.nans import floats
from allranks.rank.probes.mpi.nans.floats import Block
from allranks.runtimes.calls import Layout, MayLeave, MpiCall


class OutgoingCall:
    """One call of a method that sends data. `arguments` are by name, and the data comes first."""

    def __init__(self, owner: Any, name: str, function: MpiCall, arguments: Mapping[str, Any]) -> None:
        self._owner, self.name, self._arguments = owner, name, arguments
        self._function = function
        self._is_pickled = name[0].islower()
        self._message = next(iter(arguments.values()))
        self._is_in_place = not self._is_pickled and _is_no_buffer(self._message)
        if self._is_in_place:
            self._message = arguments.get("recvbuf")

    @property
    def data(self) -> object:
        """The array or object, without its counts."""
        if not self._is_pickled and isinstance(self._message, list | tuple):
            return self._message[0]
        return self._message

    def sent(self) -> list[np.ndarray]:
        """The data that leaves this rank."""
        if self._message is None or not self._sends():
            return []
        if not self._is_pickled:
            return [floats.read(block) for block in self._blocks() if block.length]
        if self._function.base == "Neighbor_alltoall":
            return floats.arrays_in(self._to_real_peers(self._message))
        return floats.arrays_in(self._message)

    def reduced(self, result: object) -> list[np.ndarray]:
        """After the call: what a blocking reduction has given this rank."""
        if self.name in ("allreduce", "reduce", "scan"):
            return floats.arrays_in(result)
        if self.name == "Reduce" and not self._is_root():
            return []
        if self.name in ("Allreduce", "Reduce", "Scan"):
            return [read_whole(self._arguments["recvbuf"])]
        return []

    def _sends(self) -> bool:
        arguments = self._arguments
        if MPI.PROC_NULL in (arguments.get("dest"), arguments.get("target_rank"), arguments.get("root")):
            return False
        if self._function.may_leave is MayLeave.ROOT:
            return self._is_root()
        if self._function.base in ("Gather", "Gatherv") and self._is_in_place:
            return False
        if self._function.is_among_neighbours:
            return any(peer != MPI.PROC_NULL for peer in self._peers())
        return arguments.get("root") != MPI.ROOT and arguments.get("op") is not MPI.NO_OP

    def _is_root(self) -> bool:
        own = MPI.ROOT if self._owner.is_inter else self._owner.rank
        return bool(self._arguments.get("root", 0) == own)

    def _peers(self) -> list[int]:
        """The ranks for which the buffer has a block each."""
        if self._function.is_among_neighbours:
            return list(self._owner.outedges)
        if self._owner.is_inter and not self._function.reduces:
            return list(range(self._owner.remote_size))
        return list(range(self._owner.size))

    def _to_real_peers(self, parts: list[Any]) -> list[Any]:
        return [part for part, peer in zip(parts, self._peers()) if peer != MPI.PROC_NULL]

    def _blocks(self) -> list[Block]:
        function, message = self._function, self._message
        if self._is_in_place and function.sends is Layout.WHOLE:  # a gather sends its own part of the result
            if function.receives is Layout.EQUAL:
                return [_equal_blocks(message, self._owner.size)[self._owner.rank]]
            if function.receives is Layout.UNEVEN:
                return [_uneven_blocks(message, self._owner.size)[self._owner.rank]]
        if function.sends is Layout.EQUAL:
            return self._to_real_peers(_equal_blocks(message, len(self._peers())))
        if function.sends is Layout.UNEVEN and not function.reduces:  # Reduce_scatter has its counts apart
            return self._to_real_peers(_uneven_blocks(message, len(self._peers())))
        if function.sends is Layout.TYPED:
            return self._to_real_peers(_typed_blocks(message))
        return _equal_blocks(message, 1)


def read_whole(message: Any) -> np.ndarray:
    """The elements of a buffer that holds one block, as that of a reduction does."""
    [whole] = _equal_blocks(message, 1)
    return floats.read(whole)


def _is_no_buffer(message: object) -> bool:
    return message is None or message is MPI.IN_PLACE


# The three forms of mpi4py's buffer specifications


def _equal_blocks(message: Any, number: int) -> list[Block]:
    buffer, count, displacement, datatype = _take_apart(message, pairs=(list, tuple))
    start = 0
    if displacement:
        start = displacement * datatype.extent
    if count is None:
        count = (buffer.nbytes - start) // datatype.extent // number
    return [Block(buffer, start + index * count * datatype.extent, count, datatype) for index in range(number)]


def _uneven_blocks(message: Any, number: int) -> list[Block]:
    buffer, counts, displacements, datatype = _take_apart(message, pairs=(tuple,))
    if counts is None:
        each, left_over = divmod(buffer.nbytes // datatype.extent, number)
        counts = [each + 1] * left_over + [each] * (number - left_over)
    elif not np.ndim(counts):
        counts = [counts] * number
    if displacements is None:
        displacements = itertools.accumulate(counts, initial=0)
    elif not np.ndim(displacements):
        displacements = itertools.count(0, displacements)
    return [Block(buffer, int(at) * datatype.extent, int(n), datatype) for n, at in zip(counts, displacements)]


def _typed_blocks(message: Any) -> list[Block]:
    buffer, *layout, datatypes = message
    counts, offsets = _counts_and_displacements(layout, pairs=(list, tuple))
    if counts is None:
        counts, offsets = [1] * len(datatypes), [0] * len(datatypes)
    buffer = floats.as_array(buffer)
    return [Block(buffer, int(at), int(n), datatype) for n, at, datatype in zip(counts, offsets, datatypes)]


def _take_apart(message: Any, pairs: tuple[type, ...]) -> tuple[np.ndarray, Any, Any, MPI.Datatype]:
    """The buffer, the counts and displacements or None, and the datatype."""
    if not isinstance(message, list | tuple):
        message = [message]
    buffer, *layout = message
    buffer, datatype = floats.as_array(buffer), None
    if layout and isinstance(layout[-1], MPI.Datatype | str | None):
        datatype = layout.pop()
    if not isinstance(datatype, MPI.Datatype):
        datatype = MPI.Datatype.fromcode(datatype or buffer.dtype.char)
    return buffer, *_counts_and_displacements(layout, pairs), datatype


def _counts_and_displacements(layout: list[Any], pairs: tuple[type, ...]) -> tuple[Any, Any]:
    """Find the counts and displacements, which stand side by side, or together in one of the types of `pairs`."""
    if len(layout) == 1 and isinstance(layout[0], pairs):
        [layout] = layout
    counts, displacements, *_ = *layout, None, None
    return counts, displacements
