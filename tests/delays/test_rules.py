"""Who held a job up, on made-up clocks."""

import random

import msgspec
import pytest

from allranks.diagnosis.delays.judgement import delays_of, judge_timings
from allranks.diagnosis.delays.timeline import lost_intervals, step_times
from allranks.diagnosis.delays.wording import note_on
from allranks.diagnosis.verdict import diagnose
from allranks.report import Report, as_json
from allranks.trace.entries.timing import Spent
from allranks.trace.timing.stored import pack_timing
from tests.delays.simulation import Broadcast, Compile, Launch, Read, Receive, Reduce, Send, Simulation, Work

STEPS = 50


def loop(extra=lambda rank, step: 0, spent=Spent.WAITING, steps=STEPS, meet=Reduce):
    """Each step has equal work on line 1, and the extra seconds on line 8."""

    def program(rank):
        for step in range(steps):
            yield Work(0.1)
            yield Work(extra(rank, step), 8, spent)
            yield meet()

    return program


def notable(size, program, **options):
    delays = delays_of(Simulation(size, program).cell(**options))
    return [holdup for holdup in delays.holdups if holdup.is_notable]


def gain(size, program, without):
    return Simulation(size, program).seconds - Simulation(size, without).seconds


def blamed(holdup):
    spot = holdup.losses[0].spot
    return sorted(holdup.ranks), spot.frame.line, spot.spent


def every_fifth(rank, step):
    return 0.2 * (rank == 1 and step % 5 == 4)


# What is said


def test_the_note_has_the_rank_its_host_the_time_the_steps_the_line_and_the_reason():
    assert diagnose(Simulation(4, loop(every_fifth)).cell()).notes == (
        "rank 1 (node-0) held the job up for 2.0 s of 6.9 s, in 10 of 50 steps, most of all at train.py:8\n"
        "  2.0 s  f8  train.py:8  work8()  waiting, not computing",
    )


def test_a_trace_without_samples_gives_the_two_calls():
    def program(rank):
        for step in range(STEPS):
            yield Work(0.1)
            yield Reduce(20)
            yield Work(every_fifth(rank, step))
            yield Reduce(30)

    cell = Simulation(2, program).cell(has_sums=False)
    [note] = diagnose(cell).notes
    assert note.startswith("rank 1 held the job up for 2.0 s of 6.9 s, in 10 of 50 steps\n")
    assert note.endswith("2.0 s  between Allreduce at train.py:20 and Allreduce at train.py:30")
    assert "Lines and reasons were not measured" in delays_of(cell).unmeasured[0]


def test_no_line_is_named_if_the_peer_has_no_samples_to_compare_with():
    cell = Simulation(2, loop(every_fifth)).cell()
    cell.ranks[0].timing = None
    [note] = diagnose(cell).notes
    assert note.endswith("2.0 s  between one Allreduce at train.py:20 and the next")


def test_microseconds_make_no_row():
    assert delays_of(Simulation(2, lambda rank: [Work(2e-5 * (1 + rank)), Reduce()] * 9).cell()).holdups == ()


def test_the_report_has_the_table_also_of_a_delay_that_is_too_small_for_a_note():
    cell = Simulation(2, loop(lambda rank, step: 0.003 * rank)).cell()
    report = Report(cell, diagnose(cell))
    [row] = report.delays.to_dict("records")
    seconds, share = pytest.approx(0.15, rel=0.05), pytest.approx(0.03, rel=0.05)
    assert row == {"rank": 1, "seconds": seconds, "share": share, "reason": "waiting", "site": "train.py:8"}
    assert as_json(report)["delays"] == [
        {**row, "seconds": seconds, "share": share, "site": {"file": "train.py", "line": 8}}
    ]
    assert report.notes == []


def test_the_intervals_and_the_step_times_show_the_same_loss():
    cell = Simulation(2, loop(every_fifth)).cell()
    delays = delays_of(cell)
    intervals = lost_intervals(cell, delays, 1)
    assert (intervals[:, 1] - intervals[:, 0]).tolist() == pytest.approx([2e8] * 10, rel=0.01)
    assert len(lost_intervals(cell, delays, 0)) == 0
    late, peer = step_times(delays.timings[1]), step_times(delays.timings[0])
    assert late.own.max() >= 0.2 > peer.own.max()
    assert late.seconds.mean() == pytest.approx(peer.seconds.mean(), rel=0.1)


