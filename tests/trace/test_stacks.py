"""For how long a stack counts as the place where its rank stands."""

import time

import pytest

from allranks.trace import records
from allranks.trace.changes import Tail
from allranks.trace.entries.cells import Begin, Cut, End, Return
from allranks.trace.entries.process import Stack
from allranks.trace.reading.run import Run
from allranks.trace.records import Kind, State
from allranks.trace.writing.live import Journal, Ring


class Rank:
    """It has begun a cell and entered a collective, in which its stack was taken."""

    def __init__(self):
        self.ring, self.status = Ring(capacity=8), Journal()
        self.status.add(Begin(1, time.time_ns()))
        self.serial = self.enter()
        self.stack = Stack(time.time_ns())
        self.status.add(self.stack)

    def enter(self):
        return self.ring.append(Kind.COLLECTIVE, State.ENTERED, 0, 1, 0, 0)

    def complete(self):
        self.ring.advance(self.serial, State.DONE)

    def seen(self):
        files = {name: Ring(1).fd for name in records.RINGS[1:]} | {records.TABLES: Journal().fd}
        run = Run(1)
        run.apply(0, Tail({**files, records.RINGS[0]: self.ring.fd, records.STATUS: self.status.fd}).changes())
        return run.cell(1).ranks[0]


def test_a_stack_holds_while_nothing_happens():
    rank = Rank()
    assert rank.seen().stack == rank.stack


@pytest.mark.parametrize("move", [Rank.enter, Rank.complete])
def test_a_stack_is_passed_once_a_call_begins_or_completes(move):
    rank = Rank()
    move(rank)
    assert (rank.seen().stack, rank.seen().passed_stack) == (None, rank.stack)


@pytest.mark.parametrize("ending", [Return, End])
def test_no_stack_outlasts_the_cells_code(ending):
    rank = Rank()
    rank.status.add(ending(1, time.time_ns()))
    rank.status.add(Cut(1, time.time_ns(), "timeout"))
    assert (rank.seen().stack, rank.seen().passed_stack) == (None, None)


@pytest.mark.parametrize(("reason", "is_kept"), [("timeout", True), ("interrupt", True), ("finding", False)])
def test_only_a_stack_that_was_taken_for_the_verdict_survives_a_later_call(reason, is_kept):
    rank = Rank()
    rank.complete()
    rank.status.add(Cut(1, time.time_ns(), reason))
    assert (rank.seen().stack is not None) == is_kept


def test_what_a_rank_does_after_the_verdict_does_not_drop_its_stack():
    rank = Rank()
    rank.status.add(Cut(1, time.time_ns(), "finding"))
    rank.complete()
    rank.status.add(Return(1, time.time_ns()))
    assert rank.seen().stack == rank.stack
