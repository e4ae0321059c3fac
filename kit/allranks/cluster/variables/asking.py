"""Put one question to all ranks that can answer."""

from __future__ import annotations

from collections import defaultdict

from allranks.cluster.links.ranks import Ranks
from allranks.english import label
from allranks.errors import AllranksError
from allranks.protocol.engine import EngineRequest
from allranks.protocol.variables import Leaf, Leaves


def free_ranks(ranks: Ranks) -> list[int]:
    """The ranks that can answer now. Raises if there are none."""
    free = ranks.free
    if not free:
        raise AllranksError("All ranks are busy, stuck or dead. See `%ranks status`, and try `%ranks recover`.")
    return free


def ask(ranks: Ranks, request: EngineRequest[Leaves[Leaf]]) -> tuple[dict[int, Leaves[Leaf] | None], list[str]]:
    """Each free rank's answer, None where the request fails, and the ranks' errors and remarks."""
    futures = {rank: ranks.call_rank(rank, request) for rank in free_ranks(ranks)}
    answers: dict[int, Leaves[Leaf] | None] = dict.fromkeys(futures)
    said_by = defaultdict(set)
    for rank, future in futures.items():
        try:
            answer = answers[rank] = ranks.gather({rank: future})[rank]
        except AllranksError as error:
            said_by[str(error)].add(rank)
            continue
        for remark in answer.remarks:
            said_by[remark].add(rank)
    remarks = [f"On {label(group)}: {remark}" for remark, group in said_by.items()]
    if not any(answers.values()):
        raise AllranksError("\n".join(remarks))
    others = set(ranks.everyone) - futures.keys()
    if others:
        remarks.append(f"Left out as busy, stuck or dead: {label(others)}.")
    return answers, remarks
