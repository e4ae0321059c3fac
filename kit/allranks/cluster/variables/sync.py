"""`%ranks sync`: give all ranks one rank's values of some variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.variables.skew import Skew
from allranks.diagnosis.grouping import variants
from allranks.english import label, subject
from allranks.errors import AllranksError
from allranks.protocol.variables import GetStates, Pack, Unpack, VariableState


def sync_skew(ranks: Ranks, skew: Skew, source: int) -> str:
    """Give all ranks the values of rank `source`, of those variables that they are known to have had in common."""
    if not skew:
        raise AllranksError("The last cell's verdict listed no variables. Name them: `%ranks sync step seen`.")
    done = "Nothing was changed."
    if skew.shared:
        done = sync(ranks, list(skew.shared), source)
    lines = [done, *skew.left_alone()]
    if skew.spared:
        lines.append(f"If all ranks should have the value of rank {source}, name it: `%ranks sync NAME`.")
    return "\n".join(lines)


def sync(ranks: Ranks, names: Sequence[str], source: int) -> str:
    """Give all ranks the values of rank `source`. Returns what was changed, and what could not be."""
    if source not in ranks.everyone:
        raise AllranksError(f"The cluster has {label(ranks.everyone)}, so there is no rank {source}.")
    if unable := set(ranks.everyone).difference(ranks.free):
        state = subject(unable, "is", "are").capitalize()
        raise AllranksError(f"{state} busy, stuck or dead, so nothing was changed. See `%ranks status`.")
    answers = ranks.call(GetStates(list(names)))
    states: dict[str, dict[int, VariableState | None]] = {}
    for name in names:
        states[name] = {rank: answer.by_path.get(name) for rank, answer in answers.items()}
        if not any(states[name].values()):
            raise AllranksError(f"No rank has a variable {name}, so nothing was changed. Give names of globals.")
    lines: list[str] = []
    for name in names:
        lines += _sync_variable(ranks, name, source, states[name])
    return "\n".join(lines)


def _sync_variable(ranks: Ranks, name: str, source: int, states: Mapping[int, VariableState | None]) -> Iterator[str]:
    wanted = states[source]
    if wanted is None:
        holder = next(rank for rank, state in states.items() if state)
        yield f"{name}: not changed, since rank {source} has none. Try --from {holder}."
        return
    targets: dict[int, str | None] = {}  # with what each has so far, in brief; None if it has no such variable
    for rank, state in states.items():
        is_equal = state == wanted and wanted.digest is not None
        if rank != source and not is_equal:
            targets[rank] = state.shown if state else None
    try:
        if targets:
            packed = ranks.call(Pack(name), [source])[source]
            ranks.call(Unpack(name, packed), targets)
    except AllranksError as error:
        yield f"{name}: could not be copied: {error}. Assign it in a cell."
        return

    for same, before in variants(targets):
        if before and wanted.shown:
            yield f"{name}: {before} -> {wanted.shown} on {label(same)}"
        else:
            yield f"{name}: {subject(same, 'now has', 'now have')} the value of rank {source}"
    if wanted.has_shards:
        yield f"{name}: the shards of a sharded array cannot be mended, as only their rank has them. Create it again."
    elif not targets:
        yield f"{name}: already equal on all ranks"
