"""How agents come to suspect a job that runs on, and to one judgement of it, without any process."""

import collections
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from allranks.agent.to_storage.lookout.comparison import FactComparison
from allranks.agent.to_storage.lookout.facts import facts_in
from allranks.agent.to_storage.lookout.speaker import Said
from allranks.agent.to_storage.lookout.turns import await_judgement
from allranks.agent.to_storage.noticeboard import Noticeboard
from allranks.diagnosis.timing.suspicions import backed_off, comparison_period, is_judgement_due
from allranks.trace import records
from allranks.trace.changes import Change
from allranks.trace.entries.values import Digest, Digests
from allranks.trace.records import State
from allranks.trace.storage import locate
from allranks.trace.storage.interface import Location
from allranks.trace.writing.live import encode
from tests.made_up import Job
from tests.trace.bucket import Bucket


class CountingBoard(Noticeboard):
    def __init__(self, path):
        super().__init__(locate(path))
        self.requests = collections.Counter()

    def read(self, name):
        self.requests["read"] += 1
        return super().read(name)

    def post(self, name, data):
        self.requests["post"] += 1
        super().post(name, data)


def weights(value, shard=""):
    entry = Digests(1, 7, 32, 9, 0, 0, 32, digests=(Digest("f32[8]", value, shard=shard),))
    return [Change(records.STATUS, 0, encode(entry))]


def calls(events):
    return [Change("mpi.ring", records.HEADER_SIZE, events.tobytes())]


def suspecting(board, batches_by_rank):
    """The ranks whose agents find a difference, once each has taken in its batches of changes."""
    found = []
    for rank, batches in enumerate(batches_by_rank):
        comparison = FactComparison()
        for changes in batches:
            comparison.add(facts_in(changes), [], len(batches_by_rank))
        if list(comparison.compare(board, 1.0, is_last=False)):
            found.append(rank)
    return found


def test_one_agent_posts_and_each_other_reads_one_notice(tmp_path):
    board = CountingBoard(tmp_path)
    assert suspecting(board, [[weights("odd" if rank == 700 else "usual")] for rank in range(1024)]) == [700]
    assert board.requests == {"post": 1, "read": 1023}


def test_a_shard_is_compared_among_the_ranks_that_hold_it(tmp_path):
    ranks = [[weights("a", "[0:4]")], [weights("b", "[4:8]")], [weights("a", "[0:4]")], [weights("c", "[4:8]")]]
    assert suspecting(CountingBoard(tmp_path), ranks) == [3]


@pytest.mark.parametrize(("reduction", "expected"), [("SUM", []), ("MAX", [1])])
def test_one_odd_call_among_many_is_seen_though_the_agents_look_at_other_times(tmp_path, reduction, expected):
    job = Job(2)
    for position in range(1500):
        job.mpi([0]).mpi([1], reduction=reduction if position == 333 else "SUM")
    ours, theirs = (seen.events for seen in job.cell().ranks.values())
    ranks = [[calls(ours[:700]), calls(ours[700:1400])], [calls(theirs[:450]), calls(theirs[450:])]]
    assert suspecting(CountingBoard(tmp_path), ranks) == expected


def test_calls_that_hang_are_left_to_the_timeout(tmp_path):
    job = Job(2).mpi([0], state=State.ENTERED).mpi([1], "Bcast", state=State.ENTERED)
    assert suspecting(CountingBoard(tmp_path), [[calls(seen.events)] for seen in job.cell().ranks.values()]) == []


def test_a_bucket_gets_few_notices_though_each_message_has_a_tag_of_its_own():
    bucket, comparison = Bucket(), FactComparison()
    comparison.add([], [(tag, 1) for tag in range(2000)], size=2)
    assert not list(comparison.compare(Noticeboard(Location(bucket)), 1.0, is_last=False))
    assert (bucket.requests["put"], comparison.is_settled) == (16, True)


def test_a_bucket_soon_gets_a_comparison_only_once_a_minute_however_short_the_timeout():
    times = [0]
    for age in range(300):
        if age - times[-1] >= comparison_period(2.0, age, is_in_bucket=True):
            times.append(age)
    assert times == [0, 2, 4, 8, 16, 32, 64, 124, 184, 244]


def test_a_finding_spares_the_other_agents_their_judgements(tmp_path):
    board, judged = CountingBoard(tmp_path), []

    def judge(said):
        judged.append(said)
        return Said(finding=True)

    with ThreadPoolExecutor(8) as agents:
        list(agents.map(lambda _: await_judgement(board, judge, lambda said: said.finding, 0.001), range(32)))
    assert judged == [Said()]


def test_a_suspicion_that_is_raised_every_second_for_a_day_is_judged_ever_less_often():
    backoffs, times = {}, []
    for now in range(24 * 3600):
        if is_judgement_due({"rounding"}, backoffs, now, is_leaving=False):
            backoffs = backed_off({"rounding"}, backoffs, now)
            times.append(now)
    assert (times[:4], len(times)) == ([0, 2, 6, 14], 34)
    assert is_judgement_due({"rounding", "another"}, backoffs, times[-1], is_leaving=False)
    assert is_judgement_due({"rounding"}, backoffs, times[-1], is_leaving=True)


def test_an_agent_starts_without_numpy():
    code = "import sys, allranks.agent.to_storage.agent; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
