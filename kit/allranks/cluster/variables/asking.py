"""Put one question to all ranks that can answer."""

from __future__ import annotations

from allranks.cluster.control.ranks import Ranks
from allranks.errors import AllranksError
from allranks.protocol.engine import EngineRequest, Reply
from allranks.trace.ranges import alike, label


def free_ranks(ranks: Ranks) -> list[int]:
    free = ranks.free
    if not free:
        raise AllranksError("All ranks are busy, stuck or dead. See `%ranks status`, and try `%ranks recover`.")
    return free


def ask(ranks: Ranks, request: EngineRequest[Reply]) -> tuple[dict[int, Reply | None], list[str]]:
    """Each free rank's answer, None where the request fails, and remarks on the ranks that gave none."""
    futures = {rank: ranks.call_rank(rank, request) for rank in free_ranks(ranks)}
    answers: dict[int, Reply | None] = dict.fromkeys(futures)
    errors = {}
    for rank, future in futures.items():
        try:
            answers[rank] = ranks.gather({rank: future})[rank]
        except AllranksError as error:
            errors[rank] = str(error)
    remarks = [f"On {label(group)}: {errors[group[0]]}" for group in alike(errors)]
    if len(errors) == len(futures):
        raise AllranksError("\n".join(remarks))
    others = set(ranks.everyone) - futures.keys()
    if others:
        remarks.append(f"Left out as busy, stuck or dead: {label(others)}.")
    return answers, remarks
