"""Sum up one cell of one rank, from blocks of its records. Neither the work for a block nor the sums grow with time."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from allranks.trace.cell import Events
from allranks.trace.entries.timing import Gaps, Timing
from allranks.trace.reading.rings import select
from allranks.trace.records import Flag, Kind, stack_of
from allranks.trace.tables import Tables
from allranks.trace.timing.devices import DeviceCpu
from allranks.trace.timing.histograms import MOST_PAIRS, Histograms, typical_length
from allranks.trace.timing.periods import PeriodSums
from allranks.trace.timing.profile import Profile, SpotSample
from allranks.trace.timing.rounds import MOST_CALLS, RoundCutter, Rounds
from allranks.trace.timing.steady import SteadyRun

_LEAST_CALLS = 3
_MOST_GAPS, _MOST_KEYS = 6, 64  # that are stored
_MOST_STACKS = 10_000
_MOST_SAMPLES = 20_000  # whose rounds have not ended
_AT_BEST = 0.005  # the quantile of a call's waits in which it waited for nobody
_ASYNCHRONOUS = Flag.LAUNCH | Flag.IN_PROGRAM


class TimingSums:
    """`tables` must know the ids of the records that are added. A sample must be added before its round's record."""

    def __init__(self, cell: int, rank: int, tables: Tables) -> None:
        self._cell = cell
        self._cutter, self._steady = RoundCutter(rank, tables), SteadyRun()
        self._gaps, self._waits = Histograms(), Histograms()
        self._profile, self._periods = Profile(), PeriodSums()
        self._pairs = [(0, 0)]  # the numbers of the calls around a gap; the first stands for all that find no room
        self._pair_numbers = np.zeros(MOST_CALLS * MOST_CALLS, np.int16)
        self.devices = DeviceCpu()
        self._samples: list[SpotSample] = []
        self._compiled: set[tuple[int, int]] = set()  # the stacks that have traced or compiled, and which of the two
        self._excuses: list[tuple[int, int]] = []
        self.began = self.ended = 0
        self._excused = self._in_programs = self._asynchronous = self._queued = self._as_root = 0.0
        self._missed_gaps = self._missed_waits = 0.0
        self._first_early = 0  # the start of the first launch that was queued before the steady run began
        self._head_start = 0.0  # the seconds in which the host queued those
        self._has_tested = False

    def excuse(self, start: int, stop: int) -> None:
        """Count the round that takes up most of this time, or holds this moment, as no longer than is usual."""
        self._excuses.append((start, stop))

    def add_samples(self, samples: Iterable[SpotSample]) -> None:
        self._samples += samples
        if len(self._samples) > _MOST_SAMPLES:
            pairs = zip(self._samples[::2], self._samples[1::2])
            self._samples = [first._replace(seconds=first.seconds + second.seconds) for first, second in pairs]

    def add(self, events: Events, *, follows_loss: bool = False) -> Rounds | None:
        """Add the records that are done, and return their steady rounds. With `follows_loss`, some were missed."""
        self._excuse_first_compilations(events)
        latest_end = self._cutter.latest_end
        if follows_loss:
            self._cutter.skip()
        rounds = self._cutter.cut(events)
        if rounds is None:
            return None
        missed = (int(rounds.began[0]) - latest_end) / 1e9
        rounds = self._steady.pick(rounds)
        if len(rounds):
            self._add_steady(rounds, missed if latest_end else 0.0)
        self.devices.settle(self.began, self.ended, self._cutter.latest_end)
        self._forget_past()
        return rounds

    def _excuse_first_compilations(self, events: Events) -> None:
        kinds = events["kind"]
        stages = select(events, (kinds == Kind.COMPILE) | (kinds == Kind.TRACE))
        for site, kind, start, end in stages[["site", "kind", "start", "end"]].tolist():
            key = stack_of(site), kind
            if key not in self._compiled and len(self._compiled) < _MOST_STACKS:
                self._compiled.add(key)
                self.excuse(start, max(start, end))

    def _add_steady(self, rounds: Rounds, missed: float) -> None:
        self.began = self.began or int(rounds.began[0])
        self.ended = max(self.ended, int(rounds.ended[-1]))
        pairs, is_excused = self._number_pairs(rounds), self._are_excused(rounds)
        gaps, waits = rounds.gaps, rounds.waits
        self._add_lengths(self._gaps, pairs, gaps, is_excused)
        self._add_lengths(self._waits, pairs, waits, is_excused)
        self._periods.add(rounds.ended - self.began, gaps, waits)

        self._add_launches(rounds, waits)
        self._as_root += waits[rounds.is_root].sum()
        self._has_tested |= bool((rounds.flags & Flag.TESTED).any())

        is_pause = gaps > self._gaps.pause_limits()[pairs]
        self._add_to_profile(rounds, is_excused, is_pause)
        if missed > 0:  # only calls in quick succession are missed, so there was no long pause among them
            gap_seconds, wait_seconds = gaps[~is_pause].sum(), waits[~is_pause].sum()
            in_gaps = gap_seconds / max(gap_seconds + wait_seconds, 1e-9)
            self._missed_gaps += missed * in_gaps
            self._missed_waits += missed * (1 - in_gaps)

    def _add_launches(self, rounds: Rounds, waits: np.ndarray) -> None:
        """Add the waits that need not block the thread: in programs, and before a call that is made during one."""
        is_asynchronous = rounds.flags & _ASYNCHRONOUS > 0
        is_during = ~is_asynchronous & (rounds.called > rounds.arrived)
        if not (is_asynchronous.any() or is_during.any()):
            return
        is_launch = rounds.flags & Flag.LAUNCH > 0
        before_calls = np.minimum((rounds.called - rounds.arrived)[is_during] / 1e9, waits[is_during]).sum()
        self._asynchronous += waits[is_asynchronous].sum() + before_calls
        self._in_programs += waits[is_launch].sum() + before_calls
        self._queued += waits[is_launch & (rounds.called < rounds.began)].sum() + before_calls
        early = rounds.called[is_launch & (rounds.called < self.began)]
        if len(early):
            self._first_early = self._first_early or int(early[0])
            self._head_start = (int(early[-1]) - self._first_early) / 1e9

    def _number_pairs(self, rounds: Rounds) -> np.ndarray:
        codes = rounds.previous.astype(np.intp) * MOST_CALLS + rounds.call
        pairs = self._pair_numbers[codes]
        if pairs.all() or len(self._pairs) == MOST_PAIRS:
            return np.asarray(pairs)
        for code in np.unique(codes[pairs == 0]).tolist()[: MOST_PAIRS - len(self._pairs)]:
            self._pair_numbers[code] = len(self._pairs)
            self._pairs.append(divmod(code, MOST_CALLS))
        return np.asarray(self._pair_numbers[codes])

    def _are_excused(self, rounds: Rounds) -> np.ndarray:
        is_excused = np.zeros(len(rounds), bool)
        rows = rounds.rows_at(np.array([(start + stop) // 2 for start, stop in self._excuses], np.int64))
        for row, (start, stop) in zip(rows, self._excuses):
            if row >= 0 and 2 * (rounds.ended[row] - rounds.began[row]) >= stop - start:
                is_excused[row] = True
        return is_excused

    def _add_lengths(self, into: Histograms, pairs: np.ndarray, seconds: np.ndarray, is_excused: np.ndarray) -> None:
        """Add gaps or waits. Those that are excused are shortened, also in `seconds`."""
        rows = len(self._pairs)
        if not is_excused.any():
            into.add(pairs, seconds, rows)
            return
        into.add(pairs[~is_excused], seconds[~is_excused], rows)
        shortened = np.minimum(seconds[is_excused], into.usual()[pairs[is_excused]])
        self._excused += (seconds[is_excused] - shortened).sum()
        seconds[is_excused] = shortened
        into.add(pairs[is_excused], shortened, rows)

    def _add_to_profile(self, rounds: Rounds, is_excused: np.ndarray, is_pause: np.ndarray) -> None:
        rows = rounds.rows_at(np.array([sample.time for sample in self._samples], np.int64))
        for row, sample in zip(rows.tolist(), self._samples):
            if row < 0 or is_excused[row]:
                continue
            if sample.time < rounds.arrived[row]:
                self._profile.add_in_gap(sample, is_pause=is_pause[row])
            elif rounds.flags[row] & _ASYNCHRONOUS or sample.time < rounds.called[row]:
                self._profile.add_in_flight(sample)

    def _forget_past(self) -> None:
        """Keep only the samples and excuses of rounds that are still to be added."""
        times = [sample.time for sample in self._samples]
        self._samples = [sample for sample, is_open in zip(self._samples, self._are_open(times)) if is_open]
        times = [(start + stop) // 2 for start, stop in self._excuses]
        self._excuses = [excuse for excuse, is_open in zip(self._excuses, self._are_open(times)) if is_open]

    def _are_open(self, times: list[int]) -> np.ndarray:
        moments = np.array(times, np.int64)
        is_open = moments > self._cutter.latest_end
        if self._steady.undecided:
            is_open |= self._steady.undecided.rows_at(moments) >= 0
        return is_open

    def timing(self, *, has_cpu_devices: bool = False, cores: str = "") -> Timing | None:
        """The sums so far, or None if there is no steady run."""
        calls = int(self._gaps.counts.sum())
        if calls < _LEAST_CALLS:
            return None
        in_gaps = self._gaps.seconds.sum() + self._missed_gaps
        polled = in_gaps * self._profile.polling.value
        own, waited = in_gaps - polled, self._waits.seconds.sum() + self._missed_waits + polled
        ahead = self._seconds_ahead()
        inline = self._in_programs * self._profile.inline.value
        device_cpu = None
        if has_cpu_devices and (in_threads := self.devices.seconds_in(own + waited)) is not None:
            device_cpu = _rounded(in_threads + inline)

        limits = self._gaps.pause_limits()
        pauses, counts = self._gaps.excess(self._gaps.usual(), limits)
        pause = typical_length(pauses, counts)
        at_best = self._waits.quantile(_AT_BEST)
        stalls, stall_counts = self._waits.excess(at_best, at_best + pause / 2)
        repeated = self._steady.repeated_calls[:_MOST_KEYS]
        return Timing(
            cell=self._cell,
            began=self.began,
            ended=self.ended,
            calls=calls,
            own=_rounded(own),
            waited=_rounded(waited),
            excused=_rounded(self._excused),
            in_programs=_rounded(self._in_programs),
            ahead=_rounded(ahead),
            as_root=_rounded(self._as_root),
            device_cpu=device_cpu,
            spread=_rounded(self._gaps.spread(limits)),
            paused=_rounded(pauses @ counts),
            pause=_rounded(pause),
            stalled=_rounded(stalls @ stall_counts),
            cores=cores,
            may_have_polled=self._has_tested and not self._profile.has_lines,
            keys=tuple(self._cutter.calls[call].key for call in repeated),
            groups=tuple(sorted({self._cutter.groups[call] for call in repeated})),
            gaps=self._largest_gaps(at_best),
            sampled=self._profile.sampled(float(own + max(0.0, ahead - inline))),
            periods=self._periods.periods(),
        )

    def _seconds_ahead(self) -> float:
        """The host's work that lay in no gap. Without samples, it may have worked whenever it had launches queued."""
        if not self._profile.has_lines:
            return self._queued
        return min(self._asynchronous * self._profile.ahead.value + self._head_start, self._asynchronous)

    def _largest_gaps(self, at_best: np.ndarray) -> tuple[Gaps, ...]:
        calls, waited, usual = self._cutter.calls, self._waits.seconds.sum(axis=1), self._gaps.usual()
        seconds = self._gaps.seconds.sum(axis=1) + waited
        largest = []
        for pair in np.argsort(-seconds, kind="stable")[:_MOST_GAPS]:
            after, before = self._pairs[pair]
            if lengths := self._gaps.lengths(pair):
                figures = map(_rounded, (waited[pair], at_best[pair], usual[pair]))
                largest.append(Gaps(calls[after], calls[before], lengths, *figures))
        return tuple(largest)


def _rounded(seconds: float) -> float:
    return max(0.0, round(float(seconds), 6))
