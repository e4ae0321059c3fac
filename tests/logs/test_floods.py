"""A log full of caught exceptions is skimmed, and gets the verdict that reading all of it would give."""

import itertools
import random
import re
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allranks.diagnosis.verdict import diagnose
from allranks.readers.logs import floods, text
from allranks.readers.logs.formats import python, tracebacks
from allranks.readers.logs.lines import Piece
from allranks.runtimes import messages
from allranks.runtimes.known_errors import KNOWN_ERRORS
from tests.logs.conftest import outcome
from tests.logs.flooding import KINDS, flood, labelled, printed
from tests.logs.test_failures import LOST, said

FATAL = printed([("train.py", 90, "<module>"), ("train.py", 12, "main")], "KeyError: 'lr'")
FAULTS = {
    "nothing": [],
    "an exception": labelled(9, FATAL),
    "an exception of a rank that caught others": labelled(2, FATAL),
    "an exit after a caught one": ["srun: error: n1: task 2: Exited with exit code 1"],
    "a lost peer": labelled(1, LOST),
    "a requeue": ["slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO JOB REQUEUE ***"],
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 6000)
    monkeypatch.setattr("allranks.readers.logs.lines.BLOCK", 6000)
    monkeypatch.setattr("allranks.readers.logs.lines._FEWEST_IN_FLOOD", 10)
    monkeypatch.setattr(python, "_SHORTEST_FLOOD", 3000)
    monkeypatch.setattr(python, "_FEWEST_SIGNS", 10)
    monkeypatch.setattr(floods, "_MOST_HELD", 4)


def ends_rank_2(fault):
    return any(re.search("^2: |task 2", line) for line in fault)


def log_with(kind, fault, share, seed=0):
    """The fault comes after this share of the flood. A rank that it names writes no more."""
    bursts = list(itertools.islice(flood(kind, ranks=4, seed=seed), 200))
    at = int(share * len(bursts))
    before, after = (list(itertools.chain(*part)) for part in (bursts[:at], bursts[at:]))
    if ends_rank_2(fault):
        after = [line for line in after if not re.match(r"2: |\[2\] ", line)]
    return before + fault + after


def check_against_a_full_reading(read, *logs, by=said):
    skimmed = read(*logs)
    with (
        mock.patch.object(python, "is_flooded", return_value=False),
        mock.patch.object(Piece, "lines_without_repeats", Piece.lines_with),
    ):
        whole = read(*logs)
    assert by(skimmed) == by(whole)


@pytest.mark.parametrize(("kind", "fault"), list(zip(KINDS, itertools.cycle(FAULTS))))
def test_a_flood_gets_the_verdict_of_a_full_reading(read, kind, fault):
    check_against_a_full_reading(read, log_with(kind, FAULTS[fault], 0.5))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", FAULTS)
def test_and_so_wherever_the_fault_is(read, kind, fault):
    # Of the caught exceptions that only one rank's steps fail to follow, a skim may quote a later one.
    by = outcome if kind == "at the top" and ends_rank_2(FAULTS[fault]) else said
    for seed, share in enumerate((0, 0.3, 0.6, 0.97, 1)):
        check_against_a_full_reading(read, log_with(kind, FAULTS[fault], share, seed), by=by)
    check_against_a_full_reading(read, log_with(kind, [], 0), log_with(kind, FAULTS[fault], 0.8, seed=1), by=by)


def test_a_fatal_exception_is_found_across_any_border_of_pieces(read):
    lines = log_with("varied", [], 0)[:900]
    handled = printed([("data.py", 5, "load")], "OSError: gone")
    chain = [*handled, "", "During handling of the above exception, another exception occurred:", "", *FATAL]
    for at in random.Random(0).sample(range(100, 600), 12):
        spread = list(itertools.chain(*zip(labelled(9, chain), *[iter(lines[at:])] * 8)))
        cell = read([*lines[:at], *spread, *lines[at + 8 * len(chain) :]])
        assert outcome(cell) == ("error", [9])
        assert diagnose(cell).findings[0].site.line == 12


def retries(frames, exception, count=200):
    return [["trying again", *printed(frames, exception.format(number))] for number in range(count)]


