"""`%ranks push`: send the notebook's values, functions and classes to the ranks."""

from __future__ import annotations

import io
import linecache
import marshal
import types
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.variables.asking import free_ranks, left_out
from allranks.english import joined, label
from allranks.errors import AllranksError
from allranks.protocol.variables import Assign

# Gives a name such as In[3] for the file name under which the notebook compiled a cell, and None for a real file.
CellName = Callable[[str], str | None]


class _SourcePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the notebook's functions with their source, and leaves it to the rank to make their globals."""

    def __init__(self, file: io.BytesIO, namespace: Mapping[str, object], cell_name: CellName) -> None:
        super().__init__(file)
        self.sources: dict[str, str] = {}
        self._cell_name = cell_name
        self._globals = self.globals_ref[id(namespace)] = {"__name__": "__main__"}

    def persistent_id(self, value: object) -> str | None:
        return "globals" if value is self._globals else None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType) and (name := self._cell_name(value.co_filename)):
            self.sources[name] = "".join(linecache.getlines(value.co_filename))
            return marshal.loads, (marshal.dumps(_renamed(value, name)),)  # cloudpickle would drop the file's name
        return super().reducer_override(value)


def _renamed(code: types.CodeType, file: str) -> types.CodeType:
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            constant = _renamed(constant, file)
        constants.append(constant)
    return code.replace(co_filename=file, co_consts=tuple(constants))


def push(
    ranks: Ranks, names: list[str], namespace: Mapping[str, object], cell_name: CellName = lambda file: None
) -> str:
    """Send these variables of the notebook's `namespace` to the free ranks, and say what was sent.

    All travel in one pickle, so that an object which two of them share is shared on the ranks too.
    """
    for name in names:
        if name not in namespace:
            raise AllranksError(f"The notebook has no variable {name!r}. Give names defined in an ordinary cell.")
    listed = ", ".join(names)
    free = free_ranks(ranks)
    file = io.BytesIO()
    pickler = _SourcePickler(file, namespace, cell_name)
    try:
        pickler.dump({name: namespace[name] for name in names})
    except Exception as error:  # pickling runs the value's own code
        raise AllranksError(f"{listed} cannot be sent: {error}. Create it in an %%allranks cell instead.") from None
    try:
        ranks.call(Assign(file.getvalue(), pickler.sources), free)
    except AllranksError as error:
        remedy = "Install its package on the ranks, or create it in an %%allranks cell."
        raise AllranksError(f"The ranks cannot rebuild {listed}: {error}. {remedy}") from None
    return joined(". ", [f"sent {listed} to {label(free)}", left_out(ranks, free)])
