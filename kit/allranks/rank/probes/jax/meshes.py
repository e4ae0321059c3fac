"""What a program's shardings say about its collectives: their mesh axes, and whether they gather a whole array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from allranks.rank.probes.hlo.collectives import Instruction
from allranks.rank.probes.hlo.groups import Groups
from allranks.trace.shapes import Dimensions, arrays_in
from allranks.trace.tables import PAIRWISE


class Shardings:
    """Of one program's arguments and results. Those of the arrays in between are lost in compilation."""

    def __init__(self, device_count: int) -> None:
        self._device_count = device_count
        self._meshes: list[dict[str, int]] = []  # the size of each axis
        self._whole: set[Dimensions] = set()  # of the arrays that a gather may rebuild
        self._shards: set[tuple[int, int]] = set()  # of each array: the elements in a shard, and the number of shards
        self._axes: dict[tuple[Groups, bool], tuple[str, ...]] = {}

    def add_argument(self, sharding: Any, shard: Dimensions) -> None:
        cuts = self._cuts(sharding, len(shard))
        if math.prod(cuts) > 1:
            self._whole.add(tuple(length * cut for length, cut in zip(shard, cuts)))
        self._add(sharding, math.prod(shard), math.prod(cuts))

    def add_result(self, sharding: Any, whole: Dimensions) -> None:
        shards = math.prod(self._cuts(sharding, len(whole)))
        self._whole.add(whole)
        self._add(sharding, math.prod(whole) // shards, shards)

    def axes_of(self, instruction: Instruction) -> tuple[str, ...]:
        """The mesh axes along which a collective runs. Empty where its groups follow those of no mesh."""
        if instruction.is_opaque:
            return ()
        key = instruction.groups, instruction.kind in PAIRWISE
        if key not in self._axes:
            self._axes[key] = ()
            for mesh in self._meshes:
                if axes := _axes_along(mesh, *key):
                    self._axes[key] = axes
                    break
        return self._axes[key]

    def gathers_whole(self, instruction: Instruction) -> bool:
        """Whether a collective rebuilds a whole array on each device.

        A gather among some devices may leave the array sharded along other axes. In doubt, it is taken to.
        """
        if instruction.kind != "all-gather" or instruction.is_opaque:
            return False
        members = len(instruction.groups[0])
        if members == self._device_count:
            return True
        partial = {elements * members for elements, shards in self._shards if shards > members}
        for _, dimensions in arrays_in(instruction.shape):
            if dimensions not in self._whole or math.prod(dimensions) in partial:
                return False
        return True

    def _cuts(self, sharding: Any, ndim: int) -> list[int]:
        """Into how many parts each dimension is cut. The number of devices is a length that all cuts divide."""
        return [self._device_count // length for length in sharding.shard_shape((self._device_count,) * ndim)]

    def _add(self, sharding: Any, elements: int, shards: int) -> None:
        self._shards.add((elements, shards))
        mesh = {}
        if hasattr(sharding, "mesh"):
            mesh = dict(sharding.mesh.shape)
        if math.prod(mesh.values()) == self._device_count and mesh not in self._meshes:
            self._meshes.append(mesh)


def _axes_along(mesh: dict[str, int], groups: Sequence[Sequence[int]], is_pairwise: bool) -> tuple[str, ...]:
    """The axes of this mesh that the groups span, or none if they fill no whole axes.

    A program numbers its devices in the order of the mesh, so a position gives a device's coordinates.
    """
    varies = np.zeros(len(mesh), bool)
    for group in groups:
        varies |= np.ptp(np.unravel_index(group, tuple(mesh.values())), axis=1) > 0
    axes = [axis for axis, is_used in zip(mesh, varies) if is_used]
    size = math.prod(mesh[axis] for axis in axes)
    if is_pairwise or all(len(group) == size for group in groups):
        return tuple(map(str, axes))
    return ()
