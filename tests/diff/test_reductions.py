"""`diff` on the reductions of real ranks. All programs run as cells: first on one rank, and then on two."""

import subprocess
from dataclasses import dataclass, replace

import pytest

import allranks
from allranks.protocol.checks import Rerun
from allranks.report import Report, compared, evidence_of
from allranks.trace.cell import Pair
from tests.diff.solvers import COMMON, FAULTY, HEALTHY, OPEN
from tests.ranks import ALLRANKS, words

pytestmark = pytest.mark.slow

PROGRAMS = HEALTHY | FAULTY | OPEN
NEEDS_A_SCRIPT = ("a timing that the source does not show", "a pulse that creeps to a wrong halo")


@dataclass
class Runs:
    first: Report
    nudged: Report
    again: Report
    second: Report | None = None

    def of_traces(self):
        return allranks.diff(self.first, self.second)

    def of_script(self):
        """The verdict with those further runs that the comparison asks for."""
        first, nudged, again, second = (evidence_of(run)[0] for run in vars(self).values())
        pair = Pair(first, is_of_script=True)
        if comparison(compared(second, pair)).nudged_run:
            pair = replace(pair, nudged=nudged)
        if comparison(compared(second, pair)).reruns:
            pair = replace(pair, again=(again, second))
        return compared(second, pair)


def comparison(report):
    return evidence_of(report)[1].evidence.comparison


def run(ranks, program, **checks):
    return ranks.healthy(COMMON + program.replace("  # HERE", ""), numbers=True, **checks)


@pytest.fixture(scope="module")
def runs(pool):
    found = {}
    ranks = pool.get(1, "mpi")
    for name, program in PROGRAMS.items():
        found[name] = Runs(run(ranks, program), run(ranks, program, rerun=Rerun(is_nudged=True)), run(ranks, program))
    ranks = pool.get(2, "mpi")
    for name, program in PROGRAMS.items():
        found[name].second = run(ranks, program, nans=name in ("mpi4jax", "every form"))
    return found


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_has_no_finding(runs, name):
    report = runs[name].of_script()
    assert report.cause == "none", str(report)
    assert "does not decide" not in report.summary
    assert comparison(report).calls
    if name not in NEEDS_A_SCRIPT:
        assert runs[name].of_traces().cause == "none", str(runs[name].of_traces())


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named_at_its_reduction(runs, name):
    lines = (COMMON + FAULTY[name]).split("\n")
    reports = [runs[name].of_script()] + [runs[name].of_traces()] * (name not in NEEDS_A_SCRIPT)
    for report in reports:
        assert report.cause == "differs", str(report)
        assert lines[comparison(report).difference.site.line - 1].endswith("# HERE"), str(report)


@pytest.mark.parametrize("name", OPEN)
def test_no_agreement_is_claimed_for_what_was_not_compared(runs, name):
    assert runs[name].of_script().summary.startswith("no finding, but")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a stale halo", "The last that agreed is call 1 of allreduce at"),
        ("a pulse that creeps to a wrong halo", "The gap grows over many calls"),
        ("walls between the ranks in conjugate gradients", "step = norm / dot(p, image)"),
        ("a sum of means", "it is exactly 2 times as large"),
        ("a sum of means", "differs by 100% between 1 rank and 2"),
        ("a mean of unequal means", "only if all have equally many elements"),
        ("an unseeded generator", "It also differs between two runs on 1 rank"),
        ("an unseeded generator", "This generator has no fixed seed"),
        ("a mean of means", "Compared after a division by the number of ranks"),
        ("timings and bookkeeping", "since only some of the ranks take part"),
        ("timings and bookkeeping", "since the ranks take turns as the root"),
        ("timings and bookkeeping", "since they measure time or memory"),
        ("timings and bookkeeping", "since their shapes differ"),
        ("every form", "the runs agree: 8 MPI calls on 1 rank and 2"),
        ("mpi4jax", "the runs agree: 6 MPI calls on 1 rank and 2"),
    ],
)
def test_what_the_verdict_says(runs, name, expected):
    assert expected in words(runs[name].of_script())


@pytest.mark.parametrize("name", ["a pulse that creeps to a wrong halo", "chaos that no reduction feeds"])
def test_traces_do_not_tell_a_creeping_fault_from_chaos(runs, name):
    report = runs[name].of_traces()
    assert report.cause == "none"
    assert "the evidence does not decide" in report.summary


def test_an_edited_line_is_still_paired(runs, pool):
    report = run(pool.get(2, "mpi"), FAULTY["a lost remainder"].replace("n % 2", "n % 3"))
    assert allranks.diff(runs["a lost remainder"].second, report).cause == "differs"


def test_the_further_runs_of_a_script_end_at_their_last_reduction(tmp_path):
    log = tmp_path / "ends"
    ending = f"if rank == 0: print('end', file=open({str(log)!r}, 'a'), flush=True)"
    (tmp_path / "solver.py").write_text(COMMON + FAULTY["an unseeded generator"] + ending)
    done = subprocess.run([ALLRANKS, "diff", "solver.py", "-n", "2"], cwd=tmp_path, capture_output=True, text=True)
    assert "It also differs between two runs on 1 rank" in done.stdout, done
    assert "run 4" in done.stderr
    assert log.read_text().split() == ["end", "end"]
