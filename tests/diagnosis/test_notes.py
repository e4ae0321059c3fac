import importlib
import inspect
import pkgutil

import pytest

from allranks.diagnosis import notes
from allranks.diagnosis.notes.rules import NOTES
from allranks.diagnosis.verdict import diagnose
from allranks.trace.records import Flag
from tests.made_up import EPOCH, Job

LATE = EPOCH + 5 * 10**9


def test_every_note_is_in_the_list():
    written = set()
    for found in pkgutil.iter_modules(notes.__path__, f"{notes.__name__}."):
        for name, function in inspect.getmembers(importlib.import_module(found.name), inspect.isfunction):
            if function.__module__ == found.name and not name.startswith("_") and name != "notes":
                written.add(function)
    assert written
    assert written <= {rule.write for rule in NOTES}


@pytest.mark.parametrize("has_finding", [False, True])
def test_a_call_let_through_after_a_long_wait_is_noted_only_beside_a_finding_and_hides_later_ones(has_finding):
    job = Job(2)
    job.mpi([0], line=1, flags=Flag.RELEASED).mpi([1], line=1)
    job.mpi([0], line=2, flags=Flag.RELEASED, entered=LATE, end=LATE).mpi([1], line=2)
    job.mpi([0], line=3, flags=Flag.RELEASED).mpi([1], line=3).end()
    expected = ["train.py:1 early, since a peer waited for it elsewhere."]
    if has_finding:
        job.raises([1])
        expected.append("train.py:2 early, in case a peer was waiting for it through a file or a socket.")
    assert [note.partition(" at ")[2] for note in diagnose(job.cell()).notes] == expected


def test_recompiles_are_noted_only_without_a_finding_and_count_those_of_the_rank_with_most():
    job = Job(2)
    for ranks in [[0, 1]] * 5 + [[0]]:
        job.compile(ranks, reason="static n was 1")
    [note] = diagnose(job.end().cell()).notes
    assert note.startswith("JAX compiled step up to 6 times")
    assert not diagnose(job.raises([1]).cell()).notes
