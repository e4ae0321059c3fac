"""The agent's sums, from real rings whose records have made-up times."""

import textwrap
import threading
import time

import pytest

from allranks.agent.sampling.samples import SampleFeed
from allranks.agent.timing.summing import CallNames
from allranks.agent.timing.timekeeper import Timekeeper
from allranks.source.polling import polling_lines
from allranks.trace import records
from allranks.trace.changes import Change, Tail
from allranks.trace.entries.cells import Begin, Cut
from allranks.trace.entries.process import Identity, ProcessState
from allranks.trace.reading.load import load_run
from allranks.trace.reading.run import Run
from allranks.trace.records import FIELDS, NOBODY, RECORD, Flag, Kind, State
from allranks.trace.tables import Operation
from allranks.trace.timing.stored import brief_timing
from allranks.trace.writing.live import Journal, Ring, anonymous_file, encode
from allranks.trace.writing.save import save
from tests.delays.simulation import Reduce, Simulation, Work
from tests.made_up import EPOCH

CAPACITY = 64


class WatchedRank:
    def __init__(self):
        rings = {name: Ring(CAPACITY) for name in records.RINGS}
        self.ring, self.status, self.tables = rings["mpi.ring"], Journal(), Journal()
        self._rings = rings
        self.fds = {name: ring.fd for name, ring in rings.items()}
        self.fds |= {records.STATUS: self.status.fd, records.TABLES: self.tables.fd, records.TIMING: anonymous_file()}
        self.timekeeper = Timekeeper(self.fds, SampleFeed(), self.status)
        self.now, self.cell = EPOCH, 0
        self.status.add(Identity(0, 2, EPOCH))
        self.begin()

    def begin(self):
        self.cell += 1
        self.status.add(Begin(self.cell, self.now))

    def call(self, gap, wait=0.01, *, posted=0.0, name="Allreduce", kind=Kind.COLLECTIVE, flags=0, state=State.DONE):
        """Add a call that begins to wait after `gap` seconds. A request was `posted` so long before that."""
        operation = records.digest(name)
        self.tables.add(Operation(name), id=operation)
        serial = self.ring.append(kind, state, flags, self.cell, operation, 1 << 32)
        entered = self.now + int(gap * 1e9)
        self.now = entered + int(wait * 1e9)
        at = records.slot_at(serial, CAPACITY)
        fields = dict(zip(FIELDS, RECORD.unpack_from(self.ring.memory, at)), peer=NOBODY)
        fields.update(start=entered - int(posted * 1e9), entered=entered, end=self.now)
        RECORD.pack_into(self.ring.memory, at, *fields.values())
        return serial

    def loop(self, steps, look_every=10, **call):
        for step in range(steps):
            self.call(0.1, **call)
            if step % look_every == 0:
                self.timekeeper.refresh()
        return self.timekeeper.refresh()

    def mirror(self):
        run = Run(2)
        run.apply(0, Tail(self.fds).changes())
        return run


@pytest.fixture
def rank():
    return WatchedRank()


def test_the_sums_cover_what_the_ring_has_lost(rank):
    rank.loop(100)
    rank.call(7.1)
    timing = rank.loop(400)
    assert (timing.calls, timing.own, timing.paused) == (500, pytest.approx(57), pytest.approx(7))


def test_records_that_were_overwritten_unread_count_like_their_neighbours(rank):
    rank.loop(30)
    timing = rank.loop(500, look_every=250)
    assert timing.calls < 200
    assert (timing.own, timing.waited) == pytest.approx((52.9, 5.29), rel=0.02)


def test_a_call_counts_once_it_has_ended(rank):
    before = rank.loop(30)
    serial = rank.call(0.1, 5, state=State.ENTERED)
    assert rank.timekeeper.refresh() == before
    rank.ring.finish(serial, rank.now)
    assert rank.timekeeper.refresh().waited == pytest.approx(before.waited + 5)


@pytest.mark.parametrize(
    ("call", "waited"),
    [
        ({"name": "Allreduce"}, 0.06),  # at the guard, and then in MPI
        ({"name": "Iallreduce"}, 0.01),
        ({"name": "Irecv", "kind": Kind.RECEIVE}, 0.01),
        ({"name": "Irecv", "kind": Kind.RECEIVE, "flags": Flag.TESTED}, 0),
    ],
)
def test_a_request_is_waited_for_only_in_its_wait(rank, call, waited):
    timing = rank.loop(31, posted=0.05, **call)
    assert (timing.waited, timing.seconds) == pytest.approx((30 * waited, 3.3))


