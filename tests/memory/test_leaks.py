"""Which series of memory get a note, and what it says. They are made up, and pass through the trace's own thinning."""

import math
import random

import msgspec
import pytest

from allranks.diagnosis.memory.growth import steady_growth
from allranks.diagnosis.verdict import diagnose
from allranks.trace.entries.base import Frame
from allranks.trace.entries.memory import DeviceMemory, Gain, LimitOf, MemoryGains
from allranks.trace.records import State
from tests.made_up import EPOCH, Job, memory_samples

MB, BASE, WEEK = 1e6, 400e6, 7 * 86_400
LOAD, STEP = Frame("train.py", 8, "<module>", "    raw = load()"), Frame("train.py", 9, "<module>", "    step(raw)")
SEEDS = range(8)


def noisy(shape, seed):
    """Give a shape, which takes the share of the run that has passed, a length, a size, a start-up and temporaries."""
    draw = random.Random(seed)
    seconds, size = 10 ** draw.uniform(0.3, 2.4), draw.uniform(400, 3000) * MB
    temporary = draw.uniform(0, 0.1) * size

    def level(time):
        start_up = BASE * min(1, 0.1 + 30 * time / seconds)
        return start_up + size * shape(time / seconds) + draw.uniform(0, 4) * MB + temporary * (draw.random() < 0.3)

    return memory_samples(level, seconds, calls_per_second=40), size / seconds


