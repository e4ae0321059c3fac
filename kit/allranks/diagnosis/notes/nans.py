"""The note on a small result, such as the loss, that has turned NaN. It is no finding: some programs mean it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.hosts import hosts_of, label_with_hosts
from allranks.diagnosis.state.nan_results import open_nan_results
from allranks.english import joined, label
from allranks.source.assignments import name_of_result
from allranks.trace.cell import Cell
from allranks.trace.entries.base import at_line
from allranks.trace.entries.nans import HostInput, NanResult
from allranks.trace.tables import argument_name, called_name

_MOST_NAMED = 3  # results in one note
_ADJECTIVES = {"NaN": "NaN", "infinity": "infinite"}
_NOUNS = {"NaN": "a NaN", "infinity": "an infinity"}
_PATH_START = "result"


def nan_results(evidence: Evidence) -> Iterator[str]:
    """One note, on the result that turned first and on the others of its function. All else follows from those."""
    cell = evidence.cell
    by_rank = {rank: open_nan_results(seen) for rank, seen in cell.ranks.items()}
    entries = max(by_rank.values(), key=_extent, default=[])
    if not entries:
        return
    first = entries[0]
    others = [entry for entry in entries[1:] if entry.operation == first.operation]
    sentences = [_turn(cell, first)]
    sentences += [_also(cell, entry, first) for entry in others[: _MOST_NAMED - 1]]
    sentences.append(_source(cell, first, by_rank))
    yield joined(" ", sentences)


def _extent(entries: list[NanResult]) -> tuple[bool, int]:
    """How much a rank has seen. Each reads its results at its own pace."""
    if not entries:
        return False, 0
    return entries[0].stays, entries[0].last


def _turn(cell: Cell, entry: NanResult) -> str:
    site = cell.tables.site(entry.site)
    what = (
        f"The {_name(cell, entry)} of {called_name(cell.tables.operation(entry.operation), site)}{at_line(site.frame)}"
    )
    adjective = _adjective(entry)
    before = f"Its last finite value was {entry.finite_value}, at launch {entry.last_finite:,}."
    if entry.has_gap:
        return (
            f"{what} had turned {adjective} by launch {entry.first:,}. It was last seen finite at launch "
            f"{entry.last_finite:,}, as {entry.finite_value}; those in between were donated before they were read."
        )
    if entry.first == entry.last:
        return f"{what} was {adjective} at its last launch only, launch {entry.first:,}. {before}"
    return f"{what} turned {adjective} at launch {entry.first:,}, and stayed so up to launch {entry.last:,}. {before}"


def _also(cell: Cell, entry: NanResult, first: NanResult) -> str:
    when = f"at launch {entry.first:,}"
    if entry.has_gap:
        when = f"by launch {entry.first:,}"
    elif entry.first == first.first:
        when = "with it"
    return f"The {_name(cell, entry)} turned {_adjective(entry)} {when}, after {entry.finite_value}."


def _adjective(entry: NanResult) -> str:
    return _ADJECTIVES.get(entry.kind, "NaN")


def _name(cell: Cell, entry: NanResult) -> str:
    """Such as `result loss` by the user's own line, or else `result[1]['loss']`."""
    if not entry.path.startswith(_PATH_START):
        return f"result {entry.path}"
    site = cell.tables.site(entry.site)
    if site.frame and entry.is_direct:
        text = cell.tables.sources.get(site.frame.file, "")
        if name := name_of_result(text, site.frame.line, site.callee, entry.path.removeprefix(_PATH_START)):
            return f"result {name}"
    return entry.path


def _source(cell: Cell, first: NanResult, by_rank: dict[int, list[NanResult]]) -> str:
    """Say whose data brought it in, if one argument of that launch was newly flawed on some ranks only."""
    command = "`%%allranks --nans`" if cell.in_notebook else "`allranks run --nans`"
    advice = f"{command} names the operation or the argument that it comes from."
    if cell.size == 1:
        return advice
    for index, inputs in sorted(_inputs_of_launch(first, by_rank).items()):
        flawed = [rank for rank, each in inputs.items() if each.holds]
        if not flawed or any(each.held_before for each in inputs.values()):
            continue
        held = _NOUNS.get(inputs[flawed[0]].holds, "a NaN")
        argument = argument_name(cell.tables.operation(first.operation), index)
        if clean := inputs.keys() - flawed:
            who = label_with_hosts(sorted(flawed), hosts_of(cell, cell.ranks))
            return (
                f"The data of {who} brought it in: at launch {first.first:,}, the argument "
                f"{argument} held {held} there, and none on {label(clean)}."
            )
        return f"At launch {first.first:,}, the argument {argument} held {held} on {label(flawed)}."
    return f"Whether one rank's data brought it in cannot be told. {advice}"


def _inputs_of_launch(first: NanResult, by_rank: dict[int, list[NanResult]]) -> dict[int, dict[int, HostInput]]:
    """What the ranks read of the inputs of an entry's first launch, by index and rank."""
    inputs: dict[int, dict[int, HostInput]] = defaultdict(dict)
    for rank, entries in by_rank.items():
        for entry in entries:
            if (entry.operation, entry.first) == (first.operation, first.first) and not entry.has_gap:
                for each in entry.inputs:
                    inputs[each.index][rank] = each
    return inputs
