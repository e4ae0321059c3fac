"""Compare two runs: decide what to pair, and put the comparison together from what the other modules find."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from allranks.diagnosis.numbers import agreement, wording
from allranks.diagnosis.numbers.allowances import Allowances
from allranks.diagnosis.numbers.investigation import Investigation
from allranks.diagnosis.numbers.launches import Survey
from allranks.diagnosis.numbers.losses import Restoration
from allranks.diagnosis.numbers.outcome import RunComparison
from allranks.diagnosis.numbers.pairs import pair_launches
from allranks.diagnosis.numbers.reductions.calls import has_reductions
from allranks.diagnosis.numbers.reductions.judge import compare_reductions
from allranks.diagnosis.numbers.resumption import find_resumption
from allranks.diagnosis.numbers.runs import Run
from allranks.english import counted, label
from allranks.protocol.checks import Rerun
from allranks.trace.cell import Cell, Pair
from allranks.trace.entries.numbers import STOPPED


def compare(second: Cell, pair: Pair) -> RunComparison:
    runs = Run(pair.first), Run(second)
    if _are_told_by_reductions(*runs):
        found = compare_reductions(second, pair)
    else:
        found = _compare_launches(*runs, pair)
    if pair.unlike_start:
        return RunComparison(found.names, calls=found.calls, loose_end=pair.unlike_start, notes=list(pair.remarks))
    cells = {"first": pair.first, "second": second}
    notes = [*found.notes, *_problems(cells), *pair.remarks]
    return dataclasses.replace(found, loose_end=found.loose_end or _early_end(cells), notes=notes)


def _are_told_by_reductions(first: Run, second: Run) -> bool:
    """Where no array is global, only MPI's results are the same on any number of ranks."""
    if max(first.devices, second.devices) > 1:
        return False
    if first.calls and second.calls:  # a broadcast of the settings says less than the launches
        return has_reductions(first.cell) and has_reductions(second.cell)
    return any(has_reductions(run.cell, or_broadcasts=True) for run in (first, second))


def _compare_launches(first: Run, second: Run, pair: Pair) -> RunComparison:
    names = _names_of(first, second)
    first_calls, second_calls = first.calls, second.calls
    resumption = restoration = None
    if not pair.is_of_script:
        resumption = find_resumption(first_calls, second_calls) or find_resumption(second_calls, first_calls)
    if resumption:
        restoration = Restoration(resumption, "second" if resumption.step.start.run is second else "first")
        first_calls, second_calls = map(resumption.in_shared_steps, (first_calls, second_calls))

    pairing = pair_launches(first_calls, second_calls)
    nudged = pair_launches(first.calls, Run(pair.nudged).calls).pairs if pair.nudged else []
    survey = Survey(pairing, Allowances(pairing.pairs, nudged), drift=resumption.drift if resumption else 0)
    survey.go_through(second_calls)

    points = survey.points
    notes = list(restoration.notes()) if restoration else []
    if restoration and (ruling := restoration.ruling()):
        points = points or [restoration.point()]
    elif excess := survey.excess or survey.growth():
        ruling = Investigation(excess, pair, names).ruling()
    else:
        ruling = agreement.left_open(survey, first, second, is_of_script=pair.is_of_script)

    nudged_run = None
    if ruling.needs_nudged_run and pair.is_of_script and pair.nudged is None:
        nudged_run = Rerun(is_nudged=True, last_calls=first.calls[-1].numbers_on_ranks)
    return RunComparison(
        names,
        are_unrelated=not (pairing.is_related or resumption),
        difference=ruling.difference,
        calls=points,
        agreement=agreement.summary(survey, names),
        loose_end=ruling.loose_end,
        notes=[*notes, *ruling.notes, *agreement.notes(survey), *_damage(first, second)],
        reruns=ruling.reruns,
        nudged_run=nudged_run,
    )


def _names_of(first: Run, second: Run) -> wording.Names:
    if first.devices != second.devices:
        return counted(first.devices, "device"), f"{second.devices:,}"
    if first.cell.size != second.cell.size:
        return counted(first.cell.size, "rank"), f"{second.cell.size:,}"
    return wording.PLAIN_NAMES


def _damage(first: Run, second: Run) -> Iterator[str]:
    for which, run in (("first", first), ("second", second)):
        if run.damaged:
            yield f"In the {which} run: the numbers of {label(run.damaged)} are damaged."


def _problems(cells: dict[str, Cell]) -> Iterator[str]:
    for which, cell in cells.items():
        for problem in (*cell.gaps, *cell.problems):
            yield f"In the {which} run: {problem}"


def _early_end(cells: dict[str, Cell]) -> str:
    for which, cell in cells.items():
        if any(problem.startswith(STOPPED) for problem in cell.problems):
            return f"the numbers of the {which} run end early"
    return ""