# Who, and by how much


@pytest.mark.parametrize("seed", range(24))
def test_a_planted_delay_gets_its_rank_line_and_reason_and_the_time_that_the_job_would_gain(seed):
    chance = random.Random(seed)
    size, share, period = chance.randint(2, 4), chance.uniform(0.08, 0.5), chance.choice([1, 1, 3, 10])
    late, spent = chance.randrange(size), chance.choice([Spent.WAITING, Spent.COMPUTING, Spent.COLLECTING])
    meetings = chance.choice(["reduce", "halo", "launch"])

    def planted(seconds):
        def program(rank):
            noise = random.Random(f"{seed} {rank}")
            yield Work(noise.uniform(0, 5), 3)
            for step in range(61):
                yield Work(noise.gauss(0.1, 0.001))
                yield Work(seconds * (rank == late and step % period == period - 1), 8, spent)
                neighbours = [other for other in (rank - 1, rank + 1) if 0 <= other < size]
                if meetings == "halo":
                    yield from (Send(other, 21 + (other > rank)) for other in neighbours)
                    yield from (Receive(other, 31 + (other > rank)) for other in neighbours)
                yield from {"reduce": [Reduce()], "halo": [], "launch": [Launch(0.01), Read()]}[meetings]

        return program

    program = planted(0.11 * period * share / (1 - share))
    [holdup] = notable(size, program)
    assert blamed(holdup) == ([late], 8, spent)
    assert holdup.seconds == pytest.approx(gain(size, program, planted(0)), rel=0.2)
    assert notable(size, planted(0)) == []


def test_the_place_is_where_the_late_rank_spent_more_and_not_most():
    def program(rank):
        for _ in range(STEPS):
            yield Work(0.12 if rank else 0.04, 8)
            yield Work(0.3, 9)
            yield Reduce()

    [holdup] = notable(2, program)
    assert [loss.spot.frame.line for loss in holdup.losses] == [8]
    assert holdup.late_steps == STEPS


@pytest.mark.parametrize("size", [2, 3, 6])
@pytest.mark.parametrize("polls", [False, True])
def test_a_delay_that_travels_along_a_chain_belongs_to_its_start(size, polls):
    def program(rank):
        for _ in range(STEPS):
            yield Work(0.1 if rank == size - 1 else 0.01, 8)
            if rank < size - 1:
                yield Receive(rank + 1, polls=polls)
            if rank > 0:
                yield Send(rank - 1, is_synchronous=not polls)

    [holdup] = notable(size, program)
    assert blamed(holdup) == ([size - 1], 8, Spent.WAITING)
    assert holdup.seconds == pytest.approx(0.09 * STEPS, rel=0.1)


def test_two_equally_slow_ranks_of_four_hold_the_job_up_together():
    [holdup] = notable(4, loop(lambda rank, step: 0.05 * (rank in (1, 3))))
    assert holdup.ranks == pytest.approx({1: 1.25, 3: 1.25}, rel=0.05)


@pytest.mark.parametrize(("size", "line"), [(3, 8), (4, 8), (4, 1)])
def test_all_ranks_but_one_may_be_slow(size, line):
    [holdup] = notable(size, lambda rank: [Work(0.06), Work(0.08 * (rank > 0), line), Reduce()] * STEPS)
    assert blamed(holdup) == (list(range(1, size)), line, Spent.WAITING)
    assert holdup.seconds == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("shared", [lambda step: 2 * (step % 10 == 9), lambda step: step * 7 % 19 / 50])
def test_what_all_ranks_do_in_some_steps_hides_no_rank_that_is_slow_in_each(shared):
    def program(rank):
        for step in range(STEPS):
            yield from (Work(0.02 + shared(step)), Work(0.03 * rank, 8), Reduce())

    [holdup] = notable(2, program)
    assert (blamed(holdup), holdup.late_steps) == (([1], 8, Spent.WAITING), STEPS)


@pytest.mark.parametrize("seconds", [0.5, 2])
def test_a_checkpoint_on_one_rank_is_counted_in_the_steps_of_the_whole_loop(seconds):
    def program(rank):
        for step in range(STEPS):
            yield from (Work(0.1), Reduce())
            if step % 10 == 5:
                yield from (Work(seconds * (rank == 0), 8), Reduce(30))

    [holdup] = notable(2, program)
    assert (blamed(holdup), holdup.late_steps, holdup.steps) == (([0], 8, Spent.WAITING), 5, STEPS)