def test_a_loop_in_another_thread_counts_until_the_main_thread_loops(rank):
    assert rank.loop(31, flags=Flag.BACKGROUND).calls == 30
    rank.call(0.1)
    rank.loop(21)
    assert rank.loop(30, flags=Flag.BACKGROUND).calls == 21


@pytest.mark.parametrize("state", ["stopped", "running"])
def test_time_in_suspension_or_at_the_prompt_does_not_count(rank, state):
    rank.loop(30)
    rank.status.add(ProcessState(rank.now + 10**9, state))
    rank.call(600)
    timing = rank.loop(10)
    assert (timing.own, timing.excused) == pytest.approx((4, 599.9))


def test_the_sums_begin_anew_when_the_clock_is_set_back(rank, monkeypatch):
    rank.loop(30)
    rank.now -= 3600 * 10**9
    rank.call(0.1)
    monkeypatch.setattr(time, "time_ns", lambda: rank.now)
    rank.timekeeper.refresh()
    timing = rank.loop(11, look_every=5)
    assert (timing.calls, timing.own) == (10, pytest.approx(1))


def test_sums_that_are_stuck_do_not_hold_up_the_copy_of_a_cells_end(rank, monkeypatch):
    rank.loop(30)
    ending = [Change(records.STATUS, 0, encode(Cut(rank.cell, rank.now, "timeout")))]
    assert rank.timekeeper.finish_if_ended(ending, seconds=60)
    disk_answers = threading.Event()
    monkeypatch.setattr(CallNames, "catch_up", lambda _: disk_answers.wait())
    rank.timekeeper.finish_if_ended(ending, seconds=0)
    assert not rank.timekeeper.finish_if_ended(ending, seconds=10**6)
    disk_answers.set()


def test_short_stops_count(rank):
    rank.loop(30)
    for state, offset in (("stopped", 10**8), ("running", 2 * 10**8)):
        rank.status.add(ProcessState(rank.now + offset, state))
    rank.call(0.3)
    assert rank.loop(10).own == pytest.approx(4.2)


def test_each_cell_keeps_its_sums_and_a_damaged_file_of_sums_costs_no_more_than_those(rank, tmp_path):
    first = rank.loop(30)
    rank.begin()
    second = rank.loop(50)
    folder = tmp_path / "trace"
    save(rank.mirror(), folder)
    assert [load_run(folder).ranks[0].timing_of(cell) for cell in (1, 2)] == [first, second]
    assert (first.calls, second.calls) == (29, 49)

    file = folder / "rank-0" / records.TIMING
    file.write_bytes(file.read_bytes().replace(b'"calls":49', b'"calls":48'))
    run = load_run(folder)
    assert ([run.ranks[0].timing_of(cell) for cell in (1, 2)], run.has_damage) == ([first, None], False)


def test_a_bucket_keeps_the_sums(rank, tmp_path):
    timing = rank.loop(30)
    assert load_run(save(rank.mirror(), f"memory://{tmp_path.name}/trace")).ranks[0].timing_of(1) == timing


def test_sums_that_others_can_read_quote_no_code():
    timing = Simulation(2, lambda rank: [Work(0.1), Reduce()] * 10).timing(0)
    assert b"work1()" in encode(timing)
    assert b"()" not in encode(brief_timing(timing))


@pytest.mark.parametrize(
    "source",
    [
        """
        while not request.Test():  # polls
            time.sleep(0.001)  # polls
        """,
        """
        while True:  # polls
            done = comm.Iprobe()  # polls
            if done:  # polls
                break  # polls
            time.sleep(0.001)  # polls
        """,
        """
        while active:
            if comm.Iprobe():  # polls
                serve(comm.recv())
            else:
                time.sleep(0.001)  # polls
        """,
        """
        while time < end:
            time.sleep(0.1)
            if comm.Iprobe():  # polls
                obey(comm.recv())
            comm.Barrier()
        """,
        """
        while not comm.Iprobe():  # polls
            refine(mesh)
        """,
        """
        for batch in batches:
            model.Test(batch)
        """,
    ],
)
def test_only_a_poll_and_the_sleep_that_it_leads_to_count_as_waiting(source):
    source = textwrap.dedent(source)
    marked = {number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# polls")}
    assert polling_lines(source, frozenset({"Test", "Iprobe"})) == marked
