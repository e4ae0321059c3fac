"""Find the first reduction that differs by more than rounding explains, or say what is left open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from allranks.diagnosis.faults import MOST_NOTES
from allranks.diagnosis.numbers.outcome import FirstDifference, Point, RunComparison, percent
from allranks.diagnosis.numbers.pairs import a_few_of
from allranks.diagnosis.numbers.reductions import reasons, wording
from allranks.diagnosis.numbers.reductions.calls import Reduction, pair_lines, read_lines
from allranks.diagnosis.numbers.reductions.series import Series
from allranks.diagnosis.numbers.wording import PLAIN_NAMES
from allranks.english import counted, listed
from allranks.protocol.checks import Rerun
from allranks.source.clocks import has_measurements
from allranks.trace.cell import Cell, Pair

_TIPPING_DRIFT = 1e-9  # a smaller one hardly ever decides in which pass a loop ends
_LEAST_CREEP = 1e-5  # a smaller drift in single precision is worth no doubt


def compare_reductions(second: Cell, pair: Pair) -> RunComparison:
    return _Reductions(second, pair).comparison


class _Reductions:
    """Builds the comparison. An entry is one result of one pair of calls, as in `Series`."""

    def __init__(self, second: Cell, pair: Pair) -> None:
        self._cell, self._pair, self._sizes = second, pair, (pair.first.size, second.size)
        self._factor = second.size / pair.first.size
        self._lines = read_lines(pair.first)
        self._pairing = pair_lines(self._lines, read_lines(second), self._sizes, is_same_code=pair.is_of_script)
        firsts, seconds = [each.first for each in self._pairing.pairs], [each.second for each in self._pairing.pairs]
        step = max(reasons.least_step(pair.first, firsts), reasons.least_step(second, seconds))
        self._series = Series(self._pairing.pairs, step)
        self._generator = reasons.unseeded_generator(second, seconds)
        self._left_out = defaultdict(list, self._pairing.left_out)
        self._suspects: list[int] = []  # the first entries that differ, of lines that may do so by right
        self._is_divided = np.zeros(len(self._series.pairs), bool)
        self._is_unrepeated = self._unrepeated()
        self._stopped_at: Reduction | None = None

        names = PLAIN_NAMES
        if self._factor != 1:
            names = counted(pair.first.size, "rank"), f"{second.size:,}"
        self.comparison = RunComparison(names, are_unrelated=not self._pairing.is_related)
        self._set_lines_aside()
        self._stop_at_fork()
        self._judge()
        self.comparison.notes += self._notes()

    def _gaps_in(self, repetition: Cell) -> np.ndarray:
        pairs = pair_lines(self._lines, read_lines(repetition), (repetition.size, repetition.size)).pairs
        return self._series.gaps_in(dict(pairs))

    def _unrepeated(self) -> np.ndarray:
        """The entries of the lines in which the first run differs from its own repetition."""
        series = self._series
        is_unrepeated = np.zeros(len(series.pairs), bool)
        if self._pair.again:
            differs = self._gaps_in(self._pair.again[0]) > series.allowed * series.is_float
            for line in series.lines:
                is_unrepeated[line] = differs[line].any()
        return is_unrepeated

    # What is compared

    def _set_lines_aside(self) -> None:
        """One by one, since a line's gaps widen the allowance of all later counts."""
        series, seen = self._series, set()
        while beyond := [line for line in series.lines if line[0] not in seen and self._beyond(line).size]:
            line = min(beyond, key=lambda each: self._beyond(each)[0])
            seen.add(line[0])
            entry = int(self._beyond(line)[0])
            if reason := self._reason_to_differ(entry):
                self._left_out[reason].append(series.pairs[entry].second)
                series.is_compared[line] = False
            elif reasons.is_mean(series, entry, self._cell, self._factor):
                series.divide(line, self._factor)
                self._is_divided[line] = True
            elif reasons.may_follow_ranks(series, entry, self._factor) and series.are_jumps[entry]:
                self._suspects.append(entry)
                series.is_compared[line] = False
            else:
                continue
            series.measure()

    def _beyond(self, line: np.ndarray) -> np.ndarray:
        return np.asarray(line[self._series.gaps[line] > self._series.allowed[line]])

    def _reason_to_differ(self, entry: int) -> str:
        call = self._series.pairs[entry].second
        if reasons.is_measurement(self._cell, call):
            return reasons.MEASURED
        if self._factor != 1 and reasons.is_bookkeeping(self._series, entry, self._sizes):
            return reasons.BOOKKEEPING
        sources = self._cell.tables.sources.values()
        if self._is_unrepeated[entry] and not self._generator and any(map(has_measurements, sources)):
            return reasons.UNREPEATED
        return ""

    def _stop_at_fork(self) -> None:
        """Rounding may decide in which pass a solver has converged. All later results then differ by its tolerance."""
        series, fork = self._series, self._pairing.fork
        if fork is None:
            return
        call = self._pairing.pairs[fork].second
        is_later = np.array([pair.second.position >= call.position for pair in series.pairs], bool)
        if is_later.any() and series.drifts[is_later.argmax()] > _TIPPING_DRIFT:
            self._stopped_at = call
            self._suspects = [entry for entry in self._suspects if not is_later[entry]]
            series.is_compared &= ~is_later
            series.measure()

    # The verdict

    def _judge(self) -> None:
        series, pair = self._series, self._pair
        allowed, is_fault = series.allowed, series.are_jumps
        if pair.nudged:
            nudged_gaps = self._gaps_in(pair.nudged)
            allowed = np.where(self._is_unrepeated, series.allowed, series.allowed_by(nudged_gaps))
            is_fault = (series.gaps > allowed) & (series.are_jumps | ~np.isnan(nudged_gaps))
            if not (is_fault & series.are_clear).any():
                is_fault = np.zeros_like(is_fault)
            self._ask_for_repetition(nudged_gaps)
        elif pair.is_of_script and ((series.gaps > allowed).any() or self._suspects):
            last = max(calls[-1].position for calls in self._lines.values())
            self.comparison.nudged_run = Rerun(is_nudged=True, last_mpi_call=last)

        self.comparison.calls = _worst_of_each_call(series, allowed)
        self.comparison.agreement = self._agreement()
        entry = self._suspect_to_blame(is_fault)
        if entry is not None:
            self._suspects.remove(entry)
            series.is_compared[entry] = True
            series.measure()
            self._found(entry, allowed)
        elif is_fault.any():
            self._found(int(is_fault.argmax()), allowed)
        else:
            self._leave_open(allowed)

    def _ask_for_repetition(self, nudged_gaps: np.ndarray) -> None:
        """A nudged run that jumps too may just show that the script never repeats itself."""
        series = self._series
        is_beyond = series.gaps > series.allowed
        also_jumps = series.are_jumps & (nudged_gaps > series.allowed + series.gaps / 1e4)
        firsts = [self._beyond(line)[0] for line in series.lines if is_beyond[line].any()] + self._suspects
        if self._pair.again is None and firsts and (also_jumps.any() or self._generator):
            last = max(series.pairs[entry].first.position for entry in firsts)
            self.comparison.reruns = Rerun(last_mpi_call=last), None

    def _suspect_to_blame(self, is_fault: np.ndarray) -> int | None:
        """A broadcast, if later results go wrong. Or any suspect, if no other result shows it to be harmless."""
        series = self._series
        is_reduction = series.are_reductions
        is_telling = series.is_compared & is_reduction
        for entry in self._suspects:
            is_broadcast = not is_reduction[entry]
            if is_fault.any():
                if is_broadcast and entry < is_fault.argmax():
                    return entry
            elif not is_telling[entry if is_broadcast else 0 :].any():
                return entry
        return None

    def _found(self, entry: int, allowed: np.ndarray) -> None:
        series = self._series
        pair = series.pairs[entry]
        departure = wording.Departure(entry, float(allowed[entry]), self._last_agreed(entry, allowed))
        departure.is_unrepeated, departure.is_divided = bool(self._is_unrepeated[entry]), bool(self._is_divided[entry])
        departure.is_gradual = not (series.are_jumps[entry] or departure.is_unrepeated) and self._grows(entry)
        if departure.is_unrepeated or not self._pair.is_of_script:
            departure.generator = self._generator
        words = wording.explain(series, departure, self.comparison.names, self._factor)
        results = []
        for own in np.flatnonzero([each is pair for each in series.pairs]).tolist():
            results.append(_point(series, own, allowed)._replace(name=series.array(own).name, is_blamed=own == entry))
        self.comparison.difference = FirstDifference(words, pair.second.site.frame, pair.second.title, results=results)

    def _grows(self, entry: int) -> bool:
        return bool(self._series.shares[entry:].max() > 100 * self._series.shares[entry])

    def _last_agreed(self, entry: int, allowed: np.ndarray) -> Reduction | None:
        series = self._series
        agreeing: list[int] = np.flatnonzero((series.is_compared & (series.gaps <= allowed))[:entry]).tolist()
        for earlier in reversed(agreeing):
            if series.pairs[earlier] is not series.pairs[entry]:
                return series.pairs[earlier].second
        return None

    def _leave_open(self, allowed: np.ndarray) -> None:
        series, comparison = self._series, self.comparison
        is_open = (series.gaps > allowed) & (series.are_clear | (series.shares > _LEAST_CREEP))
        if is_open.any():
            since = series.pairs[int(np.argmax(series.gaps > allowed))].second.title
            comparison.loose_end = (
                f"from {since} on the runs drift apart by up to {percent(series.shares[is_open].max())}, and the "
                "evidence does not decide why"
            )
            if not self._pair.is_of_script:
                comparison.notes.append(
                    "No reduction makes a jump. The program may amplify rounding, or have a fault that creeps in. "
                    "`allranks diff SCRIPT` tells them apart, by a run that only rounds otherwise."
                )
        elif series.are_jumps.any():
            call = series.pairs[int(series.are_jumps.argmax())].second
            comparison.loose_end = f"the runs move apart in {call.title}, as does a run that only rounds otherwise"
        elif self._stopped_at:
            comparison.loose_end = (
                f"the runs leave a loop at different passes, as rounding may make them, before {self._stopped_at.title}"
                ". They agree until then, and were compared no further"
            )
        else:
            comparison.loose_end = self._shortfall()

    def _shortfall(self) -> str:
        """Why the agreement of the compared results says less than it seems to."""
        series, pairing = self._series, self._pairing
        if not (series.is_compared & series.are_reductions & ~series.is_noise).any():
            return "the runs have no reduction in common that can be compared"
        for first, second in pairing.uneven:
            if series.drifts[-1] <= _TIPPING_DRIFT or abs(first.number - second.number) > a_few_of(first.number):
                return f"the runs make unequally many calls of {second.line}"
        last = series.pairs[np.flatnonzero(series.is_compared)[-1]]
        for cell, compared, unpaired in zip((self._pair.first, self._cell), last, pairing.unpaired):
            for call in unpaired:
                if call.position > compared.position and reasons.may_be_outcome(cell, call):
                    return f"the runs were compared only up to {last.second.title}, and not in {call.line}"
        return ""

    def _agreement(self) -> str:
        series, names = self._series, self.comparison.names
        words = f"{counted(len(self.comparison.calls), 'MPI call')} on {names[0]} and {names[1]}"
        if self._factor == 1:
            words = counted(len(self.comparison.calls), "MPI call")
        if not series.shares.any():
            return f"{words}, with equal results"
        worst = int(series.shares.argmax())
        drift = f"{percent(series.shares[worst])} ({series.pairs[worst].second.title})"
        return f"{words}; rounding explains their drift of up to {drift}"

    def _notes(self) -> Iterator[str]:
        series = self._series
        self._left_out["their shapes differ between the runs"] += series.unlike
        self._left_out["they are zero but for rounding"] += self._calls_at(np.flatnonzero(series.is_noise))
        for reason, calls in self._left_out.items():
            if calls:
                yield f"Not compared, since {reason}: {_listed_lines(calls)}."
        if self._suspects:
            lines = _listed_lines(self._calls_at(self._suspects))
            yield f"These differ, which they may by right if they describe how the work is divided: {lines}."
        if self._is_divided.any():
            lines = _listed_lines(self._calls_at(np.flatnonzero(self._is_divided)))
            yield f"Compared after a division by the number of ranks, as the program makes one: {lines}."
        for first, second in self._pairing.uneven[:MOST_NOTES]:
            counts = f"{counted(first.number, 'time')} in the first run, and {second.number:,} in the second"
            yield f"The {second.line} is called {counts}."

    def _calls_at(self, entries: Sequence[int] | np.ndarray) -> list[Reduction]:
        return [self._series.pairs[entry].second for entry in entries]


def _listed_lines(calls: Sequence[Reduction]) -> str:
    return listed(list(dict.fromkeys(call.line for call in calls)))


def _worst_of_each_call(series: Series, allowed: np.ndarray) -> list[Point]:
    worst: dict[Reduction, int] = {}
    nearness = (series.gaps / allowed).tolist()
    for entry in np.flatnonzero(series.is_compared).tolist():
        call = series.pairs[entry].second
        if call not in worst or nearness[entry] > nearness[worst[call]]:
            worst[call] = entry
    return [_point(series, entry, allowed) for entry in worst.values()]


def _point(series: Series, entry: int, allowed: np.ndarray) -> Point:
    call, allowance = series.pairs[entry].second, min(allowed[entry] / series.magnitudes[entry], 2)
    return Point(call.title, call.site.frame, float(series.shares[entry]), float(allowance), series.array(entry).shape)