@pytest.mark.parametrize("late", [0, 1])
def test_a_broadcast_whose_root_never_waits(late):
    [holdup] = notable(3, loop(lambda rank, step: 0.05 * (rank == late), meet=lambda: Broadcast(0)))
    assert (blamed(holdup), holdup.seconds) == (([late], 8, Spent.WAITING), pytest.approx(2.5, rel=0.05))


def test_a_root_that_reads_for_all_hides_no_slow_rank():
    def program(rank):
        return [Work(0.05 * (rank == 0), 3), Broadcast(0), Work(0.1), Work(0.04 * rank, 8), Reduce(root=0)] * STEPS

    reading, slow = notable(2, program)
    assert (blamed(reading)[:2], blamed(slow)[:2]) == (([0], 3), ([1], 8))
    assert (reading.seconds, slow.seconds) == pytest.approx((2.5, 2), rel=0.05)


def test_ranks_with_different_work_are_said_not_to_be_compared():
    delays = delays_of(Simulation(2, serves_tasks).cell())
    assert delays.unmeasured[0].startswith("The pace was set by rank 1, but no other rank does the same work")


def test_two_ranks_that_are_slow_in_different_places_each_get_their_own():
    def program(rank):
        for _ in range(STEPS):
            yield Work(0.1)
            yield Work(0.08 * (rank == 1), 8)
            yield Work(0.04 * (rank == 2), 9, Spent.COLLECTING)
            yield Reduce()

    first, second = notable(4, program)
    assert (blamed(first), blamed(second)) == (([1], 8, Spent.WAITING), ([2], 9, Spent.COLLECTING))
    assert first.seconds + second.seconds == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize(("size", "period"), [(2, 2), (2, 4), (4, 4), (4, 12)])
def test_ranks_that_pause_in_turn_are_found_though_their_totals_are_equal(size, period):
    program = loop(lambda rank, step: 0.08 * (step % period == rank), Spent.COLLECTING, steps=49)
    [holdup] = notable(size, program)
    assert (holdup.is_in_turn, blamed(holdup)) == (True, (list(range(size)), 8, Spent.COLLECTING))
    assert holdup.seconds == pytest.approx(gain(size, program, loop(steps=49)), rel=0.1)


