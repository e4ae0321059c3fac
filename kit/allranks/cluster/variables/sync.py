"""`%ranks sync`: give all ranks one rank's values of some variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.variables.skew import Skew
from allranks.english import label, subject
from allranks.errors import AllranksError
from allranks.protocol.variables import GetStates, Pack, State, Unpack
from allranks.ranges import alike


def sync_skew(ranks: Ranks, skew: Skew, source: int) -> str:
    """Without names: only what the ranks are known to have had in common."""
    if not skew:
        raise AllranksError("The last cell's verdict listed no variables. Name them: `%ranks sync step seen`.")
    lines = [sync(ranks, list(skew.shared), source) if skew.shared else "Nothing was changed."]
    lines += skew.left_alone()
    if skew.spared:
        lines.append(f"If all ranks should have the value of rank {source}, name it: `%ranks sync NAME`.")
    return "\n".join(lines)


def sync(ranks: Ranks, names: Sequence[str], source: int) -> str:
    """Returns what was changed, and what could not be."""
    if source not in ranks.everyone:
        raise AllranksError(f"The cluster has {label(ranks.everyone)}, so there is no rank {source}.")
    if unable := set(ranks.everyone).difference(ranks.free):
        state = subject(unable, "is", "are").capitalize()
        raise AllranksError(f"{state} busy, stuck or dead, so nothing was changed. See `%ranks status`.")
    states = {rank: answer.by_path for rank, answer in ranks.call(GetStates(list(names))).items()}
    if unknown := [name for name in names if not any(name in own for own in states.values())]:
        raise AllranksError(f"No rank has a variable {unknown[0]}, so nothing was changed. Give names of globals.")
    lines: list[str] = []
    for name in names:
        lines += _sync_variable(ranks, name, source, {rank: own.get(name) for rank, own in states.items()})
    return "\n".join(lines)


def _sync_variable(ranks: Ranks, name: str, source: int, states: Mapping[int, State | None]) -> Iterator[str]:
    wanted = states[source]
    if wanted is None:
        holder = next(rank for rank, state in states.items() if state)
        yield f"{name}: not changed, since rank {source} has none. Try --from {holder}."
        return
    others = {rank: state for rank, state in states.items() if rank != source}
    targets = {rank: state for rank, state in others.items() if state != wanted or wanted.digest is None}
    try:
        if targets:
            ranks.call(Unpack(name, ranks.call(Pack(name), [source])[source]), targets)
    except AllranksError as error:
        yield f"{name}: could not be copied: {error}. Assign it in a cell."
        return
    for same in alike(targets, lambda state: state and state.shown):
        before = targets[same[0]]
        if before and before.shown and wanted.shown:
            yield f"{name}: {before.shown} -> {wanted.shown} on {label(same)}"
        else:
            yield f"{name}: {subject(same, 'now has', 'now have')} the value of rank {source}"
    if wanted.has_shards:
        yield f"{name}: the shards of a sharded array cannot be mended, as only their rank has them. Create it again."
    elif not targets:
        yield f"{name}: already equal on all ranks"
