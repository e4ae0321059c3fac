import multiprocessing
import random
import time

import pytest

from allranks.guard.board import Board, new_board

ROUNDS = 300
GROUP, SIGNATURE = 7, 5


def vote_in_rounds(path, rank, barrier, answers, late_seconds, signature, values):
    board, dice = Board(path, rank), random.Random(rank)
    own = []
    for position in range(1, ROUNDS + 1):
        barrier.wait()
        time.sleep(dice.random() * late_seconds)
        own.append(board.agree(frozenset({0, 1}), (1, GROUP, position, signature), values))
    answers.put(own)


def answers_of_two_processes(path, late_seconds=0, signatures=(SIGNATURE, SIGNATURE), values=((1, 2), (1, 2))):
    """Processes, since the board's lock does not keep threads apart."""
    context = multiprocessing.get_context("spawn")
    barrier, answers = context.Barrier(2), context.Queue()
    for rank in range(2):
        arguments = path, rank, barrier, answers, late_seconds, signatures[rank], values[rank]
        context.Process(target=vote_in_rounds, args=arguments, daemon=True).start()
    return answers.get(timeout=60), answers.get(timeout=60)


@pytest.fixture
def path():
    with new_board(2) as path:
        yield path


@pytest.mark.parametrize("values", [((1, 2), (1, 2)), ((1, 2), (1, 0))], ids=["equal", "one unknown"])
def test_both_ranks_go_or_neither_does_however_late_one_is(path, values):
    first, second = answers_of_two_processes(path, late_seconds=0.004, values=values)
    assert first == second
    assert set(first) == {True, False}


@pytest.mark.parametrize("difference", [{"signatures": (5, 6)}, {"values": ((1, 2), (3, 2))}])
def test_votes_that_differ_are_left_to_the_arbiter(path, difference):
    assert answers_of_two_processes(path, **difference) == ([False] * ROUNDS,) * 2


def test_nobody_goes_in_a_closed_cell(path):
    Board(path).close_cell(1)
    assert answers_of_two_processes(path) == ([False] * ROUNDS,) * 2


@pytest.mark.parametrize("members", [{0, 2}, {-1, 0}, {1}])
def test_a_barrier_with_strange_members_is_left_to_the_arbiter(path, members):
    assert not Board(path).agree(frozenset(members), (1, GROUP, 1, 0), (0, 0))