@pytest.mark.parametrize(
    ("frames", "exception"),
    [([("model.py", 3, "init")], "OSError: disk"), ([("model.py", 3, "init")], "lib.Timeout"), ([], "AssertionError")],
)
def test_a_fatal_exception_is_found_among_unlabelled_ones_from_the_same_line(read, frames, exception):
    top = [("train.py", 70, "<module>"), ("data.py", 31, "load")]
    bursts = [["could not read it, skipping", *lines[1:], "next"] for lines in retries(top, "OSError: sample {}")]
    bursts.insert(100, [*printed(top + frames, exception), "bye"])
    assert said(read(list(itertools.chain(*bursts)))).startswith(f"a process raised {exception.removeprefix('lib.')}")


def test_a_retry_loop_that_has_lost_its_peers_gets_the_verdict_of_a_full_reading(read):
    lost = retries([("net.py", 9, "retry")], "jax.errors.JaxRuntimeError: Gloo all-reduce failed: peer 10.0.0.1:{}")
    lines = list(itertools.chain(*(labelled(number % 3, burst) for number, burst in enumerate(lost))))
    steps = [f"{step % 3}: step {step} loss 0.5" for step in range(600)]
    check_against_a_full_reading(read, lines + steps + lines)
    check_against_a_full_reading(read, log_with("labelled", lines, 0.5))
    no_memory = labelled(1, ["jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory"])
    check_against_a_full_reading(read, lines + no_memory + lines)
    check_against_a_full_reading(read, lines + FAULTS["an exit after a caught one"])


def test_the_first_exception_after_the_last_step_is_quoted_though_the_flood_goes_on(read):
    bursts = retries([("train.py", 70, "<module>"), ("data.py", 31, "load")], "OSError: sample {}", count=400)
    for step, burst in enumerate(bursts[:150]):
        burst.append(f"step {step} loss 0.5")
    check_against_a_full_reading(read, list(itertools.chain(*bursts)))


@pytest.mark.parametrize("kind", ["raised by NCCL", "NCCL's warnings", "CUDA's errors"])
def test_a_flood_of_a_runtime_in_which_the_steps_end_gets_the_verdict_of_a_full_reading(read, kind):
    lines = log_with(kind, [], 0)
    check_against_a_full_reading(read, lines + [line for line in lines if " step " not in line])


def test_exceptions_of_a_ranks_own_are_not_skimmed_where_a_runtime_reports_them_too(read):
    failed = retries([("net.py", 9, "retry")], "jax.errors.JaxRuntimeError: batch {}: CUDA_ERROR_LAUNCH_FAILED")
    for step, burst in enumerate(failed[:100]):
        burst.append(f"step {step} loss 0.5")
    check_against_a_full_reading(read, labelled(2, itertools.chain(*failed)))


def test_the_words_before_a_traceback_count_across_a_border_of_pieces(read):
    skipped = ["could not read it, skipping", *printed([("train.py", 70, "<module>")], "OSError: gone")]
    for length in range(5950, 6000, 10):
        assert outcome(read(["x" * length, *skipped])) == ("none", [])


def test_caught_tracebacks_that_are_mixed_line_by_line_are_no_error(read):
    for seed in range(10):
        caught = list(itertools.islice(flood("varied", seed=seed), 3))
        for bursts, cause in ((caught, "none"), ([FATAL, *caught], "error")):
            lines = [line for line in itertools.chain(*itertools.zip_longest(*bursts)) if line]
            assert outcome(read(lines))[0] == cause


@pytest.mark.parametrize("kind", ["varied", "retried", "raised by NCCL"])
def test_the_work_does_not_grow_with_the_flood(read, kind):
    counts = []
    for length in (200, 2000):
        with mock.patch.object(tracebacks, "read_chains", wraps=tracebacks.read_chains) as parse:
            read(list(itertools.chain(*itertools.islice(flood(kind, ranks=1), length))))
        counts.append(parse.call_count)
    assert counts[1] < 2 * counts[0] < 200


def patterns_about_peers():
    for row in messages._TABLE:
        if row.seen & messages._Seen.RAISED:
            yield from re.split(r"\|(?![^(]*\))", row.pattern)
    for known in KNOWN_ERRORS:
        if known.is_echo or known.sounds_like_echo:
            yield from (re.sub(r"^\^\(\?!.*?\)\)\.\*", "", sign.words) for sign in known.signs)


@settings(derandomize=True, database=None, deadline=None, max_examples=3)
@given(st.tuples(*map(st.from_regex, patterns_about_peers())))
def test_each_message_about_peers_holds_a_keyword(examples):
    for message in examples:
        assert any(keyword in message for keyword in messages.PEER_KEYWORDS + messages.CONNECTION_KEYWORDS), message
