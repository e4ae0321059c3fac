"""When samples are taken, and which of them count as starved, on made-up clocks."""

import random

import pytest

from allranks.agent.sampling.pace import Pace
from allranks.agent.sampling.starvation import Starvation
from allranks.trace.entries.timing import Spent


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(random, "uniform", random.Random(0).uniform)


def times_of_samples(seconds, *, cost=50e-6, calls_from=0):
    pace, times, now = Pace(), [], 0.0
    while now < seconds:
        pause = pace.pause()
        now += pause
        times.append(now)
        pace.advance(pause, records=len(times) if now > calls_from else 0, is_compiling=False)
        pace.note_cost(cost)
    return times


def count_between(times, start, end):
    return sum(start <= time < end for time in times)


@pytest.mark.parametrize("calls_from", [0, 600])
def test_a_short_loop_gets_many_samples_however_long_the_start_up(calls_from):
    times = times_of_samples(calls_from + 4, calls_from=calls_from)
    assert count_between(times, calls_from, calls_from + 4) > 400


def test_the_first_sample_of_a_loop_does_not_stand_for_the_start_up():
    pace = Pace()
    assert pace.advance(60, records=0, is_compiling=False) == 60
    assert pace.advance(0.08, records=1, is_compiling=False) == pytest.approx(0.008)
    assert pace.advance(0.01, records=2, is_compiling=False) == 0.01


@pytest.mark.parametrize("cost", [50e-6, 300e-6, 5e-3])
def test_an_old_job_pays_a_small_share_whatever_a_sample_costs(cost):
    assert 0 < count_between(times_of_samples(300, cost=cost), 60, 300) * cost / 240 < 0.0012


@pytest.mark.parametrize("step", [0.004, 0.008, 0.016, 0.05, 0.1])
def test_samples_fall_evenly_over_a_periodic_step(step):
    phases = [time % step / step for time in times_of_samples(200)]
    for fifth in range(5):
        assert count_between(phases, fifth / 5, (fifth + 1) / 5) / len(phases) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9])
def test_starved_samples_add_up_to_the_kernels_total(share):
    starvation, starved = Starvation([]), 0
    for number in range(1000):
        starvation.update(ready_seconds=7 + share * 0.01 * number)
        starved += starvation.of_runnable_sample(0.01) is Spent.DESCHEDULED
    assert starved / 1000 == pytest.approx(share, abs=0.01)


def test_an_old_debt_is_not_laid_on_later_work():
    starvation = Starvation([])
    starvation.update(ready_seconds=0)
    for _ in range(300):
        starvation.update(ready_seconds=0.5)
    assert starvation.of_runnable_sample(0.01) is None
