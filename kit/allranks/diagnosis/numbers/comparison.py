"""Compare two runs: decide what to pair, take the first difference, and say what is left open."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from allranks.diagnosis.faults import MOST_NOTES, Explanation
from allranks.diagnosis.numbers import coverage, inner_wording, partitioner, wording
from allranks.diagnosis.numbers.allowances import Allowances
from allranks.diagnosis.numbers.counterparts import Counterparts, Status
from allranks.diagnosis.numbers.gaps import Gaps
from allranks.diagnosis.numbers.inside import Blame, Interior
from allranks.diagnosis.numbers.launches import Excess, OddInput, Survey
from allranks.diagnosis.numbers.losses import Restoration
from allranks.diagnosis.numbers.outcome import FirstDifference, Point, RunComparison, percent
from allranks.diagnosis.numbers.pairs import CallPair, Pairing, pair_launches
from allranks.diagnosis.numbers.reductions.calls import has_reductions
from allranks.diagnosis.numbers.reductions.judge import compare_reductions
from allranks.diagnosis.numbers.resumption import find_resumption
from allranks.diagnosis.numbers.runs import Run
from allranks.english import counted, label, listed
from allranks.protocol.checks import Rerun
from allranks.trace.cell import Cell, Pair
from allranks.trace.entries.base import Frame, at_line
from allranks.trace.entries.numbers import STOPPED

_MOST_OPERATIONS = 40
_UNREPEATED = 0.1  # of the gap between the runs: by more, a run differs from its own repetition


def compare(second: Cell, pair: Pair) -> RunComparison:
    runs = Run(pair.first), Run(second)
    if _are_told_by_reductions(*runs):
        comparison = compare_reductions(second, pair)
    else:
        comparison = _Launches(*runs, pair).comparison
    for which, cell in (("first", pair.first), ("second", second)):
        comparison.notes += [f"In the {which} run: {problem}" for problem in (*cell.gaps, *cell.problems)]
        if not comparison.loose_end and any(problem.startswith(STOPPED) for problem in cell.problems):
            comparison.loose_end = f"the numbers of the {which} run end early"
    if pair.unlike_start:
        comparison = RunComparison(comparison.names, calls=comparison.calls, loose_end=pair.unlike_start)
    comparison.notes += pair.remarks
    return comparison


def _are_told_by_reductions(first: Run, second: Run) -> bool:
    """Where no array is global, only MPI's results are the same on any number of ranks."""
    if max(first.devices, second.devices) > 1:
        return False
    if first.calls and second.calls:  # a broadcast of the settings says less than the launches
        return has_reductions(first.cell) and has_reductions(second.cell)
    return any(has_reductions(run.cell, or_broadcasts=True) for run in (first, second))


