import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allranks.guard.arbiter import Arbiter
from allranks.guard.protocol import REQUEST, Answer, VoteRequest
from allranks.guard.voter import Voter
from allranks.guard.votes import Ballots
from allranks.protocol.channel import LOOPBACK


def noting(answers):
    return lambda ticket, answer, flags=0: answers.update({ticket: answer})


@settings(derandomize=True, database=None)
@given(st.permutations([0, 1, 2, "close", "refuse"]), st.booleans())
def test_in_any_order_of_events_all_ranks_go_or_none_does(events, agree):
    ballots, answers = Ballots(), {}
    for event in [*events, "close"]:
        request = {"close": VoteRequest.CLOSE, "refuse": VoteRequest.REFUSE}.get(event, VoteRequest.LAUNCH)
        rank = event if request == VoteRequest.LAUNCH else 0
        ticket = 9 if request == VoteRequest.CLOSE else rank
        ballots.handle((request, rank, 3, 1, ticket, 7, 1, 5 if agree else rank, 0, 0), noting(answers))
    in_time = set(events[: events.index("close")]) >= {0, 1, 2}
    last_vote = max(events.index(rank) for rank in range(3))
    withdrawn = events.index(0) < events.index("refuse") < last_vote
    wanted = Answer.GO if agree and in_time and not withdrawn else Answer.REFUSED
    assert [answers[rank] for rank in range(3)] == [wanted] * 3


@pytest.mark.parametrize(
    ("values", "answer"),
    [([(1, 2), (1, 2)], Answer.GO), ([(1, 2), (1, 0)], Answer.GO), ([(1, 2), (3, 0)], Answer.UNEQUAL)],
)
def test_ranks_whose_values_differ_are_held_until_that_is_accepted(values, answer):
    ballots, answers = Ballots(), {}
    for rank, own in enumerate(values):
        ballots.handle((VoteRequest.LAUNCH, rank, 2, 1, rank, 7, 1, 5, *own), noting(answers))
    assert answers == {0: answer, 1: answer}
    ballots.handle((VoteRequest.ACCEPT, 0, 0, 1, 0, 7, 1, 0, 0, 0), noting(answers))
    assert answers == {0: Answer.GO, 1: Answer.GO}


@settings(derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 2), st.sets(st.integers(0, 2))), max_size=8), st.randoms())
def test_all_get_through_the_same_launches_whichever_threads_make_them(launches, random):
    """Each launch is a signature, and the ranks that make it from another thread."""
    ballots, answers, made = Ballots(), {}, [0, 0, 0]

    def can_go_on(rank):
        return made[rank] < len(launches) and answers.get((rank, made[rank]), Answer.GO) == Answer.GO

    while free := list(filter(can_go_on, range(3))):
        rank = random.choice(free)
        signature, threaded = launches[made[rank]]
        made[rank] += 1
        request = VoteRequest.ANNOUNCE_LAUNCH if rank in threaded else VoteRequest.LAUNCH
        if rank not in threaded:
            answers[rank, made[rank]] = None
        ballots.handle((request, rank, 3, 1, (rank, made[rank]), 7, made[rank], signature, 0, 0), noting(answers))
    assert made == [len(launches)] * 3
    assert set(answers.values()) <= {Answer.GO}


def test_a_rank_that_was_let_through_keeps_its_order():
    ballots, answers = Ballots(), {}
    ballots.handle((VoteRequest.LAUNCH, 0, 2, 1, "first", 7, 1, 5, 0, 0), noting(answers))
    ballots.handle((VoteRequest.RELEASE, 0, 0, 0, 0, 7, 1, 0, 0, 0), noting(answers))
    ballots.handle((VoteRequest.LAUNCH, 0, 2, 1, "second", 7, 2, 6, 0, 0), noting(answers))
    ballots.handle((VoteRequest.LAUNCH, 1, 2, 1, "skipped the first", 7, 1, 6, 0, 0), noting(answers))
    assert answers == {"first": Answer.RELEASED}


def test_a_connection_without_the_key_casts_no_vote():
    address = LOOPBACK, Arbiter(LOOPBACK, "right").port
    with pytest.raises(AuthenticationError):
        Voter(address, "wrong")
    with socket.create_connection(address) as stranger:
        stranger.sendall(REQUEST.pack(VoteRequest.CLOSE, 0, 0, 1, 1, 0, 0, 0, 0, 0))
        voters = [Voter(address, "right", rank) for rank in range(2)]
        with ThreadPoolExecutor() as threads:
            assert set(threads.map(lambda voter: voter.vote(VoteRequest.LAUNCH, 2, 1, 7, 1, 5), voters)) == {Answer.GO}
    for voter in voters:
        voter.close()
