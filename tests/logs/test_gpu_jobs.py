"""The logs in samples/gpu are those of real jobs of three ranks on one H100, with jax 0.11.2 and paths replaced."""

from pathlib import Path

import pytest

import allranks

JOBS = Path(__file__).with_name("samples") / "gpu"
VERDICTS = {
    "duplicate": ("runtime", [], "Two processes use the same GPU"),
    "kill": ("crash", [1], "stopped sending heartbeats"),
    "oom": ("error", [1], "A device ran out of memory"),
    "thunks": ("runtime", [], "in psum.6.1 of jit_step, in iteration 0 of while.9"),
    "aborted_stall": ("blocked", [], "rank 1 stays in host code while ranks 0,2 wait"),
    "aborted_trips": ("runtime", [], "ranks 0-1 are still inside step, which rank 2 has completed"),
}


@pytest.mark.parametrize("job", VERDICTS)
def test_the_logs_of_a_job_give_its_cause(job):
    cause, culprits, words = VERDICTS[job]
    report = allranks.load(*sorted((JOBS / job).iterdir()))
    assert (report.cause, report.culprits) == (cause, culprits)
    assert words in str(report)