HEALTHY = {
    "level": lambda x: 0,
    "a cache that fills": lambda x: min(x, 0.6),
    "a cache that has only just filled": lambda x: min(x, 0.75),
    "a cache that fills late": lambda x: min(max(x - 0.4, 0), 0.35),
    "a cache of random entries": lambda x: 1 - math.exp(-3 * x),
    "a warm-up": lambda x: min(10 * x, 1),
    "a sawtooth": lambda x: x * 6.9 % 1,
    "a sawtooth that ends in its second tooth": lambda x: x * 1.95 % 1,
    "evaluations that collect their results": lambda x: max(0, x * 3 % 1.01 - 0.6),
    "one large allocation": lambda x: x > 0.5,
    "one at the very end": lambda x: x > 0.97,
    "three of them": lambda x: (x > 0.3) + (x > 0.6) + (x > 0.9),
    "a checkpoint that is gathered at the end": lambda x: max(0, 12 * x - 11),
}
LEAKS = {
    "steady": lambda x: x,
    "after a cache has filled": lambda x: min(8 * x, 1) + x,
    "from the middle on": lambda x: max(0, x - 0.5),
    "in stairs": lambda x: math.floor(14 * x) / 14,
    "under a sawtooth": lambda x: x + 0.3 * (x * 17.5 % 1),
    "with one large allocation": lambda x: x + 2 * (x > 0.45),
    "after a peak at the start": lambda x: x + 3 * (0.01 < x < 0.05),
    "freed at the very end": lambda x: x * (x < 0.998),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_shape_is_no_growth(name):
    assert [seed for seed in SEEDS if steady_growth(noisy(HEALTHY[name], seed)[0])] == []


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_found_with_its_rate(name):
    for seed in SEEDS:
        samples, rate = noisy(LEAKS[name], seed)
        growth = steady_growth(samples)
        assert growth, seed
        assert growth.per_second == pytest.approx(rate, rel=0.4 if "sawtooth" in name else 0.15), seed


@pytest.mark.parametrize(
    ("name", "seed"), [*(("a cache that has only just filled", seed) for seed in (12, 19, 80)), ("a sawtooth", 49)]
)
def test_sparse_samples_and_temporaries_do_not_make_growth_of_a_healthy_shape(name, seed):
    assert not steady_growth(noisy(HEALTHY[name], seed)[0])


def test_a_data_set_that_comes_in_many_calls_before_a_loop_of_few_is_no_growth():
    def calls(sample):
        seconds = (sample.time - EPOCH) / 1e9
        return int(200 * min(seconds, 5) + max(0, seconds - 5))

    samples = memory_samples(lambda t: BASE + 400 * MB * min(t, 5), 40)
    assert not steady_growth([msgspec.structs.replace(sample, calls=calls(sample)) for sample in samples])


def test_a_cache_that_fills_in_half_of_a_short_cell_is_no_growth():
    for seconds in (0.6, 1, 1.5, 2):
        samples = memory_samples(lambda t, end=seconds: BASE * (1 + min(t / end, 0.5)), seconds, calls_per_second=40)
        assert not steady_growth(samples), seconds


def test_without_calls_only_long_growth_or_a_limit_tells_a_leak_from_loading():
    def growth(seconds, **limits):
        return steady_growth(memory_samples(lambda t: BASE + 4e9 * t / seconds, seconds, calls_per_second=0, **limits))

    assert not growth(1200, limit=16e9)
    assert growth(7200, limit=16e9)
    assert growth(60, limit=4.5e9)
    assert not growth(60, limit=1000e9, of=LimitOf.MACHINE, others=lambda time: 920e9)


def test_a_week_leaves_few_samples_and_still_shows_a_leak_of_its_last_hours():
    assert len(memory_samples(lambda t: BASE + 1e9 * (t % 3600 / 3600), WEEK)) < 400
    samples = memory_samples(lambda t: BASE + max(0, t - WEEK + 7200) * MB, WEEK)
    assert len(samples) < 400
    assert steady_growth(samples).per_second == pytest.approx(MB, rel=0.1)


@pytest.mark.parametrize(
    ("seconds", "per_second", "is_urgent"),
    [(10, 50 * MB, False), (10, 600 * MB, True), (60, 10 * MB, True), (600, MB, False), (3600, MB, True)],
)
def test_growth_is_urgent_once_it_has_taken_much_of_the_room_or_its_limit_is_near(seconds, per_second, is_urgent):
    [leak] = diagnose(training([per_second], seconds).cell()).evidence.leaks
    assert leak.is_urgent == is_urgent


def training(rates, seconds=60, **limits):
    """Ranks on one host that grow at these rates, over ten launches a second."""
    job = Job(len(rates))
    for number in range(1, 21):
        start = EPOCH + int((seconds - 5 + number / 10) * 1e9)
        job.launch(job.all, device=number, start=start, end=start + 1000)
    for rank, rate in enumerate(rates):

        def others(time, rate=rate):
            return (len(rates) - 1) * BASE + (sum(rates) - rate) * time

        samples = memory_samples(lambda time, rate=rate: BASE + rate * time, seconds, others=others, **limits)
        job.set([rank], host_memory=samples)
    return job


def gains(*pairs, since=10, until=12, on_device=False):
    return MemoryGains(
        EPOCH + int(until * 1e9), EPOCH + int(since * 1e9), tuple(Gain(*each) for each in pairs), on_device
    )


def notes(job):
    return [note for note in diagnose(job.cell()).notes if "memory" in note]


def test_the_note_gives_the_rank_the_rate_the_peers_the_limit_and_the_line():
    job = training([0, 20 * MB, 0]).set([1], memory_gains=[gains((LOAD, 30_000_000), (None, 10_000_000))])
    [note] = notes(job)
    rate, *others = note.splitlines()
    assert rate.startswith("The memory of rank 1 grows steadily, by 2.0 MB a launch of step, or 20.")
    assert others[:2] == [
        "  In use: 1.6 GB on rank 1; 400.0 MB on ranks 0,2. "
        "At this rate, the control group of ranks 0-2 reaches its limit of 16.0 GB in 11 min.",
        "  It grows at train.py:8  raw = load()",
    ]


@pytest.mark.parametrize("of", [LimitOf.GROUP, LimitOf.JOB, LimitOf.MACHINE])
def test_ranks_that_leak_alike_share_one_note_and_fill_their_limit_together(of):
    job = training([20 * MB] * 4, of=of)
    [note] = notes(job)
    assert note.startswith("The memory of each of ranks 0-3 grows steadily, by 2.0 MB a launch")
    left = (16e9 - 4 * (BASE + 60 * 20 * MB)) / (4 * 20 * MB)
    assert [leak.seconds_left for leak in diagnose(job.cell()).evidence.leaks] == [pytest.approx(left, rel=0.03)] * 4


def test_many_slow_leaks_under_one_limit_are_urgent_together():
    assert diagnose(training([2 * MB] * 16, of=LimitOf.JOB).cell()).evidence.leaks[0].is_urgent
    assert not diagnose(training([2 * MB], of=LimitOf.JOB).cell()).evidence.leaks[0].is_urgent


def test_ranks_of_other_hosts_have_limits_of_their_own():
    cell = training([20 * MB] * 2, of=LimitOf.JOB).cell()
    cell.ranks[1].host = "node-b"
    for leak in diagnose(cell).evidence.leaks:
        assert leak.limit.ranks == (leak.rank,)
        assert leak.seconds_left == pytest.approx(720, rel=0.03)


def test_growth_that_is_small_or_far_from_any_limit_gets_no_note():
    assert notes(training([0, 0.5 * MB])) == []
    assert notes(training([0, 0.002 * MB], seconds=86_400)) == []
    assert notes(training([0, 0.05 * MB], seconds=86_400))


def test_launches_that_pile_up_are_no_leak():
    late = EPOCH + 50 * 10**9
    ahead = training([20 * MB] * 2)
    for _ in range(20):
        ahead.launch(ahead.all, start=late, end=0, state=State.PENDING)
    assert notes(ahead) == []


@pytest.mark.parametrize(("compiles", "is_told"), [(range(5, 600, 60), False), (range(480, 500), True)])
def test_compiling_explains_growth_only_if_it_goes_on_throughout(compiles, is_told):
    job = Job(1).set([0], host_memory=memory_samples(lambda t: BASE + 20 * MB * t, 60))
    for number in range(600):
        start = EPOCH + number * 10**8
        job.launch(job.all, device=number + 1, start=start, end=start + 1000)
        if number in compiles:
            job.compile(job.all, start=start + 2000, end=start + 3000)
    assert bool(notes(job)) == is_told


@pytest.mark.parametrize(
    ("found", "site"),
    [
        ([gains((LOAD, 50), (STEP, 45))], None),
        ([gains((LOAD, 5), (None, 95))], None),
        ([gains((LOAD, 50), since=10, until=10.2)], None),
        ([gains((STEP, 500), until=11), gains((LOAD, 50))], LOAD),
        ([gains((STEP, 500), (LOAD, 50)), gains((STEP, -500), (LOAD, 50), since=12, until=14)], LOAD),
        ([gains((STEP, 500), on_device=True)], None),
    ],
)
def test_a_line_is_named_only_if_it_has_kept_most_over_several_steps(found, site):
    [leak] = diagnose(training([0, 20 * MB]).set([1], memory_gains=found).cell()).evidence.leaks
    assert leak.site == site


def test_each_rank_has_its_devices_limit_to_itself():
    job = training([0, 0])
    samples = memory_samples(lambda t: 1e9 + 100 * MB * t, 60, kind=DeviceMemory, of=LimitOf.DEVICE)
    [note] = notes(job.set(job.all, device_memory=samples))
    assert note.startswith("The device memory of each of ranks 0-1 grows steadily, by 10.0 MB a launch")
    assert "the device of rank 0 reaches its limit of 16.0 GB in 9" in note


# The last figures


def finding(job):
    return diagnose(job.cell()).findings[0]


@pytest.mark.parametrize("how", ["killed by SIGKILL", ""])
def test_a_kill_at_the_limit_is_blamed_on_memory_and_a_leak_changes_the_advice(how):
    found = finding(training([0, 20 * MB], limit=2.02e9).dies([1], how))
    assert found.details[0] == (
        "Last use of memory: 1.6 GB on rank 1; 400.0 MB on rank 0. "
        "The control group of ranks 0-1 had 2.0 GB in use, of 2.0 GB. So it was probably killed for lack of memory."
    )
    assert found.advice.startswith("The memory of rank 1 grew steadily")
    assert finding(training([0, 0], limit=0.82e9).dies([1], how)).advice.startswith("Give the job more memory")


def test_a_leak_that_had_come_near_the_limit_has_probably_reached_it():
    assert "probably killed for lack of memory" in finding(training([0, 20 * MB], limit=2.15e9).dies([1])).details[0]


def test_the_victim_of_a_peers_leak_is_not_told_to_ask_for_more():
    assert finding(training([0, 20 * MB], limit=2.02e9).dies([0])).advice.startswith("The memory of rank 1 grew")


def test_a_kill_of_a_job_that_has_long_been_near_its_limit_is_not_put_down_to_that():
    found = finding(training([0, 0], limit=0.87e9).dies([1]))
    assert found.details[0].endswith("of 870.0 MB. Lack of memory may be the cause.")
    assert "sacct or dmesg" in found.advice


@pytest.mark.parametrize(
    ("level", "calls_per_second"),
    [(lambda t: BASE + 260 * MB * t, 0), (lambda t: BASE + 2 * MB * t + 15.4e9 * (t > 59.9), 10)],
    ids=["loading", "a small leak, and one large allocation"],
)
def test_more_memory_is_advised_where_no_leak_has_filled_it(level, calls_per_second):
    samples = memory_samples(level, 60, calls_per_second=calls_per_second)
    assert finding(training([0]).set([0], host_memory=samples).dies([0])).advice.startswith("Give the job more memory")


def test_a_kill_far_below_the_limit_shows_the_figures_and_blames_nothing_on_them():
    found = finding(training([0, 20 * MB]).dies([1]))
    assert found.details[0].endswith("had 2.0 GB in use, of 16.0 GB. That is far below the limit.")
    assert "memory" not in found.advice


def test_slurms_limit_is_not_called_far_while_ranks_that_may_share_it_are_unseen():
    cell = training([0, 0], of=LimitOf.JOB).dies([1]).cell()
    del cell.ranks[0]
    assert diagnose(cell).findings[0].details[0].endswith("had 400.0 MB in use, of 16.0 GB.")


def test_other_signals_and_other_errors_get_no_figures():
    for job in (training([0, 0], limit=0.82e9).dies([1], "killed by SIGSEGV"), training([0, 0]).raises([1])):
        assert "memory" not in " ".join([*finding(job).details, finding(job).advice])


def test_an_allocation_that_fails_shows_the_figures_of_the_memory_that_it_asked():
    job = training([0, 0])
    for rank, used in enumerate([3e9, 15e9]):
        samples = memory_samples(lambda t, used=used: used, 60, kind=DeviceMemory, of=LimitOf.DEVICE)
        job.set([rank], device_memory=samples)
    assert (
        "Last use of device memory: 15.0 GB on rank 1; 3.0 GB on rank 0. "
        "The device of rank 1 had 15.0 GB in use, of 16.0 GB."
    ) in finding(job.raises([1], "JaxRuntimeError", "RESOURCE_EXHAUSTED: Out of memory")).details
    assert "Last use of memory: 400.0 MB on rank 1" in " ".join(finding(job.raises([1], "MemoryError")).details)


@pytest.mark.parametrize(("limit", "is_blamed"), [(0.82e9, True), (16e9, False)])
def test_a_recorded_trace_that_just_stops_is_put_down_to_memory_only_at_a_limit(limit, is_blamed):
    job = training([0, 0], limit=limit)
    job.options["recorded"] = True
    assert any("may have been killed for lack of memory" in note for note in notes(job)) == is_blamed
