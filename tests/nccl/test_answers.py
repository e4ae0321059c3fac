"""What NCCL 2.28.9 really answered for three ranks, of which the last was level, then behind, and then frozen."""

from pathlib import Path

import pytest

from allranks.agent.nccl import answers
from allranks.trace.entries.nccl import NcclMember

SAMPLES = Path(__file__).with_name("samples")
HOST, ASKED, LAST = "192.0.2.2", 696, 698

pytestmark = pytest.mark.parametrize("form", ["json", "txt"])


def read(name, form):
    data = (SAMPLES / f"{name}.{form}").read_bytes()
    if form == "json":
        return answers.from_json(data, ASKED)
    return answers.from_text(data)


def test_ranks_that_are_level_are_not_named(form):
    answer = read("even", form)
    assert answer.silent == ()
    assert not any(count.members for count in answer.counts)


def test_the_rank_that_is_behind_has_the_lowest_count(form):
    lowest, highest = read("behind", form).counts
    assert (lowest.operation, lowest.launched, lowest.members) == ("AllReduce", 3, (NcclMember(HOST, LAST, 0),))
    assert (highest.launched, highest.size) == (4, 2)


def test_the_frozen_rank_is_silent(form):
    assert read("frozen", form).silent == (NcclMember(HOST, LAST),)
