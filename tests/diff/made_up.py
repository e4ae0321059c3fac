"""Build the numbers of a run by hand, from NumPy's arrays."""

import numpy as np
from msgspec.structs import replace

from allranks.arrays import projections
from allranks.arrays.spelling import shape_of
from allranks.diagnosis.verdict import diagnose
from allranks.report import Report
from allranks.trace import sketches
from allranks.trace.cell import RankNumbers
from allranks.trace.entries.numbers import Profile, SketchedArray, SketchedFunction, Sketches
from allranks.trace.records import digest
from tests.made_up import Job


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def sketch(array):
    row = np.zeros(sketches.LENGTH)
    projections.add_sketch(row, np.asarray(array), [0] * array.ndim)
    return row


class Numbers:
    """An array whose name is in `split` is sharded by rows over the ranks. Any other is the same on all."""

    def __init__(self, size=1, split=(), profiles=False):
        self.size, self.split, self._has_profiles = size, split, profiles
        self.stored = [RankNumbers([], [], [], []) for _ in range(size)]
        self._sketched = [{} for _ in range(size)]  # by an array's id: its sketch's number, and the array itself
        self._counts = [0] * size

    def launch(self, name, inputs, results, *, ranks=None, **fields):
        """Inputs and results are dictionaries of arrays. With `ranks`, each of those launches on its own."""
        devices = 1 if ranks else self.size
        described = [tuple(self._described(*item) for item in arrays.items()) for arrays in (inputs, results)]
        function = SketchedFunction(0, name, *described, devices, is_global=devices > 1, **fields)
        function = replace(function, id=digest(function))
        for rank in ranks or range(self.size):
            stored, sketched, first, rows = self.stored[rank], self._sketched[rank], self._counts[rank], []
            new = [item for item in inputs.items() if id(item[1]) not in sketched]
            for own_name, array in [*new, *results.items()]:
                sketched[id(array)] = first + len(rows), array
                rows.append(self._row(rank, own_name, np.asarray(array), first + len(rows)))
            numbers = np.array([sketched[id(array)][0] for array in inputs.values()], "<i4").tobytes()
            stored.functions.append(function)
            stored.calls.append(Sketches(function.id, 0, first, np.array(rows, "<f4").tobytes(), numbers))
            self._counts[rank] += len(rows)
        return self

    def report(self, without=()):
        job = Job(self.size).end()
        for rank, stored in enumerate(self.stored):
            job.set([rank], numbers=stored)
        cell = job.cell()
        for rank in without:
            del cell.ranks[rank]
        return Report(cell, diagnose(cell))

    def _described(self, name, array):
        shards = ()
        if name in self.split and self.size > 1:
            shards = (self.size, *[1] * (array.ndim - 1))
        return SketchedArray(name, shape_of(np.asarray(array)), shards)

    def _row(self, rank, name, array, number):
        row, shard, starts = np.zeros(sketches.ROW), array, [0] * array.ndim
        row[sketches.SHARE] = 1
        if name in self.split:
            shard = np.split(array, self.size)[rank]
            starts[0], row[sketches.SHARE], row[sketches.PART] = rank * len(shard), 1 / self.size, rank
        projections.add_sketch(row, shard, starts)
        if self._has_profiles and array.size > 1:
            axes = [np.zeros(length) for length in array.shape]
            projections.add_profile(axes, array.shape, shard, starts)
            self.stored[rank].profiles.append(Profile(number, tuple(bins.tobytes() for bins in axes)))
        return row
