"""What peek makes of made-up sightings: each rule, each excuse, and ranks that wait for GPUs or TPUs."""

import msgspec
import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.frontends.cli.commands.peek.watch import watch_until_sure
from allranks.readers.stacks import watching
from allranks.readers.stacks.loops import may_loop_unseen
from allranks.readers.stacks.reader import JobEndedError, as_cell
from allranks.report import Report
from allranks.trace.entries.base import Frame
from allranks.trace.sightings import Process, Sighting, ThreadPlace, ThreadState


def seen(state, line=5, *, tracing=False, **facts):
    place = ThreadPlace(state, f"in {state.value}", (Frame("train.py", line, user=True),), tracing=tracing)
    return Sighting(Process(0), 10, place, passed=frozenset([state]), **facts)


def cell_of(sightings, size=0, **options):
    ranks = []
    for rank, sighting in enumerate(sightings):
        process = Process(10 + rank, variables={"RANK": str(rank), "WORLD_SIZE": str(size)})
        ranks.append(msgspec.structs.replace(sighting, process=process))
    return as_cell("a job", ranks, **options)


def report_on(*sightings, **options):
    cell = cell_of(sightings, **options)
    return Report(cell, diagnose(cell))


WAITS = seen(ThreadState.COLLECTIVE)
SLEEPS = seen(ThreadState.HOST, 9)
SPINS = seen(ThreadState.COMPUTING, 7, busy=True, computes=True, may_spin=True)
LOOPS = seen(ThreadState.COLLECTIVE, ran=True, may_loop=True)
CASES = {
    "stopped": ([WAITS, seen(ThreadState.HOST, stopped=True)], "runtime", [1], "kill -CONT 11"),
    "compiling": ([WAITS, SLEEPS, seen(ThreadState.COMPILING)], "compile", [2], "It uses no CPU"),
    "blocked": ([WAITS, SLEEPS], "blocked", [1], "rank 1 stays in host code while rank 0 waits"),
    "blocked, beside a loop": ([LOOPS, LOOPS, SLEEPS], "blocked", [2], "may be going round their loop"),
    "tracing": ([WAITS, seen(ThreadState.COLLECTIVE, 9, tracing=True)], "compile", [1], "while tracing"),
    "different lines": ([WAITS, WAITS, seen(ThreadState.COLLECTIVE, 9)], "absent", [2], "different lines"),
    "an early end": ([WAITS, seen(ThreadState.EXITING)], "absent", [0], "rank 1 has ended without it"),
    "one line": ([WAITS, WAITS], "runtime", [], "all ranks wait at the same line"),
    "all receive": ([seen(ThreadState.MESSAGE)] * 2, "runtime", [], "use sendrecv"),
    "nobody waits": ([SLEEPS, SLEEPS], "none", [], "no finding in the stacks of 2 ranks"),
    "a loop": ([LOOPS, LOOPS], "none", [], "cannot be counted from outside"),
    "an idle rank": ([WAITS, seen(ThreadState.MESSAGE, moved=True)], "none", [], "an idle rank from a stuck one"),
    "a long task": ([seen(ThreadState.MESSAGE), seen(ThreadState.HOST, busy=True)], "none", [], "That is usual"),
    "a long step": ([WAITS, seen(ThreadState.HOST, busy=True, computes=True)], "none", [], "is still computing"),
    "MPI or work": ([SPINS, SLEEPS], "none", [], "but rank 0 computes or waits in a compiled program"),
    "MPI or work, awaited": ([WAITS, SPINS], "none", [], "computing and waiting look alike"),
}


@pytest.mark.parametrize(("sightings", "cause", "culprits", "says"), CASES.values(), ids=CASES)
def test_sightings_get_their_verdict(sightings, cause, culprits, says):
    report = report_on(*sightings)
    assert (report.cause, report.culprits, len(report.findings)) == (cause, culprits, cause != "none")
    assert says in str(report)
    assert "peek has no history" in report.notes[-1]


def test_a_rank_is_gone_only_if_it_was_sought_on_all_hosts():
    assert report_on(WAITS, WAITS, size=3, all_hosts=True).summary.startswith("rank 2 has ended or never started")
    for report in (report_on(WAITS, WAITS, size=3), report_on(WAITS, WAITS, size=3, all_hosts=True, gaps=["No n2."])):
        assert report.culprits == []
        assert "Only 2 of 3 ranks were seen" in str(report)


def on_accelerators(*lines, moved=False):
    return [seen(ThreadState.DEVICE, line, moved=moved, awaits_accelerator=True) for line in lines]


@pytest.mark.parametrize(
    ("watches", "says"),
    [
        ([on_accelerators(5, 5)], "no finding, but ranks 0-1 wait for their devices at one line"),
        ([on_accelerators(5, 7), on_accelerators(5, 7, moved=True)], "The ranks move"),
        ([on_accelerators(5, 7), None], "Ranks 0-1 have just ended"),
        ([on_accelerators(5, 7), on_accelerators(5, 7)], "the ranks wait at different lines  (absent"),
    ],
)
def test_a_long_program_is_no_finding(watches, says):
    by_seconds = dict(zip([watching.SECONDS, watching.LONGEST], watches))

    def watch(seconds):
        if by_seconds[seconds] is None:
            raise JobEndedError("The job has ended.")
        return cell_of(by_seconds[seconds], all_hosts=True)

    assert says in str(watch_until_sure(watch))


@pytest.mark.parametrize(
    ("function", "loop", "is_unseen"),
    [
        ("<module>", "for step in range(9):", True),
        ("train", "for step in range(9):", False),
        ("train", "for _ in itertools.repeat(None):", True),
        ("train", "while True:", True),
        ("train", "while True: step += 1;", False),
        ("train", "if ready:", False),
    ],
)
def test_the_passes_of_a_loop_show_only_in_local_variables(function, loop, is_unseen):
    sources = {"train.py": f"{loop} comm.Barrier()\n"}
    assert may_loop_unseen([Frame("train.py", 1, function, user=True)], sources) == is_unseen