class _Launches:
    """Builds the comparison of two runs' JAX launches."""

    def __init__(self, first: Run, second: Run, pair: Pair) -> None:
        self._first, self._second, self._pair = first, second, pair
        self.comparison = RunComparison(names_of(first, second))
        first_calls, second_calls = first.calls, second.calls
        resumption = None
        if not pair.is_of_script:
            resumption = find_resumption(first_calls, second_calls) or find_resumption(second_calls, first_calls)
        if resumption:
            first_calls, second_calls = map(resumption.in_shared_steps, (first_calls, second_calls))
        pairing = pair_launches(first_calls, second_calls)
        self.comparison.are_unrelated = not (pairing.is_related or resumption)
        nudged = pair_launches(first.calls, Run(pair.nudged).calls).pairs if pair.nudged else []
        self._survey = Survey(Allowances(pairing.pairs, nudged), drift=resumption.drift if resumption else 0)
        self._survey.go_through(pairing, second_calls)
        self.comparison.calls = self._survey.points
        self.comparison.agreement = _agreement(self._survey, pairing, self.comparison.names)

        is_settled = False
        if resumption:
            which = "second" if resumption.step.start.run is second else "first"
            is_settled = Restoration(resumption).add_to(self.comparison, which)
        if self._survey.excess and not is_settled:
            self._judge(self._survey.excess)
        elif not is_settled:
            self._leave_open(pairing)
        self.comparison.notes += _notes(self._survey, pairing)
        for which, run in (("first", first), ("second", second)):
            if run.damaged:
                self.comparison.notes.append(f"In the {which} run: the numbers of {label(run.damaged)} are damaged.")

    def _judge(self, excess: Excess) -> None:
        """Name the input, the operation or else the launch. Or find that rounding may be the cause after all."""
        comparison, pair = self.comparison, excess.pair
        again = excess.again = self._repetition(pair)
        if again is None and self._pair.is_of_script:
            comparison.reruns = _reruns(excess)
        interior, obstacle = _interior(again, excess)
        blame = interior.blame() if interior else None
        is_random = _is_random(excess, again)

        if excess.odd_inputs and (blame is None or is_random or not blame.origin.node.operation):
            odd, *others = _by_weight(excess.odd_inputs)
            words = wording.explain_input(odd, others, comparison.names, is_random=is_random)
            self._found(excess, words, wording.place_of_input(odd))
        elif interior is None or blame is None or is_random or excess.is_gradual:
            if _may_be_tipped(excess) and not is_random:
                self._doubt(pair, "whole numbers that it computes from floats differ, as they do after a close argmax")
                return
            words = wording.explain_result(excess, comparison.names, why_not_inside=obstacle, is_random=is_random)
            self._found(excess, words, pair.second.frame)
        elif interior.is_tipped(blame.seen):
            node = blame.seen.node
            self._doubt(pair, f"rounding has tipped a few close cases of {node.operation}{at_line(node.frame)}")
        elif _is_explained(excess, interior):
            self._doubt(pair, "that launch is sensitive enough for rounding to be the cause")
        else:
            words = inner_wording.explain_operation(excess, interior, blame, comparison.names)
            self._found(excess, words, inner_wording.place_of_blame(blame, pair), interior, blame)

    def _repetition(self, pair: CallPair) -> CallPair | None:
        """The same launch in the runs that were made again, if those were made for this one."""
        if self._pair.again is None:
            return None
        calls = []
        for cell, call in zip(self._pair.again, (pair.first, pair.second)):
            same = [each for each in Run(cell).calls if each.numbers_on_ranks == call.numbers_on_ranks]
            if not same or (same[0].key, same[0].shapes) != (call.key, call.shapes):
                return None
            calls.append(same[0])
        return CallPair(*calls)

    def _found(
        self,
        excess: Excess,
        words: Explanation,
        site: Frame | None,
        interior: Interior | None = None,
        blame: Blame | None = None,
    ) -> None:
        pair = excess.pair
        allowed = np.maximum(pair.inputs.matching.floors * pair.inputs.norms, excess.drifts)
        odd_inputs = [odd for odd in excess.odd_inputs if odd.pair is pair]
        for odd in odd_inputs:
            allowed[odd.position] = odd.allowance
        inputs = _points(pair.inputs, allowed, [odd.position for odd in odd_inputs], pair.second.frame)
        for odd in odd_inputs:
            inputs[odd.position] = inputs[odd.position]._replace(frame=wording.place_of_input(odd))
        miscomputed = None
        if interior and blame and inner_wording.is_miscomputed(interior, blame):
            miscomputed = partitioner.miscomputed_of(blame.origin, pair.second.function)
            words = dataclasses.replace(words, advice=partitioner.advice(miscomputed, self._pair.demonstration))
        self.comparison.difference = FirstDifference(
            words,
            site,
            pair.title,
            inputs=inputs,
            results=_points(pair.results, excess.allowances, excess.beyond.tolist(), pair.second.frame),
            operations=list(_operations(interior, blame)) if interior and blame else (),
            miscomputed=miscomputed,
        )

    def _doubt(self, pair: CallPair, reason: str) -> None:
        self.comparison.loose_end = f"from {pair.title} on the runs are apart, and the evidence does not decide why"
        self.comparison.notes.append(f"Until {pair.title} the runs agree. There {reason}.")
        self._ask_for_nudged_run()

    def _leave_open(self, pairing: Pairing) -> None:
        survey, comparison = self._survey, self.comparison
        if survey.creep and survey.largest:
            comparison.loose_end = (
                f"the runs drift apart by up to {percent(max(survey.largest.gap, survey.creep.gap))}, which from "
                f"{survey.creep.name} on is more than the rounding of the launches adds up to"
            )
            comparison.notes.append(
                "No launch makes a jump. The program may amplify rounding, or have a fault that is small in each "
                "launch. `allranks diff SCRIPT` tells them apart, by a run that only rounds otherwise."
            )
            self._ask_for_nudged_run()
        elif survey.stopped_at:
            comparison.loose_end = f"the runs leave a loop at different passes, before {survey.stopped_at.title}"
        elif self._pair.is_of_script and (short := coverage.shortfall(self._first, self._second, pairing.pairs)):
            comparison.loose_end = short.loose_end
            comparison.notes.append(short.advice)
        elif not pairing.pairs:
            comparison.loose_end = "the runs have no launch in common, so nothing was compared"
        elif self._first.damaged or self._second.damaged or _incomplete(pairing):
            comparison.loose_end = "the traces lack a part of the numbers"

    def _ask_for_nudged_run(self) -> None:
        if self._pair.is_of_script and self._pair.nudged is None:
            self.comparison.nudged_run = Rerun(is_nudged=True, last_calls=self._first.calls[-1].numbers_on_ranks)


