"""The digests that ranks write of their replicated variables at a cell's end."""

import pytest

from allranks.diagnosis.pairing.replicas import unequal_replicas
from allranks.diagnosis.verdict import diagnose
from allranks.trace.entries.values import Digest, Replica, Replicas, Values
from tests.made_up import Job

EARLIER, THIS = 0, 1  # the numbers of cells


def wrote(cell, value, *, devices=0, shard="", **flags):
    digests = (Digest("f32[4]", value, devices, shard),) if value else ()
    return Replicas(cell, (Replica("w", digests, **{"is_new": bool(value), **flags}),))


def job(*by_rank, **options):
    return Job(len(by_rank), replicas=dict(enumerate(by_rank)), **options).end()


def sides(job):
    return [comparison.sides for comparison in unequal_replicas(job.cell())]


def test_the_commonest_version_comes_first():
    assert sides(job([wrote(THIS, "a")], [wrote(THIS, "b")], [wrote(THIS, "b")])) == [[[1, 2], [0]]]


def test_a_new_copy_is_compared_with_the_latest_that_the_others_wrote_in_any_cell():
    unchanged = [wrote(EARLIER, "b"), wrote(EARLIER, "a")]
    assert sides(job(unchanged, [wrote(EARLIER, "a"), wrote(THIS, "b")])) == [[[0], [1]]]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param([wrote(THIS, "a")], [wrote(THIS, "a")], id="equal"),
        pytest.param([wrote(EARLIER, "a")], [wrote(EARLIER, "b")], id="reported before"),
        pytest.param([wrote(THIS, "a", is_new=False)], [wrote(THIS, "b", is_new=False)], id="left by a failed cell"),
        pytest.param([wrote(EARLIER, "a"), wrote(THIS, "")], [wrote(THIS, "b")], id="gone"),
        pytest.param([wrote(THIS, "a", devices=1)], [wrote(THIS, "b", devices=2)], id="two teams"),
        pytest.param([wrote(THIS, "a", shard="[0:2]")], [wrote(THIS, "b", shard="[2:4]")], id="two shards"),
    ],
)
def test_what_is_no_difference(first, second):
    assert sides(job(first, second)) == []


def test_a_cell_that_did_not_run_to_its_end_is_not_compared():
    entries = [wrote(THIS, "a")], [wrote(THIS, "b")]
    assert sides(job(*entries, cut="interrupt")) == sides(job(*entries).raises([1])) == []


def test_hashes_alone_give_a_note_and_the_fetched_copies_decide():
    entries = [wrote(THIS, "a")], [wrote(THIS, "b")]
    verdict = diagnose(job(*entries).cell())
    assert verdict.cause == "none"
    assert "it was not checked whether by more than rounding" in verdict.notes[0]

    def fetched(rounding):
        values = Values(THIS, "w", ("0", "1"), ("1", "2"), "the largest difference is 1", rounding)
        return diagnose(job(*entries, values=(values,)).cell())

    assert fetched(rounding=False).cause == "values"
    [note] = fetched(rounding=True).notes
    assert "at rounding level" in note
