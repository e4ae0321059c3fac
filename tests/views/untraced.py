"""A made-up cell with MPI calls whose peers the trace does not know."""

from allranks.trace.records import Kind, State
from allranks.trace.tables import Operation
from tests.made_up import Job


def untraced_calls(after=1):
    """One rank completes a fence, and is still in the next one `after` seconds later."""
    job = Job(1).add([0], Kind.UNTRACED, Operation("Win_fence"), line=3)
    return job.add([0], Kind.UNTRACED, Operation("Win_fence"), line=4, state=State.ENTERED).cell(after=after)
