"""What a seed decides, without ranks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allranks.rank.probes.delays import schedule
from allranks.rank.probes.delays.moments import Delayer
from allranks.rank.probes.delays.schedule import Moment, MomentSeries

seeds = st.integers(0, 2**70)
sizes = st.integers(1, 1024)


def hunt(first_seed):
    return [schedule.seed_of_run(first_seed, run) for run in range(20)]


def planned(seed, size, series, count):
    """The seconds by number, where each moment is on a line of its own: of this file, for want of another."""
    plan = schedule.DelaySchedule(seed, size)
    seconds = {number: plan.seconds(series, number, (__file__, number + 1)) for number in range(count)}
    return {number: each for number, each in seconds.items() if each}


def reached(first_seed, size, rank, series, count):
    own = (seed for seed in hunt(first_seed) if schedule.late_rank(seed, size) == rank)
    return {number for seed in own for number in planned(seed, size, series, count)}


class NotLooking:
    looking = False


@pytest.fixture
def slept(monkeypatch):
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    return seconds


@settings(max_examples=10, deadline=None)
@given(seeds, sizes)
def test_the_delays_stay_within_what_the_manual_states(seed, size):
    every_series = [MomentSeries(moment, is_first) for moment in Moment for is_first in (True, False)]
    seconds = [each for series in every_series for each in planned(seed, size, series, 4000).values()]
    assert all(0.2 <= each <= 0.4 for each in seconds)
    assert sum(seconds) <= schedule.TOTAL_SECONDS == 12


@given(seeds, sizes)
def test_no_two_ranks_share_a_hash_seed(seed, size):
    values = {schedule.hash_seed(seed, rank) for rank in range(size)}
    assert len(values) == size
    assert all(0 <= value < 2**32 for value in values)


def test_a_seed_means_the_same_in_every_process():
    """Users keep seeds in their bug reports."""
    assert schedule.hash_seed(7, 1) == 2868556428
    assert list(planned(7, 2, MomentSeries(Moment.CALL, False), 4000)) == [0, 9, 20, 269, 695]


@given(seeds, st.integers(1, 20))
def test_every_rank_is_late_in_its_turn(seed, size):
    assert {schedule.late_rank(each, size) for each in hunt(seed)[:size]} == set(range(size))


@pytest.mark.parametrize(
    ("size", "counts"),
    [(2, (23, 15, 13, 14)), (4, (13, 5, 13, 4)), (10, (8, 2, 4, 0))],
)
@settings(max_examples=10, deadline=None)
@given(seed=seeds)
def test_twenty_runs_reach_the_first_moments_of_every_rank_with_any_seed(size, counts, seed):
    kinds = [
        MomentSeries(Moment.FILE, True),
        MomentSeries(Moment.SEND, True),
        MomentSeries(Moment.CALL, True),
        MomentSeries(Moment.CALL, False),
    ]
    for rank in range(size):
        for series, count in zip(kinds, counts):
            assert reached(seed, size, rank, series, count) == set(range(count))


@pytest.mark.parametrize(("number", "width"), [(30, 50), (200, 300), (3000, 3000)])
def test_a_late_pass_of_a_loop_is_as_likely_as_the_others_of_its_range(number, width):
    plans = (schedule.DelaySchedule(seed, 2) for seed in range(0, 2 * width, 2))
    assert sum(plan.seconds(MomentSeries(Moment.CALL, False), number) > 0 for plan in plans) == 1


@given(seeds)
def test_a_file_that_was_left_behind_does_not_move_the_delay_of_a_later_line(seed):
    plan = schedule.DelaySchedule(seed, 2)
    assert len({plan.seconds(MomentSeries(Moment.FILE, True), number, (__file__, 1)) for number in range(8)}) == 1


@pytest.mark.parametrize("moment", [Moment.CALL, Moment.SEND, Moment.FILE])
def test_a_line_after_thousands_of_collectives_is_reached_within_two_turns(slept, moment):
    last_lines = set()
    for seed in hunt(5)[:4:2]:
        delays = Delayer(NotLooking(), seed, 2)
        for _ in range(5000):
            delays.communicated()
            delays.at(Moment.CALL, (("job.py", 3),))
        delays.communicated()
        delays.at(moment, (("job.py", 9),))
        last_lines.add(delays.made[-1].frame.line)
    assert last_lines == {3, 9}


def test_a_rank_that_does_not_communicate_falls_behind_by_half_a_second_at_most(slept):
    delays = Delayer(NotLooking(), 0, 2)
    for line in range(500):
        delays.at(Moment.FILE, (("job.py", line),))
    assert 0.45 <= sum(slept) <= 0.5
    assert slept == [delay.seconds for delay in delays.made]
