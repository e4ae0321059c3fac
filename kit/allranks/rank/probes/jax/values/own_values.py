"""Tell the arrays that may be a host's own, though JAX calls them replicated.

Under `jax.set_mesh` that is any result of `jnp`, be it only a statistic for the host's log. Such an array does no harm
until it enters a collective, where it is checked like any input.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.jax.private import ambient, keys
from allranks.rank.probes.patching import Patches


class OwnValues:
    def __init__(self, declared: Container[object]) -> None:
        self._declared = declared
        self._has_mesh = False
        self._from_mesh: ByArray[bool] = ByArray()
        self._has_leftovers = False  # variables that earlier cells made under a mesh

    def install(self, patches: Patches) -> None:
        ambient.hook_set_mesh(patches, self._note_mesh)

    def begin_cell(self) -> None:
        """What an earlier cell made under a mesh passes its sharding on to all that is computed from it."""
        self._has_mesh = ambient.has_mesh() or self._has_leftovers

    def among(self, variables: Mapping[str, object]) -> set[str]:
        """Takes all replicated variables by their paths, at the end of each cell."""
        undeclared = {path: array for path, array in variables.items() if array not in self._declared}
        if self._has_mesh:
            for array in undeclared.values():
                self._from_mesh[array] = True
        from_mesh = {path for path, array in undeclared.items() if self._from_mesh.get(array)}
        self._has_leftovers = bool(from_mesh)
        return from_mesh | {path for path, array in undeclared.items() if keys.has_key_type(array)}

    def _note_mesh(self) -> None:
        self._has_mesh = True
