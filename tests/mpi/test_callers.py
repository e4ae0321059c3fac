"""An mpi4jax function that was traced at one line and is launched from another."""

import re

import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.report import evidence_of
from allranks.trace.records import Kind
from tests.ranks import MPI_SETUP, eventually, words
from tests.recording.jobs import recorded, report_so_far

pytestmark = [pytest.mark.slow, pytest.mark.cluster(2, "mpi")]

WARM_UP = """\
import functools, jax, mpi4jax
def reduce(v, op=MPI.SUM):
    return mpi4jax.allreduce(v, op, comm=comm)
def step(v):
    return reduce(v) / size
class Model:
    def step(self, v):
        return jitted(v)
jitted, largest = jax.jit(step), jax.jit(lambda v: mpi4jax.allreduce(v, MPI.MAX, comm=comm))
anonymous = jax.jit(lambda v: jax.tree.map(lambda leaf: reduce(leaf), v))
partial = jax.jit(functools.partial(reduce, op=MPI.MIN))
short, long = np.ones(3, "f"), np.ones(4, "f")
"""


@pytest.fixture
def ranks(ranks):
    ranks.healthy(WARM_UP)
    return ranks


@pytest.mark.parametrize("function", ["jitted", "anonymous", "partial", "Model().step"])
@pytest.mark.parametrize("traced", [["short"], ["short", "long"]], ids=["one shape", "both shapes"])
def test_a_ragged_batch_after_a_warm_up_is_a_mismatch(ranks, function, traced):
    ranks.healthy("\n".join(f"{function}({name}).block_until_ready()" for name in traced))
    report = ranks.run(f"for batch in [short, short, long if rank else short]:\n    {function}(batch)")
    assert report.cause == "mismatch", str(report)
    assert "the ranks disagree on the shape" in report.summary


@pytest.mark.parametrize("traced", [["jitted", "largest"], ["largest", "jitted"]])
def test_the_order_of_the_warm_up_does_not_choose_the_culprit(ranks, traced):
    ranks.healthy("\n".join(f"{function}(short).block_until_ready()" for function in traced))
    report = ranks.run("verbose = rank == 1\nif verbose:\n    largest(short)\njitted(short)")
    assert (report.cause, report.culprits) == ("absent", [1]), str(report)
    assert "if verbose" in words(report)


def test_one_function_from_two_lines_is_told_by_its_launches(ranks):
    ranks.healthy("for batch in (short, long):\n    jitted(batch).block_until_ready()")
    report = ranks.run("if rank == 1:\n    jitted(long)\njitted(short)")
    assert (report.cause, report.culprits) == ("absent", [1]), str(report)
    assert re.search(r"rank 1 cell\[\d+\]:2 <module> jitted\(long\)", words(report)), str(report)


@pytest.mark.parametrize("first", ["jitted(short)", "mpi4jax.allreduce(short, MPI.MAX, comm=comm)"])
def test_a_jitted_call_is_placed_beside_one_that_is_not_jitted(ranks, first):
    second = "mpi4jax.allreduce(short, MPI.MIN, comm=comm)" if "jitted" in first else "jitted(short)"
    ranks.healthy(f"{second}\n{first}")
    report = ranks.run(f"if rank == 1:\n    {first}\n{second}")
    assert (report.cause, report.culprits) == ("absent", [1]), str(report)


@pytest.mark.parametrize("function", ["evaluate", "lambda v: largest(v) + 1"])
def test_a_jitted_helper_may_have_been_traced_under_another_function(ranks, function):
    ranks.healthy(f"def evaluate(v):\n    return largest(v) + 1\nlargest(short)\nouter = jax.jit({function})")
    report = ranks.run("outer(long if rank else short)")
    assert report.cause == "mismatch", str(report)


def test_callers_within_the_function_still_tell_calls_apart(ranks):
    report = ranks.run("""\
@jax.jit
def update(a, b):
    if rank == 1:
        b = reduce(b)
    return reduce(a), b
update(short, long)""")
    assert (report.cause, report.culprits) == ("absent", [1]), str(report)


def test_local_shapes_that_were_first_traced_in_another_order_are_no_swap(ranks):
    ranks.healthy("""\
loss = jax.jit(lambda v: reduce(v.sum()))
loss(long if rank else short)
loss(short if rank else long)""")
    ranks.healthy("for batch in (short, long):\n    loss(batch)")


def test_launches_that_queue_up_are_followed_too(ranks):
    ranks.healthy("""\
matrix = jax.numpy.ones((500, 500))
slow = jax.jit(lambda m, v: reduce(v * (m @ m @ m).mean()))
slow(matrix, short).block_until_ready()""")
    report = ranks.run("for batch in [short, short, long if rank else short, short]:\n    y = slow(matrix, batch)")
    assert report.cause == "mismatch", str(report)

    cell, _ = evidence_of(report)
    events = cell.ranks[0].events
    is_launch = events["kind"] == Kind.PROGRAM
    events["end"][is_launch] = events["start"][is_launch] + 1  # the ends of launches are estimates, which may be early
    assert diagnose(cell).cause == "mismatch"


def test_a_recorded_job_is_read_in_the_same_way(tmp_path):
    launches = "jitted(short).block_until_ready()\njitted(long if rank else short).block_until_ready()\n"
    with recorded(tmp_path, MPI_SETUP + WARM_UP + launches, 2, "mpi"):
        eventually(lambda: (report := report_so_far(tmp_path)) and report.findings)
    report = report_so_far(tmp_path)
    assert report.cause == "mismatch", str(report)