def names_of(first: Run, second: Run) -> tuple[str, str]:
    if first.devices != second.devices:
        return counted(first.devices, "device"), f"{second.devices:,}"
    if first.cell.size != second.cell.size:
        return counted(first.cell.size, "rank"), f"{second.cell.size:,}"
    return wording.PLAIN_NAMES


def _by_weight(odd_inputs: Sequence[OddInput]) -> list[OddInput]:
    """The likeliest cause first: another shape, then other numbers, then another order."""
    return sorted(odd_inputs, key=lambda odd: (odd.is_reordered, not odd.is_unlike))


def _reruns(excess: Excess) -> tuple[Rerun, Rerun | None]:
    """Both runs again, to look inside the launch. That is needless if data went in that plainly differs,
    and useless if no launch makes a jump.
    """
    pair = excess.pair
    first, second = pair.first.numbers_on_ranks, pair.second.numbers_on_ranks
    if excess.is_gradual:
        return Rerun(last_calls=first), Rerun(last_calls=second)
    for odd in excess.odd_inputs:
        if not (odd.is_reordered or odd.is_unlike) and odd.pair.inputs.matching.kinds[odd.position][0].size > 1:
            return Rerun(last_calls=first), Rerun(last_calls=second)
    drifts = np.zeros(len(pair.first.function.inputs))
    drifts[pair.inputs.matching.in_first] = pair.inputs.shares(excess.drifts)
    matching, position = pair.results.matching, excess.beyond[0]
    return (
        Rerun(last_calls=first, result=int(matching.in_first[position]), drifts=tuple(drifts.tolist())),
        Rerun(last_calls=second, result=int(matching.in_second[position])),
    )


def _interior(again: CallPair | None, excess: Excess) -> tuple[Interior | None, str]:
    """The launch's operations, or else why they cannot be compared."""
    if again is None:
        return None, ""
    first, second = again.first.run.inside, again.second.run.inside
    if first is None or second is None:
        return None, ""
    if first.obstacle or second.obstacle:
        return None, first.obstacle or second.obstacle
    is_reordered = any(odd.is_reordered for odd in excess.odd_inputs)
    interior = Interior(Counterparts(first, second, has_reordered_input=is_reordered))
    if interior.result.status is Status.AGREES and not _is_explained(excess, interior):
        return None, "the difference goes away when they are sketched, which points to a fault of the compiler's"
    return interior, ""


def _is_explained(excess: Excess, interior: Interior) -> bool:
    """Whether the rounding of this very launch, with the drift of its very inputs, accounts for the result's gap."""
    if interior.result.status is Status.UNKNOWN:
        return False
    return bool(excess.pair.results.sizes[excess.beyond[0]] <= interior.result.allowance)


