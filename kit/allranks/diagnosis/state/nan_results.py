"""The small results of a rank that have turned NaN, and have not recovered."""

from __future__ import annotations

from allranks.trace.cell import RankCell
from allranks.trace.entries.nans import NanResult


def open_nan_results(seen: RankCell) -> list[NanResult]:
    """The latest entry of each, those that stay first, and then the earliest."""
    latest = {(entry.site, entry.path): entry for entry in seen.nan_results}
    entries = [entry for entry in latest.values() if not entry.has_recovered]
    return sorted(entries, key=lambda entry: (not entry.stays, entry.order))
