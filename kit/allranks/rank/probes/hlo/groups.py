"""Which devices meet in a collective, from any of XLA's spellings of it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

Groups = tuple[tuple[int, ...], ...]

_SPELLING = re.compile(r'(?:replica_groups|source_target_pairs)="?')
_LISTED = re.compile(r"\{((?:\{[0-9, ]*\},? ?)*+)\}")
_IOTA = r"\[([0-9,]+)\](?:T\(([0-9,]+)\))?"
_COMPACT = re.compile(rf"\[[0-9]+,([0-9]+)\]<={_IOTA}")
_MESH = re.compile(rf"mesh\[([^\]]*)\](?:,? device_ids=\((?:{_IOTA}|([0-9, ]+))\))? \{{([^}}]*)\}}")
_AXIS = re.compile(r"('[^']*'|[\w-]+)(?:=([0-9]+)|:\(([0-9]+)\)([0-9]+))?")
# The other collectives have no `use_global_device_ids`, and with a channel they count partitions.
_MAY_BE_GLOBAL = ("all-reduce", "all-gather", "reduce-scatter", "collective-reduce")


class _Members(NamedTuple):
    """What the numbers in a collective's groups stand for."""

    number: int  # how many there are
    stride: int = 1  # devices from one member to the next
    within: range = range(1)  # the offsets of the devices that each member stands for
    copies: range = range(1)  # the offsets at which all groups are repeated

    def devices(self, group: list[int], copy: int) -> tuple[int, ...]:
        devices = []
        for member in group:
            for offset in self.within:
                devices.append(member * self.stride + offset + copy)
        return tuple(devices)


class _Factor(NamedTuple):
    """A part of a mesh axis, of size `high // low`, that follows parts whose sizes multiply to `low`."""

    axis: str
    low: int
    high: int


def groups_of(kind: str, attributes: str, replicas: int, partitions: int, device_count: int) -> Groups:
    """The groups of a collective, or one of all devices where they cannot be read.

    A device is its position in the device assignment, which lists the partitions of one replica after another.
    `kind` and `attributes` are the instruction's, and `replicas` and `partitions` the module's.
    """
    if replicas * partitions != device_count or "use_global_device_ids=true" in attributes:
        members = _Members(device_count)
    elif ", channel_id=" not in attributes:
        members = _Members(replicas, stride=partitions, copies=range(partitions))
    elif kind in _MAY_BE_GLOBAL:
        members = _Members(replicas, stride=partitions, within=range(partitions))
    else:
        members = _Members(partitions, copies=range(0, device_count, partitions))
    try:
        spelled = _read(attributes, members.number)
    except (ValueError, LookupError, ZeroDivisionError):
        return (tuple(range(device_count)),)
    groups = []
    for copy in members.copies:
        for group in spelled:
            groups.append(members.devices(group, copy))
    return tuple(groups)


def groups_in_each_slice(kind: str, attributes: str, partitions: int, slices: Sequence[int]) -> Groups:
    """The groups in a program that describes one TPU slice, and that all run. `slices` has each device's slice."""
    order = sorted(range(len(slices)), key=slices.__getitem__)
    in_one_slice = groups_of(kind, attributes, 1, partitions, partitions)
    groups = []
    for devices in _chunks(order, partitions):
        groups += _renumbered(in_one_slice, devices)
    return tuple(map(tuple, groups))


def _read(attributes: str, count: int) -> list[list[int]]:
    """The groups as the text numbers them, of `count` members in all."""
    key = _SPELLING.search(attributes)
    if key is None:
        raise ValueError("no groups")
    if match := _LISTED.match(attributes, key.end()):
        spelled = _listed(match[1], count)
    elif match := _COMPACT.match(attributes, key.end()):
        size, dimensions, order = match.groups()
        spelled = _chunks(_iota(_numbers(dimensions), _numbers(order), count), int(size))
    elif match := _MESH.match(attributes, key.end()):
        spelled = _on_a_mesh(match, count)
    else:
        raise ValueError("unknown spelling")
    members = list(itertools.chain.from_iterable(spelled))
    if len(members) > 2 * count or max(members, default=-1) >= count:
        raise ValueError("more devices than there are")
    return spelled


def _listed(text: str, count: int) -> list[list[int]]:
    """Read groups such as `{0,1},{2,3}`. Without any, all members meet."""
    spelled = []
    for group in re.findall(r"\{([^}]*)\}", text):
        if members := _numbers(group):
            spelled.append(members)
    if not spelled:
        return [list(range(count))]
    return spelled


def _on_a_mesh(match: re.Match[str], count: int) -> list[list[int]]:
    """Read groups such as `mesh['a'=4,'b'=2] {'b'}`, whose mesh may have its own order of devices."""
    mesh, dimensions, order, listed_ids, used = match.groups()
    spelled = _along_axes(mesh, used, count)
    if dimensions:
        return _renumbered(spelled, _iota(_numbers(dimensions), _numbers(order), count))
    if ids := _numbers(listed_ids):
        return _renumbered(spelled, ids)
    return spelled


def _along_axes(mesh: str, used: str, count: int) -> list[list[int]]:
    """The groups of devices that differ only along the `used` axes.

    `'a':(2)4` is a sub-axis: the factor of size 4 of axis a that follows a factor of size 2.
    """
    sizes = {name: int(size) for name, size, _, _ in _AXIS.findall(mesh)}
    used_factors = []
    for name, _, before, size in _AXIS.findall(used):
        if size:
            used_factors.append(_Factor(name, int(before), int(before) * int(size)))
        else:
            used_factors.append(_Factor(name, 1, sizes[name]))
    factors = _cut_into_factors(sizes, used_factors)
    dimensions = [factor.high // factor.low for factor in factors]
    if math.prod(dimensions) != math.prod(sizes.values()):
        raise ValueError("a sub-axis does not divide its axis")
    inner, group_size = [], 1
    for factor in used_factors:
        if factor.low != factor.high:
            inner.append(factors.index(factor))
            group_size *= factor.high // factor.low
    outer = sorted(set(range(len(factors))) - set(inner))
    return _chunks(_iota(dimensions, outer + inner, count), group_size)


def _cut_into_factors(sizes: dict[str, int], used: list[_Factor]) -> list[_Factor]:
    """Cut each axis wherever a used factor begins or ends."""
    cuts = {name: {1, size} for name, size in sizes.items()}
    for factor in used:
        cuts[factor.axis] |= {factor.low, factor.high}
    factors = []
    for name in sizes:
        for low, high in itertools.pairwise(sorted(cuts[name])):
            factors.append(_Factor(name, low, high))
    return factors


def _iota(dimensions: list[int], order: list[int], count: int) -> list[int]:
    """`arange(n).reshape(dimensions).transpose(order).ravel()`."""
    axes = list(range(len(dimensions)))
    if not order:
        order = axes
    if len(axes) > 64 or not 0 < math.prod(dimensions) <= count or sorted(order) != axes:
        raise ValueError("not an arrangement of the devices")
    ids = [0]
    for axis in order:
        stride = math.prod(dimensions[axis + 1 :])
        starts, ids = ids, []
        for start in starts:
            ids += range(start, start + dimensions[axis] * stride, stride)
    return ids


def _renumbered(groups: Sequence[Sequence[int]], ids: list[int]) -> list[list[int]]:
    renumbered = []
    for group in groups:
        renumbered.append([ids[member] for member in group])
    return renumbered


def _chunks(ids: list[int], size: int) -> list[list[int]]:
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def _numbers(text: str | None) -> list[int]:
    if text is None:
        return []
    return [int(digits) for digits in re.findall(r"[0-9]+", text)]