def _is_random(excess: Excess, again: CallPair | None) -> bool:
    """Whether the first run differs from its own repetition, in a result in which the two runs differ."""
    if again is None:
        return False
    position, pair = excess.beyond[0], excess.pair
    repeated = CallPair(pair.first, again.first).results.sizes[pair.results.matching.in_first[position]]
    return bool(repeated > max(_UNREPEATED * pair.results.sizes[position], excess.allowances[position]))


def _may_be_tipped(excess: Excess) -> bool:
    """Whether only whole numbers differ, after inputs that have drifted."""
    steps = excess.pair.results.matching.steps[excess.beyond]
    return not steps.any() and bool(excess.drifts.any()) and not excess.is_gradual


def _points(gaps: Gaps, allowed: np.ndarray, blamed: Sequence[int], frame: Frame | None) -> list[Point]:
    points = []
    for position, (array, gap, allowance) in enumerate(zip(gaps.matching.second, gaps.relative, gaps.shares(allowed))):
        points.append(Point(array.name, frame, float(gap), float(allowance), array.shape, position in blamed))
    return points


def _operations(interior: Interior, blame: Blame) -> Iterator[Point]:
    """The operands of the first value that differs, and the values that it spoils."""
    following = [value for value in interior.on_the_way if value.order >= blame.seen.order]
    for value in [*sorted(blame.seen.operands, key=lambda each: each.order), *following][:_MOST_OPERATIONS]:
        match = interior.match(value)
        if match.status is not Status.UNKNOWN and match.other:
            name = inner_wording.name_of_operation(value.node) or "an input"
            gap, allowance = match.share(match.size), match.share(match.allowance)
            yield Point(name, value.node.frame, gap, allowance, match.other.node.shape, value is blame.seen)


def _agreement(survey: Survey, pairing: Pairing, names: tuple[str, str]) -> str:
    count = len(pairing.pairs)
    words = f"{count:,} {'launch' if count == 1 else 'launches'}"
    if names != wording.PLAIN_NAMES:
        words += f" on {names[0]} and {names[1]}"
    if survey.largest is None:
        return f"{words}, without any drift"
    return f"{words}; rounding explains their drift of up to {percent(survey.largest.gap)} ({survey.largest.name})"


def _notes(survey: Survey, pairing: Pairing) -> Iterator[str]:
    for odd in list(survey.harmless.values())[:MOST_NOTES]:
        yield _harmless_input(odd)
    for first, second in pairing.uneven[:MOST_NOTES]:
        counts = f"{counted(len(first), 'time')} in the first run, and {len(second):,} in the second"
        yield f"{second[0].name} is launched {counts}. The further launches were not compared."
    if pairing.left_out:
        functions = listed(list(dict.fromkeys(call.name for call in pairing.left_out)))
        yield f"Not compared, since the first run has no like, or each rank works on its own data: {functions}."
    yield from _unmeasured(survey, pairing.pairs)
    if incomplete := _incomplete(pairing):
        yield f"Of {counted(len(incomplete), 'call')}, first {incomplete[0].title}, the traces lack some shards."


def _incomplete(pairing: Pairing) -> list[CallPair]:
    return [pair for pair in pairing.pairs if not pair.results.are_known.all()]


def _harmless_input(odd: OddInput) -> str:
    inputs = odd.pair.inputs
    first, second = inputs.matching.first[odd.position], inputs.matching.second[odd.position]
    how = "differs"
    if odd.is_reordered:
        how = "has the same rows in another order"
    elif odd.is_unlike:
        how = f"is {second.shape} in place of {first.shape}"
    place = at_line(wording.place_of_input(odd))
    return f"From {odd.pair.title} on, its input {second.name}{place} {how}. The results agree all the same."


def _unmeasured(survey: Survey, pairs: Sequence[CallPair]) -> Iterator[str]:
    obstacles = {}
    for pair in pairs:
        for call in (pair.first, pair.second):
            if call.rounding and call.rounding.obstacle and not survey.allowances.is_measured(pair):
                obstacles[call.name] = call.rounding.obstacle
    for name, obstacle in list(obstacles.items())[:MOST_NOTES]:
        yield f"The allowance for {name} comes from its types. Its rounding was not measured, since {obstacle}."
