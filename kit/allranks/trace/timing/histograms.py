"""Keep the lengths of gaps or of waits, apart for each pair of calls, in bins that are 4% wide."""

from __future__ import annotations

import numpy as np

from allranks.trace.entries.timing import Lengths

MOST_PAIRS = 256

_SHORTEST_SECONDS = 1e-6
_BINS_PER_OCTAVE = 16
_BINS = 37 * _BINS_PER_OCTAVE  # up to a day and a half
_MOST_LENGTHS = 12
_USUAL_QUANTILE = 0.35  # below the median, since every second gap may hold a pause

# A gap holds a pause if it exceeds the usual one by all of these:
_PAUSE_SCATTERS, _LOW_QUANTILE = 5, 0.1  # so many times the distance from that quantile to the usual one
_PAUSE_SHARE = 0.1
_PAUSE_SECONDS = 0.001


class Histograms:
    """Each bin has the number of its lengths and their sum, so that totals are exact. Each pair has a row."""

    def __init__(self) -> None:
        self.counts = np.zeros((0, _BINS))
        self.seconds = np.zeros((0, _BINS))

    def add(self, pairs: np.ndarray, seconds: np.ndarray, rows: int) -> None:
        """Add a length to each of the `pairs`, of which there are now `rows`."""
        if missing := rows - len(self.counts):
            self.counts = np.pad(self.counts, ((0, missing), (0, 0)))
            self.seconds = np.pad(self.seconds, ((0, missing), (0, 0)))
        octaves = np.log2(np.maximum(seconds.astype(np.float32) / _SHORTEST_SECONDS, 1))
        bins = np.minimum((octaves * _BINS_PER_OCTAVE).astype(np.intp), _BINS - 1) + pairs.astype(np.intp) * _BINS
        self.counts += np.bincount(bins, minlength=self.counts.size).reshape(self.counts.shape)
        self.seconds += np.bincount(bins, seconds, minlength=self.counts.size).reshape(self.counts.shape)

    @property
    def means(self) -> np.ndarray:
        return np.asarray(self.seconds / np.maximum(self.counts, 1))

    def quantile(self, share: float) -> np.ndarray:
        """The length that this share of each pair's does not exceed."""
        running = self.counts.cumsum(axis=1)
        bins = (running > share * running[:, -1:]).argmax(axis=1)
        rows = np.arange(len(bins))
        return np.asarray(self.seconds[rows, bins] / np.maximum(self.counts[rows, bins], 1))

    def usual(self) -> np.ndarray:
        return self.quantile(_USUAL_QUANTILE)

    def pause_limits(self) -> np.ndarray:
        """The length of each pair from which on a gap holds a pause."""
        usual = self.usual()
        margin = np.maximum(_PAUSE_SCATTERS * (usual - self.quantile(_LOW_QUANTILE)), _PAUSE_SHARE * usual)
        return np.asarray(usual + np.maximum(margin, _PAUSE_SECONDS))

    def excess(self, base: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each bin past its pair's limit: by how much its lengths exceed the pair's `base`, and their number."""
        means = self.means
        is_past = means > limits[:, None]
        return (means - base[:, None])[is_past], self.counts[is_past]

    def spread(self, limits: np.ndarray) -> float:
        """The standard deviation of the sum of all lengths up to the `limits`, if they were drawn at random."""
        means = self.means
        counts = np.where(means > limits[:, None], 0, self.counts)
        centres = (counts * means).sum(axis=1) / np.maximum(counts.sum(axis=1), 1)
        return float(np.sqrt((counts * (means - centres[:, None]) ** 2).sum()))

    def lengths(self, pair: int) -> tuple[Lengths, ...]:
        """One pair's bins, merged into a few that hold about equal times."""
        is_used = self.counts[pair] > 0
        counts, seconds = self.counts[pair, is_used], self.seconds[pair, is_used]
        middles = (seconds.cumsum() - seconds / 2) / max(seconds.sum(), _SHORTEST_SECONDS)
        parts = (middles * _MOST_LENGTHS).astype(np.intp)
        merged = zip(np.bincount(parts, counts).tolist(), np.bincount(parts, seconds).tolist())
        return tuple(Lengths(int(count), round(total, 6)) for count, total in merged if count)


def typical_length(lengths: np.ndarray, counts: np.ndarray) -> float:
    """The median by time, so that a few long ones outweigh many that hardly matter."""
    if not len(lengths):
        return 0.0
    order = np.argsort(lengths)
    running = (lengths * counts)[order].cumsum()
    return float(lengths[order][np.searchsorted(running, running[-1] / 2)])
