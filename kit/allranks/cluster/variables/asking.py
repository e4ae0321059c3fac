"""Put one question to all ranks that can answer, or for completions and help to one of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from allranks.cluster.links.ranks import Ranks
from allranks.english import label
from allranks.errors import AllranksError
from allranks.protocol.engine import EngineRequest, Reply
from allranks.protocol.variables import Complete, Completion, Describe, Leaf, Leaves
from allranks.verbose import tolerate

_KEYSTROKE_SECONDS = 5.0


def free_ranks(ranks: Ranks) -> list[int]:
    """The ranks that can answer now. Raises if there are none."""
    free = ranks.free
    if not free:
        raise AllranksError("All ranks are busy, stuck or dead. See `%ranks status`, and try `%ranks recover`.")
    return free


def left_out(ranks: Ranks, asked: Iterable[int]) -> str:
    """A sentence on the ranks that were not asked, if there are any."""
    if others := set(ranks.everyone).difference(asked):
        return f"Left out as busy, stuck or dead: {label(others)}."
    return ""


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
    if remark := left_out(ranks, futures):
        remarks.append(remark)
    return answers, remarks


def completions(ranks: Ranks, among: Iterable[int], code: str) -> list[Completion]:
    """Complete the end of this code, on one of the ranks `among`."""
    return _ask_one(ranks, among, Complete(code, _KEYSTROKE_SECONDS)) or []


def description(ranks: Ranks, among: Iterable[int], name: str, detail: int) -> dict[str, str] | None:
    """Get IPython's help on a name, by MIME type, from one of the ranks `among`."""
    return _ask_one(ranks, among, Describe(name, detail, _KEYSTROKE_SECONDS))


def _ask_one(ranks: Ranks, among: Iterable[int], request: EngineRequest[Reply]) -> Reply | None:
    """Ask the first free rank. This comes at a keystroke, so one that cannot answer just gives nothing."""
    able = set(ranks.free).intersection(among)
    if able:
        rank = min(able)
        future = ranks.call_rank(rank, request)
        ranks.running[rank] = future  # if it hangs, it is not asked again
        with tolerate(f"get a rank's answer to {type(request).__name__}", AllranksError):
            return ranks.gather({rank: future}, _KEYSTROKE_SECONDS + 1)[rank]
    return None
