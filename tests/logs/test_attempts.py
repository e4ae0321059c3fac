"""Logs of requeued jobs: real logs joined by Slurm's line, and lines made up after Slurm's and submitit's."""

import pytest

from allranks.readers.logs import text
from tests.logs.conftest import outcome
from tests.logs.simulation import allreduce, simulate
from tests.logs.test_failures import NCCL_PEER, OOM, REAL, STEPS, STUCK, by, job, said, traceback

NONE = ("none", [])
OPENING = "0: Training a small model on 3 ranks"
SEGFAULT, KILLED = "srun: error: n1: task 1: Segmentation fault", "srun: error: n1: tasks 0,2: Killed"
WORK = by(0, STEPS)
COUNT = "SLURM_RESTART_COUNT=1"


def ended(reason="JOB REQUEUE", hour=3):
    return f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-02T{hour:02}:04:05 DUE TO {reason} ***"


def submitit(hour, message, level="INFO"):
    return f"submitit {level} (2025-01-02 {hour:02}:00:00,123) - {message}"


def started(hour, rank=0):
    return submitit(hour, f"Starting with JobEnvironment(job_id=7, hostname=n1, global_rank={rank}(2))")


def raised(hour, exception):
    return [submitit(hour, "Submitted job triggered an exception", "ERROR"), *traceback(exception)]


@pytest.mark.parametrize("reason", ["JOB REQUEUE", "PREEMPTION", "NODE FAILURE", "TIME LIMIT"])
@pytest.mark.parametrize("name", [name for name in REAL if name.startswith("slurm")])
def test_a_real_failure_counts_only_in_the_last_attempt(read, name, reason):
    assert outcome(read(f"{job(name)}{ended(reason)}\n{job('slurm_healthy')}")) == NONE
    if "[Gloo] Rank" in job(name).split("step")[0]:
        assert outcome(read(f"{job('slurm_kill0')}{ended(reason)}\n{job(name)}")) == REAL[name][:2]


ONE_FILE = {
    "steps go on": ([*WORK, SEGFAULT, ended(), KILLED, *WORK], NONE),
    "a node, of which srun tells last": ([ended("NODE FAILURE"), "srun: error: Node failure on n2", *WORK], NONE),
    "memory": ([OOM, ended(), *WORK], NONE),
    "a standing warning": ([f"1: {STUCK}", ended(), "0: Resuming from step 9"], NONE),
    "steps during the grace time": ([SEGFAULT, ended(), *WORK, KILLED, *WORK], NONE),
    "three attempts": ([SEGFAULT, ended(), *WORK, OOM, ended(hour=5), *WORK], NONE),
    "the opening comes again": ([OPENING, *WORK, SEGFAULT, ended("TIME LIMIT"), OPENING], NONE),
    "the count of restarts": ([SEGFAULT, COUNT], NONE),
    "torchrun": ([*traceback(), "Worker group FAILED. 3/3 attempts left; will restart worker group"], NONE),
    "submitit": ([started(1), started(1, 1), *traceback(), started(4, 1), started(4)], NONE),
    "submitit's other task": ([started(1), *traceback(), started(1, 1)], ("error", [])),
    "an exception at the new start": ([OPENING, *WORK, ended(), OPENING, *by(2, traceback())], ("error", [2])),
    "an exception after steps": ([SEGFAULT, ended(), *WORK, *by(2, traceback())], ("error", [2])),
    "a crash after steps": ([*by(2, traceback()), ended(), *WORK, SEGFAULT], ("crash", [1])),
    "an exception between two ends": ([SEGFAULT, ended(), *by(2, traceback()), ended(hour=5)], ("error", [2])),
    "the end of the second attempt": ([SEGFAULT, ended(), ended("TIME LIMIT", 9)], ("crash", [])),
    "no second attempt": ([*WORK, SEGFAULT, ended(), ended(), KILLED, *WORK[:2]], ("crash", [1])),
    "a buffer at the time limit": ([SEGFAULT, ended("TIME LIMIT"), "0: Resuming from step 0", *WORK], ("crash", [1])),
    "a line that comes all the time": ([OPENING, *WORK, OPENING, SEGFAULT, ended(), OPENING], ("crash", [1])),
    "a handler's last words": ([SEGFAULT, ended(), "0: Saved, and can be resumed from there"], ("crash", [1])),
    "the same count again": ([*WORK, COUNT, SEGFAULT, f"Done, with {COUNT}"], ("crash", [1])),
    "the next count": ([COUNT, *WORK, SEGFAULT, "SLURM_RESTART_COUNT=2"], NONE),
    "the count of a first attempt": ([SEGFAULT, "SLURM_RESTART_COUNT=0"], ("crash", [1])),
}


