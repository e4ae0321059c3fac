"""Which devices meet in a collective, from any of XLA's spellings of it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

Groups = tuple[tuple[int, ...], ...]

_SPELLING = re.compile(r'(?:replica_groups|source_target_pairs)="?')
_LISTED = re.compile(r"\{((?:\{[0-9, ]*\},? ?)*+)\}")
_IOTA = r"\[([0-9,]+)\](?:T\(([0-9,]+)\))?"
_COMPACT = re.compile(rf"\[[0-9]+,([0-9]+)\]<={_IOTA}")
_MESH = re.compile(rf"mesh\[([^\]]*)\](?:,? device_ids=\((?:{_IOTA}|([0-9, ]+))\))? \{{([^}}]*)\}}")
_AXIS = re.compile(r"('[^']*'|[\w-]+)(?:=([0-9]+)|:\(([0-9]+)\)([0-9]+))?")
# The other collectives have no `use_global_device_ids`, and with a channel they count partitions.
_MAY_BE_GLOBAL = ("all-reduce", "all-gather", "reduce-scatter", "collective-reduce")


def groups(kind: str, attributes: str, replicas: int, partitions: int, device_count: int) -> Groups:
    """Positions in the device assignment, which lists the partitions of one replica after another."""
    everyone = (tuple(range(device_count)),)
    # The text numbers `count` members, `stride` devices apart. A member stands for the devices at the offsets
    # `within`, and all groups are repeated at the offsets `copies`.
    if replicas * partitions != device_count or "use_global_device_ids=true" in attributes:
        count, stride, within, copies = device_count, 1, range(1), range(1)
    elif ", channel_id=" not in attributes:
        count, stride, within, copies = replicas, partitions, range(1), range(partitions)
    elif kind in _MAY_BE_GLOBAL:
        count, stride, within, copies = replicas, partitions, range(partitions), range(1)
    else:
        count, stride, within, copies = partitions, 1, range(1), range(0, device_count, partitions)
    try:
        spelled = _read(attributes, count)
    except (ValueError, LookupError, ZeroDivisionError):
        return everyone
    return tuple(
        tuple(member * stride + inner + copy for member in group for inner in within)
        for copy in copies
        for group in spelled
    )


def in_each_slice(kind: str, attributes: str, partitions: int, slices: Sequence[int]) -> Groups:
    """A program for several TPU slices describes one of them, and all run it. `slices` has the slice of each device."""
    order = sorted(range(len(slices)), key=slices.__getitem__)
    within = groups(kind, attributes, 1, partitions, partitions)
    return tuple(tuple(own[member] for member in group) for own in _chunks(order, partitions) for group in within)


def _read(attributes: str, count: int) -> list[list[int]]:
    key = _SPELLING.search(attributes)
    start = key.end() if key else len(attributes)
    if match := _LISTED.match(attributes, start):
        spelled = [_numbers(group) for group in re.findall(r"\{([^}]*)\}", match[1])]
        spelled = list(filter(None, spelled)) or [list(range(count))]
    elif match := _COMPACT.match(attributes, start):
        spelled = _chunks(_iota(_numbers(match[2]), _numbers(match[3]), count), int(match[1]))
    elif match := _MESH.match(attributes, start):
        spelled = _along_axes(match[1], match[5], count)
        ids = _iota(_numbers(match[2]), _numbers(match[3]), count) if match[2] else _numbers(match[4])
        if ids:
            spelled = [[ids[member] for member in group] for group in spelled]
    else:
        raise ValueError("unknown spelling")
    if sum(map(len, spelled)) > 2 * count or any(member >= count for group in spelled for member in group):
        raise ValueError("more devices than there are")
    return spelled


def _along_axes(mesh: str, used: str, count: int) -> list[list[int]]:
    """`'a':(2)4` is a sub-axis: the factor of size 4 of axis a that follows a factor of size 2."""
    sizes = {name: int(size) for name, size, _, _ in _AXIS.findall(mesh)}
    spans = [
        (name, int(before), int(before) * int(size)) if size else (name, 1, sizes[name])
        for name, _, before, size in _AXIS.findall(used)
    ]
    cuts = {name: {1, size} for name, size in sizes.items()}
    for name, low, high in spans:
        cuts[name] |= {low, high}
    factors = [(name, low, high) for name in sizes for low, high in itertools.pairwise(sorted(cuts[name]))]
    dimensions = [high // low for _, low, high in factors]
    if math.prod(dimensions) != math.prod(sizes.values()):
        raise ValueError("a sub-axis does not divide its axis")
    index = {factor: position for position, factor in enumerate(factors)}
    inner = [index[span] for span in spans if span[1] != span[2]]
    outer = sorted(set(index.values()) - set(inner))
    return _chunks(_iota(dimensions, outer + inner, count), math.prod(dimensions[axis] for axis in inner))


def _iota(dimensions: list[int], order: list[int], count: int) -> list[int]:
    """`arange(n).reshape(dimensions).transpose(order).ravel()`."""
    axes = list(range(len(dimensions)))
    if len(axes) > 64 or not 0 < math.prod(dimensions) <= count or sorted(order or axes) != axes:
        raise ValueError("not an arrangement of the devices")
    ids = [0]
    for axis in order or axes:
        stride = math.prod(dimensions[axis + 1 :])
        ids = [start + step * stride for start in ids for step in range(dimensions[axis])]
    return ids


def _chunks(ids: list[int], size: int) -> list[list[int]]:
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def _numbers(text: str | None) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]+", text or "")]
