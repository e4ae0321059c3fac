"""Fetch the versions of an input for which the guard refused a launch. The trace has only their digests."""

from __future__ import annotations

from msgspec.structs import replace

from allranks.arrays import gaps
from allranks.cluster.links.ranks import Ranks
from allranks.diagnosis.causes import inputs
from allranks.diagnosis.evidence import Evidence
from allranks.protocol.engine import GetRefusedInput
from allranks.trace.entries import Found, Values

_SECONDS = 20


def fetch_refused_input(ranks: Ranks, evidence: Evidence) -> Values | None:
    fault = next(inputs.in_step(evidence), None)
    if fault is None or fault.comparison.first.is_shown:
        return None
    comparison = fault.comparison
    leaders = [side[0] for side in comparison.sides[: gaps.MOST_SAMPLED]]
    if not set(leaders) <= set(ranks.free):
        return None
    request = GetRefusedInput(comparison.launch.position, comparison.first.index, comparison.first.shard)
    answers = ranks.call(request, leaders, seconds=_SECONDS)
    copies = [copy for rank in leaders if (copy := answers[rank]) is not None]
    if len(copies) < len(leaders):
        return None
    values = gaps.describe(evidence.cell.number, comparison.name, comparison.sides, copies)
    return replace(values, found=Found.AT_LAUNCH)