@pytest.mark.parametrize("block", [text.BLOCK, 400])
@pytest.mark.parametrize(("lines", "expected"), ONE_FILE.values(), ids=ONE_FILE)
def test_one_file(read, monkeypatch, lines, expected, block):
    monkeypatch.setattr(text, "BLOCK", block)
    assert outcome(read(lines)) == expected


TWICE = [started(1), *STEPS, started(4), *STEPS]
BYPASSED = submitit(3, "Bypassing signal SIGTERM", "WARNING")
TWO_FILES = {
    "preempted": (TWICE, [ended("PREEMPTION"), BYPASSED, KILLED], NONE),
    "an old exception": (TWICE, raised(2, "OSError: old"), NONE),
    "an old crash": ([*TWICE, submitit(6, "Job completed successfully")], [SEGFAULT], NONE),
    "a new exception": (TWICE, [ended(), BYPASSED, *raised(5, "KeyError: 'new'")], ("error", [])),
    "a new crash": (TWICE, [*raised(2, "OSError: old"), ended(), SEGFAULT], ("crash", [1])),
    "a new end": (TWICE, [ended(), BYPASSED, ended("TIME LIMIT", 9)], ("crash", [])),
    "not started again": (TWICE[:5], [ended("PREEMPTION"), BYPASSED], ("crash", [])),
    "sbatch": ([OPENING, *WORK] * 2, [SEGFAULT, ended()], NONE),
    "sbatch, ended twice": ([OPENING, *WORK] * 2, [SEGFAULT, ended(), ended(hour=5)], ("crash", [])),
    "a count from each rank": ([*WORK, COUNT, COUNT], [ended(), SEGFAULT, ended("TIME LIMIT", 9)], ("crash", [1])),
    "files that were written over": ([COUNT, *WORK], [SEGFAULT, ended("TIME LIMIT")], ("crash", [1])),
    "sbatch, not started again": ([OPENING, *WORK], [SEGFAULT, ended()], ("crash", [1])),
}


@pytest.mark.parametrize(("out", "err", "expected"), TWO_FILES.values(), ids=TWO_FILES)
def test_stdout_tells_which_attempt_wrote_to_stderr(read, out, err, expected):
    assert outcome(read(out, err)) == outcome(read(err, out)) == expected


def test_a_note_gives_the_failure_of_an_earlier_attempt(read):
    words = said(read([*WORK, SEGFAULT, ended(), *WORK]))
    assert "only its last attempt is judged. Before that, rank 1 died of signal 11" in words
    assert f"line 11 | {SEGFAULT}" in words


def test_an_error_that_may_be_of_either_attempt_is_said_to_be(read):
    words = said(read(TWICE, [ended(), NCCL_PEER]))
    assert words.startswith("no finding, but the log does not show which attempt")
    assert NCCL_PEER in words


def test_the_calls_of_an_earlier_attempt_are_not_compared(read):
    healthy, unequal = (simulate([[allreduce(5), allreduce(size)], [allreduce(5)] * 2]) for size in (5, 6))
    between = [ended(), "Resuming from a checkpoint"]
    assert outcome(read([*unequal, *between, *healthy])) == NONE
    assert outcome(read([*healthy[:-3], *between, *unequal]))[0] == "mismatch"
