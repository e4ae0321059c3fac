"""Decide which inputs and results of a program are compared. A model has thousands, so this is done once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from allranks.arrays.leaves import is_copied, is_host_data, is_jax_array, plain_array
from allranks.rank.probes.jax.private import keys
from allranks.rank.probes.jax.values.reader import SMALL, size_of
from allranks.trace.entries.values import DigestRole

_TINY = 16  # elements of an array on the devices, such as a step count
_MOST_WATCHED = 32  # inputs of one program
_MOST_RESULTS = 8


class CheckPlan:
    """What to compare at the launches of a program whose inputs lie where these do.

    `key_indices` are those of its random keys, or None if its jaxpr is unknown.
    """

    def __init__(self, inputs: Mapping[int, Any], key_indices: frozenset[int] | None) -> None:
        self._shardings = _shardings_of(inputs.values())
        self._lacks_an_input = any(is_jax_array(value) and value.is_deleted() for value in inputs.values())
        if key_indices is None:  # so the type must tell
            key_indices = frozenset(index for index, value in inputs.items() if keys.has_key_type(value))
        self._has_keys = not key_indices.isdisjoint(inputs)
        self._results: list[int] | None = None

        sizes = _sizes_of_shared(inputs)
        # The inputs that other ranks must have too, the smallest first.
        self.roles = dict.fromkeys(sorted(sizes, key=sizes.__getitem__), DigestRole.INPUT)
        for index in key_indices & sizes.keys():
            self.roles[index] = DigestRole.KEY
        self.on_host = {index for index in sizes if not is_jax_array(inputs[index])}

        must_be_equal = [index for index in sizes if index not in key_indices]
        small = [index for index in must_be_equal if sizes[index] <= SMALL and is_small(inputs[index])]
        small.sort(key=lambda index: index not in self.on_host)
        self.watched = tuple(sorted(small[:_MOST_WATCHED]))  # at every launch
        self.has_large_inputs = len(must_be_equal) > len(self.watched)

    def fits(self, inputs: Mapping[int, Any]) -> bool:
        """Whether it holds for another launch too. Their shapes are the program's, and so the same."""
        return not self._lacks_an_input and _shardings_of(inputs.values()) == self._shardings

    def results_among(self, results: Sequence[Any]) -> list[int]:
        """The indices of some small results of which other ranks have copies, the smallest first."""
        if self._results is None:
            self._results = self._choose_results(results)
        return self._results

    def _choose_results(self, results: Sequence[Any]) -> list[int]:
        sizes = [size_of(result) for result in results]
        chosen: list[int] = []
        for index in sorted(range(len(results)), key=sizes.__getitem__):
            if sizes[index] > SMALL or len(chosen) == _MOST_RESULTS:
                break
            if self._has_keys and keys.has_key_type(results[index]):  # it differs if the key that went in did
                continue
            if is_copied(plain_array(results[index])):
                chosen.append(index)
        return chosen


def is_small(value: Any) -> bool:
    """Whether an input is cheap enough to be read at every launch."""
    if is_jax_array(value):
        return size_of(value) <= _TINY and bool(value.is_fully_replicated)
    return size_of(value) <= SMALL


def _shardings_of(values: Iterable[Any]) -> list[Any]:
    return [getattr(value, "sharding", None) for value in values]


def _sizes_of_shared(inputs: Mapping[int, Any]) -> dict[int, int]:
    """By index, the size of each input that other ranks must have too. JAX assumes that of any value of one host."""
    sizes = {}
    for index, value in inputs.items():
        if is_jax_array(value):
            array = plain_array(value)
            is_shared = array.is_fully_addressable or is_copied(array)
        else:
            is_shared = is_host_data(value)
        if is_shared and (size := size_of(value)):
            sizes[index] = size
    return sizes
