"""A log that merely stops gives no alarm, and one that shows a hang does."""

import random

import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.views.text import verdict_text
from tests.logs.conftest import outcome
from tests.logs.cuts import CUTS, REAL_HEALTHY, STEPS, by_rank, cut_logs, healthy_log
from tests.logs.simulation import allreduce, barrier, bcast, recv, simulate
from tests.logs.test_reader import RECORDS, SAMPLES, STOPPED, noted


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_a_healthy_log_gives_no_alarm_however_it_is_cut(read, cut):
    assert [(name, seed) for name, seed, files in cut_logs(cut, 5) if outcome(read(*files)) != ("none", [])] == []


@pytest.mark.slow
@pytest.mark.parametrize("sample", REAL_HEALTHY)
def test_a_real_healthy_log_gives_no_alarm_wherever_it_is_cut(read, sample):
    lines = [line for line in (SAMPLES / sample).read_text().splitlines() if "MPI_" in line]
    for cut in range(1, len(lines)):
        assert outcome(read(lines[:cut])) == outcome(read(lines[cut:])) == ("none", [])


def test_a_window_in_which_one_rank_lags_gives_no_alarm(read):
    lines = [line for line in (SAMPLES / "healthy_training.log").read_text().splitlines() if "MPI_" in line]
    start = next(index for index, line in enumerate(lines) if "t7GzU27T | MPI_Allreduce done" in line)
    assert outcome(read(lines[start : start + 22])) == ("none", [])


# What ranks 0, 1 and 2 do after some healthy steps, whether the job is then cancelled, and the verdict.
FAULTS = {
    "another size": ([[allreduce(5)], [allreduce(5)], [allreduce(6)]], False, ("mismatch", [2])),
    "another call": ([[barrier()], [allreduce(5)], [allreduce(5)]], False, ("mismatch", [0])),
    "receives in a circle": ([[recv(1, tag=8)], [recv(2, tag=8)], [recv(0, tag=8)]], False, ("cycle", [])),
    "a receive against a barrier": ([[recv(1, tag=8)], [barrier()], [barrier()]], False, ("cycle", [])),
    "a root that receives": ([[recv(1, tag=8)], [bcast(3)], [bcast(3)]], False, ("cycle", [])),
    "an early end": ([[allreduce(5)], [], [allreduce(5)]], True, ("blocked", [1])),
    "a message that is never sent": ([[], [], [recv(0, tag=8)]], True, ("blocked", [0])),
}


@pytest.mark.parametrize("program", ["one sum", "training", "a ring and a sum", "a pipeline"])
@pytest.mark.parametrize(("last_calls", "is_cancelled", "expected"), FAULTS.values(), ids=FAULTS)
def test_a_hang_is_found_in_the_whole_log_and_no_tail_gives_another(read, program, last_calls, is_cancelled, expected):
    chance = random.Random(program)
    lines = simulate([STEPS[program](rank, 3) * 12 + last for rank, last in enumerate(last_calls)], chance.random())
    tails = [own[-chance.randint(12, 20) :] for own in by_rank(lines)]
    ending = [[STOPPED]] * is_cancelled
    for files in ([lines], by_rank(lines)):
        assert outcome(read(*files, *ending)) == expected
    for files in ([lines[-41:]], tails):
        assert outcome(read(*files, *ending)) in (expected, ("none", []))


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("by_file", [lambda lines: [lines], by_rank], ids=["one file", "a file per rank"])
def test_a_root_that_left_its_broadcast_differs_from_peers_that_never_made_it(read, by_file, steps):
    usual = [allreduce(1)] * steps
    lines = simulate([[*usual, bcast(3), allreduce(5)], [*usual, allreduce(5)], [*usual, allreduce(5)]])
    assert outcome(read(*by_file(lines))) == ("mismatch", [0])


@pytest.mark.parametrize(
    ("cut", "program", "seed"),
    [("tail while it runs", "broadcasts", 6), ("each rank's tail while it runs", "a ring", 47)],
)
def test_tails_that_begin_at_different_calls_are_not_compared(read, cut, program, seed):
    chance = random.Random(f"{program} {seed}")
    cell = read(*CUTS[cut](healthy_log(STEPS[program], chance), chance))
    assert outcome(cell) == ("none", [])
    assert noted(cell, "may begin at different calls")


@pytest.mark.parametrize("ending", ["^C", "Terminated", "=>> PBS: job killed: walltime 3605 exceeded limit 3600"])
def test_open_calls_are_a_hang_once_the_job_was_ended(read, ending):
    cell = read([*RECORDS, ending])
    assert outcome(cell) == ("blocked", [1])
    assert noted(cell, "that the job hung where the log ends")


@pytest.mark.parametrize("before", [[], [STOPPED]], ids=["alone", "after an earlier attempt"])
def test_a_log_that_does_not_decide_says_who_waits_and_what_that_would_mean(read, before):
    cell = read([*before, *RECORDS])
    first_line, *notes = verdict_text(cell, diagnose(cell)).splitlines()
    assert first_line == "no finding, but the log ends while ranks 0,2 wait for rank 1 in MPI_Allreduce of 1 item"
    assert "If the job does stand there, the cause is `blocked`: rank 1 has not reached" in notes[0]
    assert "r0 | cDkmSmv4 | MPI_Allreduce" in notes[2]


def test_sends_in_a_circle_are_a_deadlock_only_if_they_are_too_large_to_buffer(read):
    def sends(items):
        return [f"r{rank} | abcdefg{rank} | MPI_Send -> {1 - rank} (tag 0, {items} items)" for rank in (0, 1)]

    assert outcome(read(sends(4))) == ("none", [])
    assert outcome(read(sends(400_000))) == ("cycle", [])


def test_a_call_that_others_completed_is_undecided_even_if_the_job_was_ended(read):
    cell = read([*simulate([[allreduce(5)] * 2] * 3)[:-1], STOPPED])
    assert outcome(cell) == ("none", [])
    assert noted(cell, "may only be late")
    assert "is in MPI_Allreduce of 5 items" in diagnose(cell).loose_end


def test_a_log_that_breaks_off_inside_a_line_blames_nobody(read):
    for stub in ("r1", "r1 | Ab3", "r1 | Ab3dE6gH | MPI_All", "r1 | Ab3dE6gH | MPI_Allreduce with 1"):
        assert outcome(read("\n".join([*RECORDS, stub]), [STOPPED]))[1] == []
    assert outcome(read("\n".join([*RECORDS, "r1 | converged"]), [STOPPED])) == ("blocked", [1])
