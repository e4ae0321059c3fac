"""A slow step is no hang, however early someone asks."""

import dataclasses

from allranks.diagnosis.state.pace import usual_wait
from allranks.diagnosis.verdict import diagnose
from allranks.report import PATIENCE, Report
from allranks.trace.entries.process import Stack
from allranks.trace.records import Flag, State
from tests.made_up import EPOCH, Job


def lasting(seconds):
    return {"start": EPOCH - int(seconds * 1e9), "end": EPOCH}


def test_the_usual_wait_follows_the_longest_communication_that_has_ended():
    job = Job(2)
    assert usual_wait(job.cell()) == 0
    job.mpi([0], **lasting(3)).mpi([1], **lasting(8)).compile([0], **lasting(90))
    job.receive(0, 1, flags=Flag.PEEK, **lasting(50)).mpi([0], state=State.ENTERED)
    assert usual_wait(job.cell(after=100)) == 16


def loop(step_seconds, timeout=300):
    """Rank 0 has waited this long for rank 1 in the last step, and now waits at the same line."""
    job = Job(2, timeout=timeout, recorded=True).mpi([0], **lasting(step_seconds)).mpi([1])
    return job.mpi([0], state=State.ENTERED)


def cause_after(seconds, job):
    return diagnose(job.cell(after=seconds), PATIENCE).cause


def test_a_wait_counts_once_it_is_far_longer_than_any_before():
    assert [cause_after(seconds, loop(0.1)) for seconds in (4, 6)] == ["none", "blocked"]
    assert [cause_after(seconds, loop(20)) for seconds in (6, 25, 41)] == ["none", "none", "blocked"]


def test_the_jobs_timeout_holds_whatever_its_pace():
    assert cause_after(11, loop(20, timeout=10)) == "blocked"


def test_a_line_that_is_passed_for_the_first_time_gets_longer():
    job = Job(2, timeout=300, recorded=True).mpi([0, 1]).mpi([0], line=2, state=State.ENTERED)
    assert [cause_after(seconds, job) for seconds in (20, 31)] == ["none", "blocked"]


def test_a_rank_that_computes_or_compiles_gets_the_whole_timeout():
    computing, compiling = (
        loop(0.1).set([1], stack=Stack(EPOCH, cores=1.0)),
        loop(0.1).compile([1], state=State.ENTERED),
    )
    assert [cause_after(seconds, computing) for seconds in (200, 301)] == ["none", "blocked"]
    assert [cause_after(seconds, compiling) for seconds in (200, 301)] == ["none", "compile"]


def test_a_wait_that_is_no_finding_yet_is_told():
    cell = loop(20).cell(after=12)
    report = Report(cell, diagnose(cell, PATIENCE))
    assert report.summary.startswith("no finding so far")
    assert "rank 1 stays in host code while rank 0 waits, for 12 s" in report.notes[0]
    assert "The longest wait that has ended took 20.0 s, and the job's timeout is 300 s." in report.notes[0]


def test_a_job_that_its_scheduler_ends_in_a_slow_step_did_not_hang():
    for seconds, cause in ((12, "none"), (50, "blocked")):
        cell = dataclasses.replace(loop(20).cell(after=seconds), cut="interrupt")
        assert diagnose(cell).cause == cause
