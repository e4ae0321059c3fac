"""A log that holds the verdict of `allranks record`."""

from allranks.diagnosis.verdict import diagnose
from tests.logs.conftest import outcome

STEPS = [f"step {number}" for number in range(20)]
BLOCKED = "allranks: rank 1 stays in host code while rank 0 waits  (blocked, at collective 4)"
VALUES = "allranks: lr differs between rank 0 and rank 1  (values)"
CANCELLED = "slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***"


def test_it_comes_before_the_end_that_the_scheduler_makes_whatever_the_label(read):
    for label in ("", "0: ", "[1,0]<stderr>:", "2026-01-02T03:04:05.000Z "):
        assert outcome(read(f"{label}{BLOCKED}\r\n{CANCELLED}\r\n")) == ("blocked", [])


def test_a_wait_that_the_job_outlived_is_no_finding_but_wrong_numbers_are(read):
    assert outcome(read([BLOCKED, *STEPS])) == ("none", [])
    assert outcome(read([VALUES, *STEPS])) == ("values", [])


def test_the_launcher_says_more_of_a_death(read):
    lines = ["allranks: rank 1 died  (crash)", "srun: error: node-b: task 1: Segmentation fault"]
    assert outcome(read(lines)) == ("crash", [1])


def test_warnings_of_memory_are_quoted_and_are_no_finding(read):
    growth = "allranks: note: The memory of rank 1 grows steadily, by 8.3 MB a call of Barrier, or 1.4 MB a second."
    full = "allranks: memory is nearly full: the control group of rank 0 has 1.4 GB in use, of 1.5 GB. If the job ends"
    for line, warning in ((growth, "memory grew steadily"), (full, "memory was nearly full")):
        verdict = diagnose(read([*STEPS, line, *STEPS]))
        assert (verdict.cause, verdict.loose_end) == ("none", warning)
        assert line in verdict.notes[0]