def test_ranks_that_are_each_slow_for_half_of_the_run_are_counted_once():
    [holdup] = notable(2, loop(lambda rank, step: 0.05 * (rank == step // 30), steps=60))
    assert holdup.seconds == pytest.approx(3, rel=0.05)


def test_a_peers_small_hiccups_do_not_make_a_slow_rank_one_of_two():
    [holdup] = notable(2, loop(lambda rank, step: every_fifth(rank, step) + 0.03 * (rank == 0 and step % 10 == 2)))
    assert (list(holdup.ranks), holdup.is_in_turn) == ([1], False)


def test_two_ranks_of_four_that_pause_in_turn_cost_both_their_pauses():
    program = loop(lambda rank, step: 0.2 * (rank < 2 and step % 4 == rank + 1))
    [holdup] = notable(4, program)
    assert (sorted(holdup.ranks), holdup.seconds) == ([0, 1], pytest.approx(gain(4, program, loop()), rel=0.1))


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("period", [1, 10])
def test_ranks_that_are_slow_in_different_phases_do_not_cancel_out(size, period):
    def program(rank):
        for step in range(STEPS):
            yield Work(0.1)
            yield Work(0.04 * (rank == 1), 8)
            if period == 1:
                yield Reduce(20)
            yield Work(0.04 * period * (rank == 0 and step % period == period // 2), 9)
            yield Reduce(21)

    holdups = sorted(notable(size, program), key=blamed)
    assert [blamed(holdup)[:2] for holdup in holdups] == [([0], 9), ([1], 8)]
    assert [holdup.seconds for holdup in holdups] == pytest.approx([2, 2], rel=0.15)
    assert sum(holdup.seconds for holdup in notable(size, program, has_sums=False)) == pytest.approx(4, rel=0.15)


def test_a_slow_rank_is_found_within_its_own_group():
    def program(rank):
        for _ in range(STEPS):
            yield Work(0.1 if rank < 2 else 0.12)
            yield Work(0.05 * (rank == 3), 8)
            yield Reduce(members=(0, 1) if rank < 2 else (2, 3))
        yield Reduce(30)

    [holdup] = notable(4, program)
    assert (holdup.ranks, holdup.peer) == ({3: pytest.approx(2.5, rel=0.05)}, 2)


def test_a_slow_rank_costs_only_as_much_as_a_busy_rank_of_another_role_leaves():
    def program(rank):
        for _ in range(STEPS):
            yield Work([0.1, 0.2, 0.18][rank], 9 if rank == 2 else 8)
            yield Reduce(30 if rank == 2 else 20)

    [holdup] = notable(3, program)
    assert holdup.ranks == {1: pytest.approx(0.02 * STEPS, rel=0.05)}


def test_one_of_a_thousand_ranks_is_found():
    job = Simulation(2, loop(every_fifth))
    healthy, late, chance = job.timing(0), job.timing(1), random.Random(0)
    timings = {rank: msgspec.structs.replace(healthy, own=chance.gauss(healthy.own, 0.05)) for rank in range(1024)}
    [holdup] = judge_timings(timings | {700: late}, {}).holdups
    assert (holdup.ranks, holdup.is_notable) == ({700: pytest.approx(1.85, rel=0.05)}, True)


def test_of_many_ranks_without_sums_the_late_one_is_among_those_that_are_summed():
    [holdup] = notable(80, loop(lambda rank, step: 0.2 * (rank == 47), steps=12), has_sums=False)
    assert list(holdup.ranks) == [47]


def test_one_long_pause_counts_in_full_long_after_the_ring_has_lost_it():
    def job(steps):
        def program(rank):
            for step in range(steps):
                yield Work(60.0)
                yield Work(40_000.0 * (rank == 1 and step == 100), 8)
                yield Reduce()

        return Simulation(2, program).cell(kept=50, block=100)

    week = job(10_000)
    [holdup] = delays_of(week).holdups
    assert note_on(holdup, {}).startswith("rank 1 held the job up for 11.1 h of 177.8 h, in 1 of 10,000")
    assert holdup.is_notable
    assert len(pack_timing(week.ranks[1].timing)) < 3000


def test_a_short_run_gets_a_note_only_if_a_rank_is_very_late_in_each_of_many_steps():
    def short(extra):
        def program(rank):
            for step in range(40):
                yield Work(0.005 + rank * extra(step), 8)
                yield Reduce()

        return program

    assert len(notable(2, short(lambda step: 0.02))) == 1
    assert notable(2, short(lambda step: 0.8 * (step == 7))) == []


def test_in_a_loop_of_few_steps_only_a_long_pause_gets_a_note():
    def pause_of(seconds):
        return loop(lambda rank, step: 1 + seconds * (rank == 1 and step == 2), steps=4)

    assert [holdup.seconds for holdup in notable(2, pause_of(3))] == [pytest.approx(3)]
    assert notable(2, pause_of(1)) == []


def test_the_sums_do_not_depend_on_the_blocks_in_which_the_records_come():
    def program(rank):
        for step in range(STEPS):
            yield Work(0.1 + every_fifth(rank, step))
            yield Reduce(20)
            if step == 30:
                yield Work(rank, 9)
                yield Reduce(21)

    job = Simulation(2, program)
    whole, single = job.timing(1), job.timing(1, block=1)
    assert msgspec.structs.replace(whole, sampled=()) == msgspec.structs.replace(single, sampled=())
    assert whole.own == pytest.approx(4.9 + 2 + 1, rel=0.001), "a call that comes once counts within a loop"


# A host that runs ahead


def running_ahead(loaders, device, read_every):
    def program(rank):
        for step in range(STEPS):
            yield Work(loaders[rank], 8)
            yield Launch(device)
            yield Work(0.01, 9)
            if step % read_every == read_every - 1:
                yield Read()

    return program


@pytest.mark.parametrize("read_every", [1, 10, 1000])
@pytest.mark.parametrize("device", [0.001, 0.06, 0.1])
def test_a_slow_loader_costs_what_the_devices_work_does_not_hide(device, read_every):
    program = running_ahead([0.04, 0.12], device, read_every)
    [holdup] = notable(2, program)
    assert blamed(holdup) == ([1], 8, Spent.WAITING)
    assert holdup.seconds == pytest.approx(gain(2, program, running_ahead([0.04, 0.04], device, read_every)), rel=0.2)


def test_a_loader_that_the_device_hides_costs_nothing_and_the_inside_of_programs_is_not_measured():
    delays = delays_of(Simulation(2, running_ahead([0.01, 0.08], 0.1, 1000)).cell())
    assert delays.holdups == ()
    assert "Who was late inside the programs, which took 100% of the run, was not measured" in delays.unmeasured[0]


@pytest.mark.parametrize("has_sums", [False, True])
def test_a_host_that_is_ahead_only_by_its_earlier_start_is_not_held_up(has_sums):
    def program(rank):
        yield Work(0.5 * rank, 3)
        yield from running_ahead([0.05, 0.05], 0.001, 1000)(rank)

    assert notable(2, program, has_sums=has_sums) == []


@pytest.mark.parametrize("has_sums", [False, True])
def test_nor_is_one_that_makes_other_calls_while_its_launch_is_open(has_sums):
    def program(rank):
        yield Work(2 * rank, 3)
        for step in range(STEPS):
            yield Work(0.1)
            yield Reduce(root=1)
            if step % 7 == 0:
                yield Launch(0.02)

    assert notable(2, program, has_sums=has_sums) == []


def test_on_cpus_the_rank_whose_device_works_longer_is_found():
    def program(rank):
        for _ in range(STEPS):
            yield Launch(0.1 if rank == 1 else 0.02)
            yield Read()

    [holdup] = notable(2, program, has_cpu_devices=True)
    assert (blamed(holdup), holdup.seconds) == (([1], 23, Spent.DEVICE), pytest.approx(4, rel=0.05))
    assert note_on(holdup, {}).endswith("the device's own work, in step")
    assert notable(2, program) == []


# What does not count


def starts_late(rank):
    yield Work(5 * rank, 3)
    yield Reduce(10)
    yield Work(5 * rank, 4)
    yield Reduce(11)
    yield from loop(lambda rank, step: 5 * rank * (step == 0))(rank)


def has_a_tail(rank):
    yield from loop()(rank)
    yield Work(5 * rank, 9)
    yield Reduce(30)


def compiles_once_on_the_way(rank):
    for step in range(STEPS):
        yield Work(0.1)
        if step == 20 and rank == 1:
            yield Compile(5)
        yield Reduce()


def compiles_while_a_launch_is_open(rank):
    for step in range(STEPS):
        yield from (Work(0.1), Launch(0.01))
        if step == 20 and rank == 0:
            yield Compile(5)
        yield Read()


def compiles_twice(rank):
    for step in range(STEPS):
        if step < 2:
            yield Compile(2 + rank)
        yield from (Work(0.1), Reduce())


def loads_in_the_open_after_each_read(rank):
    for step in range(100):
        yield from (Work(0.04), Launch(0.05 + 0.03 * (step % 3)))
        if step % 5 == 4:
            yield Read()


def coordinates(rank):
    for _ in range(STEPS):
        yield Work(0.1 * rank)
        yield Reduce(root=0)


def serves_tasks(rank):
    for _ in range(STEPS):
        if rank == 0:
            yield from (Receive(1, 40), Work(0.01, 41), Send(1, 42))
        else:
            yield from (Work(0.1), Send(0), Receive(0))


def has_idle_ends(rank):
    for _ in range(STEPS):
        if rank > 0:
            yield Receive(rank - 1)
        yield Work([0.02, 0.1, 0.1, 0.02][rank], [2, 1, 1, 3][rank])
        if rank < 3:
            yield Send(rank + 1, is_synchronous=True)


def has_independent_groups(rank):
    for _ in range(STEPS):
        yield Work(0.1 if rank < 2 else 0.2)
        yield Reduce(members=(0, 1) if rank < 2 else (2, 3))
    yield Reduce(30)


def works_in_another_order(rank):
    for _ in range(STEPS):
        yield from (Work(0.1 * rank, 8), Send(1 - rank), Work(0.1 * (1 - rank), 9), Send(1 - rank, 25))
        yield from (Receive(1 - rank), Receive(1 - rank, 26))


def jitters(rank):
    chance = random.Random(rank)
    yield from loop(lambda rank, step: chance.uniform(0, 0.03))(rank)


def shares_its_cores(rank):
    chance = random.Random(rank)
    for _ in range(STEPS):
        yield Work(chance.uniform(0.1, 0.12) + 0.02 * (rank == 1), 1, Spent.COMPUTING)
        yield Work(chance.expovariate(20) + 0.05 * (rank == 1), 1, Spent.DESCHEDULED)
        yield Reduce()


BALANCED = {
    "start-up": (2, starts_late),
    "tail": (2, has_a_tail),
    "first compilation": (2, compiles_once_on_the_way),
    "a loader that is mostly hidden": (2, loads_in_the_open_after_each_read),
    "coordinator": (2, coordinates),
    "server": (2, serves_tasks),
    "pipeline": (4, has_idle_ends),
    "independent groups": (4, has_independent_groups),
    "one rank with less to do": (4, lambda rank: [Work(0.15 if rank else 0.1), Reduce()] * STEPS),
    "a small remainder": (4, lambda rank: [Work(0.09 if rank else 0.03, 1, Spent.COMPUTING), Reduce()] * STEPS),
    "one rank that only logs": (4, lambda rank: [Work(0.01), Work(0.1 * (rank > 0), 8), Reduce()] * STEPS),
    "first compilation beside a launch": (2, compiles_while_a_launch_is_open),
    "second compilation on all": (2, compiles_twice),
    "checkpoints together": (4, loop(lambda rank, step: (1 + 0.01 * rank) * (step % 10 == 9))),
    "another order": (2, works_in_another_order),
    "jitter": (4, jitters),
    "busy machine": (4, shares_its_cores),
    "short": (2, loop(lambda rank, step: 0.1 * rank, steps=8)),
}


@pytest.mark.parametrize("name", BALANCED)
def test_no_note_for(name):
    assert notable(*BALANCED[name]) == []


def test_compiling_again_and_again_counts():
    def program(rank):
        for step in range(STEPS):
            yield Work(0.1)
            if rank == 1 and step % 5 == 4:
                yield Compile(0.2)
            yield Reduce()

    [holdup] = notable(2, program)
    assert (blamed(holdup), holdup.seconds) == (([1], 2, Spent.COMPILING), pytest.approx(1.8, rel=0.01))


def test_a_rank_that_alone_is_descheduled_gets_a_note_only_if_its_host_has_cores_enough():
    program = loop(lambda rank, step: 0.05 * rank, Spent.DESCHEDULED)
    [holdup] = notable(2, program, cores="0-1")
    assert blamed(holdup) == ([1], 8, Spent.DESCHEDULED)
    assert notable(2, program, cores="0") == []


def test_work_that_no_peer_does_counts_in_full_on_a_crowded_host():
    extra = [Work(0.004, 8, Spent.COMPUTING), Work(0.016, 8, Spent.DESCHEDULED)]
    [holdup] = notable(2, lambda rank: [Work(0.1), *extra * rank, Reduce()] * STEPS, cores="0")
    assert (list(holdup.ranks), holdup.seconds) == ([1], pytest.approx(1, rel=0.05))


def test_a_rank_that_signals_stop_gets_a_note_also_on_a_crowded_host():
    timings = Simulation(2, loop(lambda rank, step: 0.05 * rank, Spent.DESCHEDULED)).cell(cores="0").ranks
    late, replace = timings[1].timing, msgspec.structs.replace
    sampled = [replace(time, spot=replace(time.spot, is_stopped=time.spot.frame.line == 8)) for time in late.sampled]
    [holdup] = judge_timings({0: timings[0].timing, 1: replace(late, sampled=tuple(sampled))}, {}).holdups
    assert holdup.is_notable
    assert note_on(holdup, {}).endswith("descheduled, stopped by a signal")


def test_a_rank_without_a_trace_may_have_been_later_still():
    job = Simulation(3, loop(lambda rank, step: 0.1 * rank))
    for missing, has_note in ((0, True), (2, False)):
        cell = job.cell()
        del cell.ranks[missing]
        delays = delays_of(cell)
        assert [holdup.is_notable for holdup in delays.holdups] == [has_note]
        assert f"The time of rank {missing} was not measured." in delays.unmeasured
