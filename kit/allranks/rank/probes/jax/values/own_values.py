"""Tell the arrays that may be a host's own, though JAX calls them replicated.

Under `jax.set_mesh` that is any result of `jnp`, be it only a statistic for the host's log. Such an array does no harm
until it enters a collective, where it is checked like any input.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.jax.private import buffers, keys
from allranks.rank.probes.patching import Patches


class OwnValues:
    """`declared` has the arrays that the program itself has called global, which are never a host's own."""

    def __init__(self, declared: Container[object]) -> None:
        self._declared = declared
        self._has_mesh = False
        self._from_mesh: ByArray[bool] = ByArray()
        self._has_leftovers = False  # variables that earlier cells made under a mesh

    def install(self, patches: Patches) -> None:
        buffers.hook_set_mesh(patches, self._note_mesh)

    def begin_cell(self) -> None:
        # What an earlier cell made under a mesh passes its sharding on to all that is computed from it.
        self._has_mesh = buffers.has_ambient_mesh() or self._has_leftovers

    def among(self, variables: Mapping[str, object]) -> set[str]:
        """The paths of those that may be a host's own. Pass all replicated variables, at the end of each cell."""
        own = set()
        self._has_leftovers = False
        for path, array in variables.items():
            if array in self._declared:
                continue
            if self._has_mesh:
                self._from_mesh[array] = True
            if self._from_mesh.get(array):
                self._has_leftovers = True
                own.add(path)
            elif keys.has_key_type(array):
                own.add(path)
        return own

    def _note_mesh(self) -> None:
        self._has_mesh = True
